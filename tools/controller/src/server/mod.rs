//! The HTTPS server that the API server calls: the aggregated API, the webhooks, and `/healthz`.

mod access;
mod admission;
mod api;
mod eviction;
mod guest;
mod lifecycle;
mod response;
mod streams;
mod tls;
mod volumes;

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::json;
use subtle::ConstantTimeEq;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use crate::cluster::Cluster;
use crate::install;
use crate::keys::Keys;
use crate::object::Fields;
use crate::reconcile::Reconciler;
use response::{Request, Response, refusal};
use tls::Tls;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
const RELOAD_INTERVAL: Duration = Duration::from_secs(60);

/// What every replica serves. It reads from the API server, since only the leader has stores.
pub struct Server {
    cluster: &'static Cluster,
    reconciler: &'static Reconciler,
    namespace: String,
    tls: Mutex<Arc<Tls>>,
}

impl Server {
    pub async fn start(
        cluster: &'static Cluster,
        reconciler: &'static Reconciler,
        namespace: String,
        keys: Keys,
    ) -> Result<Self> {
        let tls = Tls::load(cluster, keys).await?;
        install::register_server(cluster, &namespace, &tls.keys).await?;
        Ok(Self {
            cluster,
            reconciler,
            namespace,
            tls: Mutex::new(Arc::new(tls)),
        })
    }

    /// Follows the rotation of our own certificates, and of the API server's.
    pub async fn keep_current(&self, certificate_period: Duration) {
        let reload = || async {
            let keys = Keys::load(self.cluster, &self.namespace, certificate_period).await?;
            if keys != self.tls().keys {
                install::register_server(self.cluster, &self.namespace, &keys).await?;
            }
            *self.tls.lock().unwrap() = Arc::new(Tls::load(self.cluster, keys).await?);
            anyhow::Ok(())
        };
        loop {
            sleep(RELOAD_INTERVAL.min(certificate_period / 4)).await;
            if let Err(error) = reload().await {
                eprintln!("renewing certificates: {error:#}");
            }
        }
    }

    fn tls(&self) -> Arc<Tls> {
        self.tls.lock().unwrap().clone()
    }

    pub async fn serve(&'static self, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(self.serve_connection(stream))),
                // Such as a lack of descriptors, which passes.
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn serve_connection(&'static self, stream: TcpStream) -> Result<()> {
        stream.set_nodelay(true)?;
        let stream = timeout(HANDSHAKE_TIMEOUT, self.tls().acceptor.accept(stream)).await??;
        let subject = tls::client_subject(stream.get_ref().1);
        let service = service_fn(|request| async {
            let answer = self.respond(request, subject.as_deref()).await;
            Ok::<_, Infallible>(answer.unwrap_or_else(|error| response::failure(&error)))
        });
        let mut http = http1::Builder::new();
        // The API server keeps an idle connection for 90 s, and must be the one to close it.
        http.timer(TokioTimer::new())
            .header_read_timeout(Duration::from_secs(120));
        Ok(http
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades()
            .await?)
    }

    /// `subject` is that of the client's certificate, which has been verified.
    async fn respond(&'static self, request: Request, subject: Option<&[u8]>) -> Result<Response> {
        let (tls, path) = (self.tls(), request.uri().path().to_owned());
        let is_token = |step: &str| {
            step.as_bytes()
                .ct_eq(install::webhook_token(&tls.keys).as_bytes())
                .into()
        };
        match Vec::from_iter(path.split('/'))[..] {
            ["", "healthz"] => self
                .reconciler
                .check_health()
                .map(|()| response::json(200, &json!("ok"))),
            ["", token, hook @ ("admission" | "eviction")] if is_token(token) => {
                let review: serde_json::Value =
                    serde_json::from_slice(&response::read_body(request).await?)?;
                let verdict = match hook {
                    "admission" => self.admit(&review["request"]).await,
                    _ => self.evict(&review["request"]).await.map(|()| json!({})),
                };
                let is_allowed = verdict.is_ok();
                let mut answer =
                    verdict.unwrap_or_else(|error| json!({"status": response::status(&error)}));
                answer.set("/allowed", is_allowed);
                answer.set("/uid", review.text("/request/uid"));
                let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": answer});
                Ok(response::json(200, &review))
            }
            _ => {
                let caller =
                    subject.and_then(|subject| tls.front_proxy.caller(subject, request.headers()));
                let caller =
                    caller.ok_or_else(|| refusal(401, "only the API server may call this"))?;
                self.serve_api(request, &caller).await
            }
        }
    }
}

//! Serves Prometheus the metrics of all the node's VMs.
//!
//! Each VMM sends its own on a socket that is named after its slot, and the kubelet says which pod
//! has that slot. So nothing is kept between scrapes, and no pod can speak in another's name.

mod page;

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::{Mutex, Semaphore};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::kubelet;
use crate::state::StateDir;
use page::Page;

/// A VMM that takes longer is reported as down, so that it cannot hold the others' metrics up.
const VMM_TIMEOUT: Duration = Duration::from_secs(3);
/// Enough for a VM with every device and queue that it can have.
const MAX_VMM_LEN: u64 = 2 << 20;
/// Each takes a descriptor, and a container may have no more than 1024.
const MAX_OPEN_VMMS: usize = 256;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_CONNECTIONS: usize = 32;

/// Answers `GET /metrics`.
pub struct Exporter {
    state: Arc<StateDir>,
    /// The kubelet's `pod-resources` folder.
    pod_resources: PathBuf,
    /// Scrapes take turns, so that many clients cannot multiply the work of the VMMs.
    turn: Mutex<()>,
}

impl Exporter {
    pub fn new(state: Arc<StateDir>, pod_resources: PathBuf) -> Arc<Self> {
        Arc::new(Self {
            state,
            pod_resources,
            turn: Mutex::default(),
        })
    }

    /// Returns only if it cannot listen.
    pub async fn serve(self: Arc<Self>, port: u16) -> io::Result<()> {
        // The first takes both families, on a node that has IPv6.
        let addresses: [SocketAddr; 2] = [
            (Ipv6Addr::UNSPECIFIED, port).into(),
            (Ipv4Addr::UNSPECIFIED, port).into(),
        ];
        let listener = TcpListener::bind(&addresses[..]).await.map_err(|error| {
            io::Error::other(format!("cannot serve metrics on port {port}: {error}"))
        })?;
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let permit = room.clone().acquire_owned().await;
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let exporter = self.clone();
            tokio::spawn(async move {
                let _ = timeout(CONNECTION_TIMEOUT, exporter.serve_connection(stream)).await;
                drop(permit);
            });
        }
    }

    async fn serve_connection(&self, stream: TcpStream) -> hyper::Result<()> {
        let service = service_fn(|request: http::Request<_>| async move {
            let (status, text) = match request.uri().path() {
                "/metrics" => self.scrape().await,
                _ => (StatusCode::NOT_FOUND, "there is only /metrics\n".into()),
            };
            let mut response = Response::new(text);
            *response.status_mut() = status;
            let kind = HeaderValue::from_static("text/plain; version=0.0.4");
            response.headers_mut().insert(CONTENT_TYPE, kind);
            Ok::<_, Infallible>(response)
        });
        http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service)
            .await
    }

    async fn scrape(&self) -> (StatusCode, String) {
        let _turn = self.turn.lock().await;
        let pods = match kubelet::pods_by_slot(&self.pod_resources).await {
            Ok(pods) => pods,
            Err(error) => {
                let folder = self.pod_resources.display();
                let why = format!("cannot list the pods through the kubelet's {folder}: {error}\n");
                return (StatusCode::SERVICE_UNAVAILABLE, why);
            }
        };
        let vms = pods.into_iter().map(|(slot, (namespace, pod))| {
            let labels = format!(r#"namespace="{namespace}",pod="{pod}",slot="{slot}""#);
            (labels, self.state.metrics_socket(slot))
        });
        (StatusCode::OK, read_all(vms).await.to_string())
    }
}

/// `vms` has the labels and the socket of each VM.
async fn read_all(mut vms: impl Iterator<Item = (String, PathBuf)>) -> Page {
    let (mut reads, mut page) = (JoinSet::new(), Page::default());
    loop {
        for (labels, socket) in vms.by_ref().take(MAX_OPEN_VMMS - reads.len()) {
            reads.spawn(async move { (labels, timeout(VMM_TIMEOUT, read_vmm(&socket)).await) });
        }
        let Some(Ok((labels, text))) = reads.join_next().await else {
            return page;
        };
        page.add_vm(&labels, text.ok().and_then(Result::ok).as_deref());
    }
}

async fn read_vmm(socket: &Path) -> io::Result<String> {
    let mut text = String::new();
    let stream = UnixStream::connect(socket).await?;
    stream.take(MAX_VMM_LEN).read_to_string(&mut text).await?;
    Ok(text)
}

#[cfg(test)]
mod tests {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    use tokio::io::AsyncWriteExt;
    use tokio::net::UnixListener;

    use super::*;

    #[tokio::test]
    async fn a_page_has_more_vms_than_the_process_has_descriptors() {
        const VMS: usize = 2000;
        let limit = Rlimit {
            current: Some(1024),
            ..getrlimit(Resource::Nofile)
        };
        setrlimit(Resource::Nofile, limit).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("vmm.sock");
        let listener = UnixListener::bind(&socket).unwrap();
        tokio::spawn(async move {
            while let Ok((mut stream, _)) = listener.accept().await {
                let _ = stream.write_all(b"husk_vcpus{vm=\"a\"} 2\n").await;
            }
        });
        let vms = (0..VMS).map(|slot| (format!("slot=\"{slot}\""), socket.clone()));
        let page = read_all(vms).await.to_string();
        let count = |end| page.lines().filter(|line| line.ends_with(end)).count();
        assert_eq!([count("} 1"), count("} 2")], [VMS; 2]);
    }
}

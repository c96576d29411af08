//! Registers with the kubelet, and serves the calls that it then makes.
//!
//! It registers through `kubelet.sock`. Through `plugins_registry` the kubelet would send the
//! socket's path as the HTTP/2 authority, which `h2` rejects as malformed.

pub mod messages;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::error::Error;
use std::future::ready;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::uri::PathAndQuery;
use prost::Message;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::{UnixListenerStream, WatchStream};
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::service_fn;

use self::messages::{AllocateRequest, AllocateResponse, DeviceList, RegisterRequest};
use crate::plugin::{Plugin, RESOURCE};
use crate::state;

const REGISTER: &str = "/v1beta1.Registration/Register";
const GET_OPTIONS: &str = "/v1beta1.DevicePlugin/GetDevicePluginOptions";
const LIST_AND_WATCH: &str = "/v1beta1.DevicePlugin/ListAndWatch";
const ALLOCATE: &str = "/v1beta1.DevicePlugin/Allocate";

const KUBELET_SOCKET: &str = "kubelet.sock";
const POLL_PERIOD: Duration = Duration::from_secs(1);
/// How long the kubelet may go without watching the slots before it is told of them again.
const PATIENCE: Duration = Duration::from_secs(60);

/// Serves until it fails.
pub async fn serve(plugin: &Arc<Plugin>, socket: &Path) -> io::Result<()> {
    loop {
        let connections = UnixListenerStream::new(state::listen_async(socket)?);
        let shared = Arc::clone(plugin);
        let service =
            service_fn(move |request: http::Request<Body>| route(Arc::clone(&shared), request));
        tokio::select! {
            result = Server::builder().serve_with_incoming(service, connections) => {
                result.map_err(io::Error::other)?;
            }
            () = stay_registered(plugin, socket) => {}
        }
    }
}

/// Returns once the kubelet has forgotten the plugin. One that restarts deletes the socket.
async fn stay_registered(plugin: &Plugin, socket: &Path) {
    let mut complained = false;
    while let Err(error) = register(socket).await {
        if !std::mem::replace(&mut complained, true) {
            eprintln!("husk-node: cannot register with the kubelet yet: {error}");
        }
        tokio::time::sleep(POLL_PERIOD).await;
        if !socket.exists() {
            return;
        }
    }
    eprintln!("husk-node: registered with the kubelet");
    let mut last_seen = Instant::now();
    loop {
        tokio::time::sleep(POLL_PERIOD).await;
        if plugin.is_registered() {
            last_seen = Instant::now();
        }
        if !socket.exists() || last_seen.elapsed() > PATIENCE {
            return;
        }
    }
}

async fn register(socket: &Path) -> Result<(), Box<dyn Error>> {
    let address = format!("unix:{}", socket.with_file_name(KUBELET_SOCKET).display());
    let channel = Endpoint::from_shared(address)?
        .timeout(PATIENCE)
        .connect()
        .await?;
    let name = socket.file_name().unwrap_or_default();
    let request = Request::new(RegisterRequest {
        version: "v1beta1".to_owned(),
        endpoint: name.to_string_lossy().into_owned(),
        resource_name: RESOURCE.to_owned(),
    });
    let mut kubelet = tonic::client::Grpc::new(channel);
    kubelet.ready().await?;
    let codec = ProstCodec::<RegisterRequest, ()>::default();
    kubelet
        .unary(request, PathAndQuery::from_static(REGISTER), codec)
        .await?;
    Ok(())
}

async fn route(
    plugin: Arc<Plugin>,
    request: http::Request<Body>,
) -> Result<http::Response<Body>, Infallible> {
    let method = request.uri().path().to_owned();
    Ok(match method.as_str() {
        GET_OPTIONS => unary(&plugin, request, no_options).await,
        ALLOCATE => unary(&plugin, request, allocate).await,
        LIST_AND_WATCH => list_and_watch(&plugin, request).await,
        _ => Status::unimplemented(method.clone()).into_http(),
    })
}

async fn unary<In, Out>(
    plugin: &Arc<Plugin>,
    request: http::Request<Body>,
    answer: fn(&Plugin, In) -> io::Result<Out>,
) -> http::Response<Body>
where
    In: Message + Default + 'static,
    Out: Message + 'static,
{
    let plugin = Arc::clone(plugin);
    let service = service_fn(move |request: Request<In>| {
        ready(match answer(&plugin, request.into_inner()) {
            Ok(message) => Ok(Response::new(message)),
            Err(error) => Err(Status::internal(error.to_string())),
        })
    });
    let mut grpc = Grpc::new(ProstCodec::<Out, In>::default());
    grpc.unary(service, request).await
}

async fn list_and_watch(
    plugin: &Arc<Plugin>,
    request: http::Request<Body>,
) -> http::Response<Body> {
    let plugin = Arc::clone(plugin);
    let service = service_fn(move |_: Request<()>| {
        let lists = WatchStream::new(plugin.watch()).map(Ok::<DeviceList, Status>);
        ready(Ok::<_, Status>(Response::new(lists)))
    });
    let mut grpc = Grpc::new(ProstCodec::<DeviceList, ()>::default());
    grpc.server_streaming(service, request).await
}

/// An empty message turns off the optional calls.
fn no_options(_: &Plugin, (): ()) -> io::Result<()> {
    Ok(())
}

fn allocate(plugin: &Plugin, request: AllocateRequest) -> io::Result<AllocateResponse> {
    let answers = request
        .containers
        .iter()
        .map(|container| plugin.allocate(&container.device_ids));
    Ok(AllocateResponse {
        containers: answers.collect::<io::Result<_>>()?,
    })
}

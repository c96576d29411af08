//! The gRPC services that the kubelet calls.
//!
//! The socket is in `plugins_registry`, where a kubelet that restarts finds it again by itself.

pub mod messages;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::future::ready;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use prost::Message;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::{UnixListenerStream, WatchStream};
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::transport::Server;
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::service_fn;

use self::messages::{
    AllocateRequest, AllocateResponse, DeviceList, PluginInfo, RegistrationStatus,
};
use crate::plugin::{Plugin, RESOURCE};
use crate::state;

const GET_INFO: &str = "/pluginregistration.Registration/GetInfo";
const NOTIFY: &str = "/pluginregistration.Registration/NotifyRegistrationStatus";
const GET_OPTIONS: &str = "/v1beta1.DevicePlugin/GetDevicePluginOptions";
const LIST_AND_WATCH: &str = "/v1beta1.DevicePlugin/ListAndWatch";
const ALLOCATE: &str = "/v1beta1.DevicePlugin/Allocate";

/// How long the kubelet may ignore the socket before a new one draws its attention.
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
            () = forgotten(plugin, socket) => {
                eprintln!("husk-node: announcing the plugin again at {}", socket.display());
            }
        }
    }
}

async fn forgotten(plugin: &Plugin, socket: &Path) {
    let mut last_seen = Instant::now();
    while socket.exists() && last_seen.elapsed() < PATIENCE {
        tokio::time::sleep(Duration::from_secs(2)).await;
        if plugin.is_registered() {
            last_seen = Instant::now();
        }
    }
}

async fn route(
    plugin: Arc<Plugin>,
    request: http::Request<Body>,
) -> Result<http::Response<Body>, Infallible> {
    let method = request.uri().path().to_owned();
    Ok(match method.as_str() {
        GET_INFO => unary(&plugin, request, info).await,
        NOTIFY => unary(&plugin, request, note_registration).await,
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

fn info(_: &Plugin, (): ()) -> io::Result<PluginInfo> {
    Ok(PluginInfo {
        kind: "DevicePlugin".to_owned(),
        name: RESOURCE.to_owned(),
        supported_versions: vec!["v1beta1".to_owned()],
    })
}

fn note_registration(_: &Plugin, status: RegistrationStatus) -> io::Result<()> {
    if status.registered {
        eprintln!("husk-node: registered with the kubelet");
    } else {
        eprintln!(
            "husk-node: the kubelet refused the plugin: {}",
            status.error
        );
    }
    Ok(())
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

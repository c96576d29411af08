//! Registers with the kubelet, and serves the calls that it then makes.
//!
//! It registers through `kubelet.sock`. Through `plugins_registry` the kubelet would send the
//! socket's path as the HTTP/2 authority, which `h2` rejects as malformed.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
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

use crate::files;
use crate::messages::{
    AllocateRequest, AllocateResponse, ListAndWatchResponse, ListPodResourcesResponse,
    RegisterRequest,
};
use crate::plugin::{DevicePlugin, RESOURCE};

const REGISTER: &str = "/v1beta1.Registration/Register";
const GET_OPTIONS: &str = "/v1beta1.DevicePlugin/GetDevicePluginOptions";
const LIST_AND_WATCH: &str = "/v1beta1.DevicePlugin/ListAndWatch";
const ALLOCATE: &str = "/v1beta1.DevicePlugin/Allocate";
const LIST_PODS: &str = "/v1.PodResourcesLister/List";

const KUBELET_SOCKET: &str = "kubelet.sock";
const POLL_PERIOD: Duration = Duration::from_secs(1);
/// How long the kubelet may go without watching the slots before it is told of them again.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(60);

/// Why a call to the kubelet failed.
type CallError = Box<dyn Error + Send + Sync>;

/// Serves until it fails.
pub async fn serve(plugin: &Arc<DevicePlugin>, socket: &Path) -> io::Result<()> {
    loop {
        let connections = UnixListenerStream::new(files::listen_async(socket)?);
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
async fn stay_registered(plugin: &DevicePlugin, socket: &Path) {
    let mut has_logged = false;
    while let Err(error) = register(socket).await {
        if !std::mem::replace(&mut has_logged, true) {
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
        if !socket.exists() || last_seen.elapsed() > REGISTRATION_TIMEOUT {
            return;
        }
    }
}

async fn register(socket: &Path) -> Result<(), CallError> {
    let name = socket.file_name().unwrap_or_default();
    let request = RegisterRequest {
        version: "v1beta1".to_owned(),
        endpoint: name.to_string_lossy().into_owned(),
        resource_name: RESOURCE.to_owned(),
    };
    call(&socket.with_file_name(KUBELET_SOCKET), REGISTER, request).await
}

/// The namespace and the name of the pod that has each slot. `folder` is the kubelet's
/// `pod-resources`.
pub async fn pods_by_slot(folder: &Path) -> Result<BTreeMap<u16, (String, String)>, CallError> {
    let list: ListPodResourcesResponse = call(&folder.join(KUBELET_SOCKET), LIST_PODS, ()).await?;
    let mut pods = BTreeMap::new();
    for pod in list.pods {
        let devices = pod.containers.iter().flat_map(|it| &it.devices);
        let ours = devices.filter(|devices| devices.resource_name == RESOURCE);
        let slots = ours.flat_map(|devices| &devices.device_ids);
        for slot in slots.filter_map(|id| id.parse().ok()) {
            pods.insert(slot, (pod.namespace.clone(), pod.name.clone()));
        }
    }
    Ok(pods)
}

async fn call<In, Out>(socket: &Path, method: &'static str, request: In) -> Result<Out, CallError>
where
    In: Message + 'static,
    Out: Message + Default + 'static,
{
    let channel = Endpoint::from_shared(format!("unix:{}", socket.display()))?
        .timeout(REGISTRATION_TIMEOUT)
        .connect()
        .await?;
    let mut kubelet = tonic::client::Grpc::new(channel);
    kubelet.ready().await?;
    let (path, codec) = (
        PathAndQuery::from_static(method),
        ProstCodec::<In, Out>::default(),
    );
    let response = kubelet.unary(Request::new(request), path, codec).await?;
    Ok(response.into_inner())
}

async fn route(
    plugin: Arc<DevicePlugin>,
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
    plugin: &Arc<DevicePlugin>,
    request: http::Request<Body>,
    handler: fn(&DevicePlugin, In) -> io::Result<Out>,
) -> http::Response<Body>
where
    In: Message + Default + 'static,
    Out: Message + 'static,
{
    let plugin = Arc::clone(plugin);
    let service = service_fn(move |request: Request<In>| {
        ready(match handler(&plugin, request.into_inner()) {
            Ok(message) => Ok(Response::new(message)),
            Err(error) => Err(Status::internal(error.to_string())),
        })
    });
    let mut grpc = Grpc::new(ProstCodec::<Out, In>::default());
    grpc.unary(service, request).await
}

async fn list_and_watch(
    plugin: &Arc<DevicePlugin>,
    request: http::Request<Body>,
) -> http::Response<Body> {
    let plugin = Arc::clone(plugin);
    let service = service_fn(move |_: Request<()>| {
        let lists = WatchStream::new(plugin.watch()).map(Ok::<ListAndWatchResponse, Status>);
        ready(Ok::<_, Status>(Response::new(lists)))
    });
    let mut grpc = Grpc::new(ProstCodec::<ListAndWatchResponse, ()>::default());
    grpc.server_streaming(service, request).await
}

/// An empty message turns off the optional calls.
fn no_options(_: &DevicePlugin, (): ()) -> io::Result<()> {
    Ok(())
}

fn allocate(plugin: &DevicePlugin, request: AllocateRequest) -> io::Result<AllocateResponse> {
    let answers = request
        .containers
        .iter()
        .map(|container| plugin.allocate(&container.device_ids));
    Ok(AllocateResponse {
        containers: answers.collect::<io::Result<_>>()?,
    })
}

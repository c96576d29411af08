//! The console, the screen and forwarded ports, each as a websocket of raw bytes.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{SinkExt, StreamExt};
use http::header::{
    CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, UPGRADE,
};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use kube::api::AttachedProcess;
use subresources::{Action, Protocol};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::{interval, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};

use super::Server;
use super::response::{Request, Response, refusal};
use crate::exec;
use crate::object::{Fields, Key, Object};

const SUBPROTOCOL: &str = "plain.kubevirt.io";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a slow client may take over the end of a stream.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(120);
/// Load balancers drop a connection that is idle.
const PING_INTERVAL: Duration = Duration::from_secs(15);
/// It holds any datagram.
const BUFFER_LEN: usize = 64 << 10;
const MAX_MESSAGE_LEN: usize = 1 << 20;

/// The VM's end of a stream.
struct Backend {
    reader: Half<Box<dyn AsyncRead + Send + Unpin>>,
    writer: Half<Box<dyn AsyncWrite + Send + Unpin>>,
    /// Dropping it ends the command.
    _process: Option<AttachedProcess>,
}

/// One direction of a [`Backend`]. A datagram is one message.
enum Half<T> {
    Bytes(T),
    Datagrams(Arc<UdpSocket>),
}

impl Server {
    pub(super) async fn open_stream(
        &self,
        mut request: Request,
        key: &Key,
        action: Action,
    ) -> Result<Response> {
        // With this code, `virtctl console` waits for the VM.
        let (instance, pod) = self.find_running(key, 400).await?;
        let nonce = request.headers().get(SEC_WEBSOCKET_KEY);
        let accept = derive_accept_key(
            nonce
                .ok_or_else(|| refusal(400, "this needs a websocket"))?
                .as_bytes(),
        );
        let backend = match action {
            Action::PortForward(port, protocol) => connect(&pod, port, protocol).await?,
            Action::Vnc
                if instance.at("/spec/domain/devices/autoattachGraphicsDevice") == false =>
            {
                return Err(refusal(400, "the VM has no screen"));
            }
            Action::Vnc => self.attach(&pod, "vnc").await?,
            _ => self.attach(&pod, "console").await?,
        };
        let mut response = http::Response::builder()
            .status(101)
            .header(CONNECTION, "Upgrade")
            .header(UPGRADE, "websocket")
            .header(SEC_WEBSOCKET_ACCEPT, accept);
        let offered = request.headers().get_all(SEC_WEBSOCKET_PROTOCOL).iter();
        if offered
            .filter_map(|list| list.to_str().ok())
            .any(|list| list.split(',').any(|it| it.trim() == SUBPROTOCOL))
        {
            response = response.header(SEC_WEBSOCKET_PROTOCOL, SUBPROTOCOL);
        }
        tokio::spawn(relay(hyper::upgrade::on(&mut request), backend));
        Ok(response.body(Default::default())?)
    }

    async fn attach(&self, pod: &Object, command: &str) -> Result<Backend> {
        let mut process =
            exec::spawn(self.cluster, &pod.key(), &[command, "--stdio"], true).await?;
        Ok(Backend {
            reader: Half::Bytes(Box::new(process.stdout().context("it has no output")?)),
            writer: Half::Bytes(Box::new(process.stdin().context("it has no input")?)),
            _process: Some(process),
        })
    }
}

/// The address is the one that the kubelet gave the pod, so no user can aim this elsewhere.
async fn connect(pod: &Object, port: u16, protocol: Protocol) -> Result<Backend> {
    let address = SocketAddr::new(
        pod.text("/status/podIP")
            .parse()
            .context("the pod has no address")?,
        port,
    );
    let (reader, writer) = if protocol == Protocol::Udp {
        let any: IpAddr = if address.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = Arc::new(UdpSocket::bind((any, 0)).await?);
        socket.connect(address).await?;
        (Half::Datagrams(socket.clone()), Half::Datagrams(socket))
    } else {
        let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await;
        let stream = stream.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let stream = stream.with_context(|| format!("cannot connect to port {port} of the VM"))?;
        stream.set_nodelay(true)?;
        let (reader, writer) = stream.into_split();
        (
            Half::Bytes(Box::new(reader) as _),
            Half::Bytes(Box::new(writer) as _),
        )
    };
    Ok(Backend {
        reader,
        writer,
        _process: None,
    })
}

/// Copies both ways at once, until either side ends.
async fn relay(upgrade: OnUpgrade, mut backend: Backend) -> Result<()> {
    let config = WebSocketConfig::default()
        .max_message_size(Some(MAX_MESSAGE_LEN))
        .max_frame_size(Some(MAX_MESSAGE_LEN));
    let socket =
        WebSocketStream::from_raw_socket(TokioIo::new(upgrade.await?), Role::Server, Some(config))
            .await;
    let (mut to_client, mut from_client) = socket.split();
    let upward = async {
        while let Some(message) = from_client.next().await.transpose()? {
            match (message, &mut backend.writer) {
                (Message::Binary(bytes), Half::Bytes(writer)) => writer.write_all(&bytes).await?,
                (Message::Binary(bytes), Half::Datagrams(socket)) => {
                    socket.send(&bytes).await.map(drop)?
                }
                _ => {}
            }
        }
        anyhow::Ok(())
    };
    let downward = async {
        let (mut buffer, mut pings) = (vec![0; BUFFER_LEN], interval(PING_INTERVAL));
        pings.reset();
        loop {
            let message = tokio::select! {
                _ = pings.tick() => Message::Ping(Default::default()),
                read = backend.reader.read(&mut buffer) => match read? {
                    Some(len) => Message::binary(buffer[..len].to_vec()),
                    None => return anyhow::Ok(()),
                },
            };
            to_client.send(message).await?;
        }
    };
    let outcome = tokio::select! { outcome = upward => outcome, outcome = downward => outcome };
    // To virtctl, a normal closure is the end of the stream.
    let code = if outcome.is_ok() {
        CloseCode::Normal
    } else {
        CloseCode::Error
    };
    drop(backend);
    let reason = "".into();
    to_client
        .send(Message::Close(Some(CloseFrame { code, reason })))
        .await?;
    // If the client sent anything to a closed socket, Linux would discard what it has yet to get.
    let answer = async { while let Some(Ok(_)) = from_client.next().await {} };
    Ok(timeout(CLOSE_TIMEOUT, answer).await?)
}

impl Half<Box<dyn AsyncRead + Send + Unpin>> {
    /// `None` at the end.
    async fn read(&mut self, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        match self {
            Self::Bytes(reader) => Ok(Some(reader.read(buffer).await?).filter(|len| *len > 0)),
            Self::Datagrams(socket) => socket.recv(buffer).await.map(Some),
        }
    }
}

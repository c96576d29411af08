//! The handshake between a launcher and the jailer, on a Unix stream socket.
//!
//! | From | Message | Descriptors |
//! | --- | --- | --- |
//! | launcher | [`AuthRequest`], only to `husk-node`, which then starts the jailer | |
//! | jailer | [`JailerMessage::Challenge`] | |
//! | launcher | [`LaunchRequest`] | standard input, output and error, API socket, liveness pipe |
//! | jailer | [`JailerMessage::Launched`] | the VMM's pidfd, then a responder's tap for each interface that has addresses |
//!
//! [`JailerMessage::Refused`] can take the place of either of the jailer's messages. A message is a
//! 32-bit little-endian length, then that much JSON.
//!
//! The launcher keeps the write end of the liveness pipe. The kernel kills the VMM when that closes,
//! so a VM never outlives its launcher.

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, UCred, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{GuestInterface, NetworkRequest};

/// Raised when an older peer would misunderstand a message.
pub const VERSION: u32 = 1;
/// The variable that names `husk-node`'s socket in a container.
pub const SOCKET_VARIABLE: &str = "HUSK_NODE_SOCKET";
/// The variable that holds a container's secret.
pub const SECRET_VARIABLE: &str = "HUSK_SECRET";
/// The most interfaces that one VM can be given.
pub const MAX_INTERFACES: usize = 16;

const MAX_MESSAGE_LEN: usize = 256 * 1024;
const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(MAX_INTERFACES + 1), ScmCredentials(1));

/// What a launcher may ask for. It names no process, path, user or jailer flag.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LaunchOptions {
    /// The VM's id: 1 to 64 letters, digits and hyphens.
    pub id: String,
    pub networks: Vec<NetworkRequest>,
    /// The host name that DHCP gives; by default the pod's.
    pub hostname: Option<String>,
    /// The pod's subdomain, for the guest's search list. Only the launcher's own DHCP server needs it.
    #[serde(skip)]
    pub subdomain: Option<String>,
    pub log_level: Option<String>,
    pub json_logs: bool,
}

/// The first message to `husk-node`, which proves that the container was allocated a slot.
#[derive(Serialize, Deserialize)]
pub struct AuthRequest {
    pub secret: String,
}

/// A launcher's request to have a VMM started in its pod. It repeats the nonce of the challenge.
#[derive(Debug, Serialize, Deserialize)]
pub struct LaunchRequest {
    pub nonce: u64,
    pub request: LaunchOptions,
}

/// A message to the launcher, from the jailer or from `husk-node`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JailerMessage {
    /// Asks for the launch request. Its nonce proves that the request was sent after the jailer
    /// opened a pidfd for the launcher, so that the launcher's process id cannot have been reused.
    Challenge { version: u32, nonce: u64 },
    /// The VMM runs. `pid` is its id in the launcher's PID namespace.
    Launched {
        pid: u32,
        confinement: Confinement,
        interfaces: Vec<GuestInterface>,
    },
    /// No VMM was started, for this reason.
    Refused(String),
}

/// How the VMM is confined.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Confinement {
    Jail,
    Landlock,
}

impl fmt::Display for Confinement {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Jail => "a private root, no capabilities, no_new_privs and seccomp",
            Self::Landlock => "Landlock, no_new_privs and seccomp (a private root needs root)",
        })
    }
}

/// A received message, with the descriptors and credentials that came with it.
#[derive(Debug)]
pub struct Received<T> {
    pub message: T,
    pub descriptors: Vec<OwnedFd>,
    /// The sender, if the socket has `SO_PASSCRED`.
    pub sender: Option<UCred>,
}

/// Sends one message.
pub fn send(
    mut stream: &UnixStream,
    message: &impl Serialize,
    descriptors: &[BorrowedFd],
) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    let frame = [&(json.len() as u32).to_le_bytes()[..], &json].concat();
    let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(io::Error::other("too many descriptors"));
    }
    let sent = retry_on_intr(|| {
        sendmsg(
            stream,
            &[IoSlice::new(&frame)],
            &mut control,
            SendFlags::NOSIGNAL,
        )
    })?;
    stream.write_all(&frame[sent..])
}

/// Receives one message and not a byte more, so that the connection can be handed on.
pub fn receive<T: DeserializeOwned>(
    stream: &UnixStream,
    deadline: Option<Instant>,
) -> io::Result<Received<T>> {
    let mut descriptors = Vec::new();
    let mut sender = None;
    let mut fill = |mut buffer: &mut [u8]| -> io::Result<()> {
        while !buffer.is_empty() {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) {
                return Err(io::ErrorKind::TimedOut.into());
            }
            stream.set_read_timeout(left)?;
            let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let got = match recvmsg(
                stream,
                &mut [IoSliceMut::new(buffer)],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            ) {
                Err(rustix::io::Errno::INTR | rustix::io::Errno::AGAIN) if deadline.is_some() => {
                    continue;
                }
                Err(rustix::io::Errno::INTR) => continue,
                result => result?,
            };
            if got.bytes == 0 {
                return Err(io::Error::new(
                    io::ErrorKind::UnexpectedEof,
                    "the other side hung up",
                ));
            }
            for item in control.drain() {
                match item {
                    RecvAncillaryMessage::ScmRights(rights) => descriptors.extend(rights),
                    RecvAncillaryMessage::ScmCredentials(credentials) => sender = Some(credentials),
                    _ => {}
                }
            }
            if got.flags.contains(ReturnFlags::CTRUNC) || descriptors.len() > MAX_INTERFACES + 1 {
                return Err(io::Error::other("the message has too many descriptors"));
            }
            buffer = &mut buffer[got.bytes..];
        }
        Ok(())
    };
    let mut len = [0; 4];
    fill(&mut len)?;
    let len = u32::from_le_bytes(len) as usize;
    if len > MAX_MESSAGE_LEN {
        return Err(io::Error::other(format!(
            "the message is longer than {MAX_MESSAGE_LEN} bytes"
        )));
    }
    let mut json = vec![0; len];
    fill(&mut json)?;
    Ok(Received {
        message: serde_json::from_slice(&json)?,
        descriptors,
        sender,
    })
}

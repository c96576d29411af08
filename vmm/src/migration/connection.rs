//! The socket of a migration. No wait on it is endless, and each can be cancelled.

use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use devices::Buffers;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{AddressFamily, RecvFlags, sockopt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::wire::MAX_MESSAGE_LEN;
use crate::error::{Context, Result, ensure};
use crate::host::HostResources;
use crate::progress::Progress;

/// A peer that neither sends nor takes a byte for this long counts as lost.
const STALL_TIMEOUT: Duration = Duration::from_secs(20);
/// How soon a cancellation is noticed.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a peer has to read why the connection is being closed.
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);
/// The kernel lowers it to its own limit.
const SEND_BUFFER_LEN: usize = 4 << 20;

/// Where the other side will be found.
pub enum Endpoint {
    Connected(UnixStream),
    Listening(UnixListener),
}

impl Endpoint {
    /// What was lent as `name`, or else a connection to that path.
    pub fn connect(host: &mut HostResources, name: &str) -> Result<Self> {
        match host.take_lent(name) {
            Some(socket) => Self::adopt(socket).context(format_args!("{name:?}")),
            None => host.connect(name).map(Self::Connected),
        }
    }

    /// What was lent as `name`, or else a listener at that path.
    pub fn listen(host: &mut HostResources, name: &str) -> Result<Self> {
        match host.take_lent(name) {
            Some(socket) => Self::adopt(socket).context(format_args!("{name:?}")),
            None => host.listen(name).map(Self::Listening),
        }
    }

    fn adopt(socket: OwnedFd) -> Result<Self> {
        ensure!(
            sockopt::socket_domain(&socket) == Ok(AddressFamily::UNIX),
            "it is not a Unix socket; the stream is not encrypted, so a network needs a tunnel"
        );
        Ok(match sockopt::socket_acceptconn(&socket) {
            Ok(true) => Self::Listening(socket.into()),
            _ => Self::Connected(socket.into()),
        })
    }

    /// For the source, which speaks first.
    pub fn open(self, progress: &Progress) -> Result<Connection<'_>> {
        match self {
            Self::Connected(socket) => Connection::new(socket, progress),
            Self::Listening(listener) => Connection::new(accept(&listener, progress)?, progress),
        }
    }

    /// For the target. It waits for the source's first byte, however long that takes.
    pub fn await_source(self, progress: &Progress) -> Result<Connection<'_>> {
        let has_spoken = |socket: &UnixStream| {
            wait_until_readable(socket, progress)?;
            let peeked = rustix::net::recv(socket, &mut [0], RecvFlags::PEEK);
            io::Result::Ok(peeked.is_ok_and(|(len, _)| len > 0))
        };
        let socket = match self {
            Self::Connected(socket) => has_spoken(&socket).map(|_| socket)?,
            // Someone may only be looking whether the socket is in use.
            Self::Listening(listener) => loop {
                let socket = accept(&listener, progress)?;
                if has_spoken(&socket)? {
                    break socket;
                }
            },
        };
        Connection::new(socket, progress)
    }
}

fn accept(listener: &UnixListener, progress: &Progress) -> io::Result<UnixStream> {
    wait_until_readable(listener, progress)?;
    Ok(listener.accept()?.0)
}

fn wait_until_readable(socket: impl AsFd, progress: &Progress) -> io::Result<()> {
    while !is_readable(&socket, POLL_INTERVAL) {
        progress.check_cancelled()?;
    }
    Ok(())
}

fn is_readable(socket: impl AsFd, timeout: Duration) -> bool {
    let mut watched = [PollFd::new(&socket, PollFlags::IN)];
    rustix::event::poll(&mut watched, Timespec::try_from(timeout).ok().as_ref()) == Ok(1)
}

/// The stream to the other side.
pub struct Connection<'a> {
    socket: UnixStream,
    pub progress: &'a Progress,
}

impl<'a> Connection<'a> {
    fn new(socket: UnixStream, progress: &'a Progress) -> Result<Self> {
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(POLL_INTERVAL))?;
        socket.set_write_timeout(Some(POLL_INTERVAL))?;
        let _ = sockopt::set_socket_send_buffer_size(&socket, SEND_BUFFER_LEN);
        Ok(Self { socket, progress })
    }

    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        let mut frame = vec![0; size_of::<u32>()];
        ciborium::into_writer(message, &mut frame).context("cannot encode a message")?;
        let (head, body) = frame.split_at_mut(size_of::<u32>());
        head.copy_from_slice(&(body.len() as u32).to_le_bytes());
        self.send_bytes(&frame.as_mut_slice().into())
    }

    pub fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        let len = u32::from_le_bytes(self.receive_array()?);
        ensure!(len <= MAX_MESSAGE_LEN, "a message has {len} bytes");
        let mut body = vec![0; len as usize];
        self.receive_bytes(&body.as_mut_slice().into())?;
        ciborium::from_reader(body.as_slice()).context("a message makes no sense")
    }

    pub fn receive_array<const N: usize>(&self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.receive_bytes(&bytes.as_mut_slice().into())?;
        Ok(bytes)
    }

    pub fn send_bytes(&self, bytes: &Buffers<'_>) -> Result<()> {
        Ok(self.transfer(bytes, |rest| rest.write_to(&self.socket, None))?)
    }

    pub fn receive_bytes(&self, bytes: &Buffers<'_>) -> Result<()> {
        Ok(self.transfer(bytes, |rest| rest.fill_from(&self.socket, None, 0))?)
    }

    /// Whether the other side has said something, or has hung up.
    pub fn has_input(&self) -> bool {
        is_readable(&self.socket, Duration::ZERO)
    }

    /// Sends a last message, even after a cancellation: the other side must hear how it has ended.
    pub fn send_last(self, message: &impl Serialize) -> UnixStream {
        let progress = Progress::new(|_, _| ());
        let this = Connection {
            socket: self.socket,
            progress: &progress,
        };
        let _ = this.send(message);
        this.socket
    }

    /// Sends a last message to a peer that may still be sending. It reads on for a moment, because
    /// closing a TCP connection with unread data would reset it, and the message could be lost.
    pub fn close_with(self, message: &impl Serialize) {
        let socket = self.send_last(message);
        let _ = socket.shutdown(Shutdown::Write);
        let (began, mut ignored) = (Instant::now(), vec![0; 64 << 10]);
        while began.elapsed() < LINGER_TIMEOUT
            && (&socket).read(&mut ignored).is_ok_and(|len| len > 0)
        {}
    }

    fn transfer(
        &self,
        bytes: &Buffers<'_>,
        step: impl Fn(&Buffers<'_>) -> io::Result<usize>,
    ) -> io::Result<()> {
        let (mut done, mut last_progress) = (0, Instant::now());
        while done < bytes.len() {
            self.progress.check_cancelled()?;
            match step(&bytes.slice(done..bytes.len())).map_err(|error| (error.kind(), error)) {
                Ok(0) | Err((ErrorKind::BrokenPipe | ErrorKind::ConnectionReset, _)) => {
                    return Err(io::Error::other("the connection was lost"));
                }
                Ok(len) => (done, last_progress) = (done + len, Instant::now()),
                Err((ErrorKind::WouldBlock, _)) if last_progress.elapsed() < STALL_TIMEOUT => {}
                Err((ErrorKind::WouldBlock, _)) => {
                    let problem = format!("the connection has stalled for {STALL_TIMEOUT:?}");
                    return Err(io::Error::new(ErrorKind::TimedOut, problem));
                }
                Err((_, error)) => return Err(error),
            }
        }
        Ok(())
    }
}

/// For a state file, whose reader asks for no more than there is.
impl Read for &Connection<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = buffer.len();
        self.transfer(&buffer.into(), |rest| rest.fill_from(&self.socket, None, 0))?;
        Ok(len)
    }
}

//! A connection to the agent, on which nothing waits past a deadline or grows past a limit.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant, UNIX_EPOCH};

use protocol::SENTINEL;
use protocol::command::{Command, ExecStatus, Failure, SyncDelimited};
use protocol::frame::Frame;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::error::{Error, Result};

const MAX_REPLY: u64 = 1 << 20;
/// Room for the two outputs of a process, each up to 16 MiB, as base64.
const MAX_EXEC_REPLY: u64 = 44 << 20;

#[derive(Serialize)]
struct Request<'a, C> {
    execute: &'a str,
    arguments: &'a C,
}

#[derive(Deserialize)]
struct Reply<T> {
    #[serde(rename = "return")]
    value: Option<T>,
    error: Option<Failure>,
}

/// A connection to the agent, on either transport.
pub struct AgentConnection(BufReader<DeadlineSocket>);

impl AgentConnection {
    pub fn new(socket: UnixStream, deadline: Instant) -> Self {
        Self(BufReader::new(DeadlineSocket { socket, deadline }))
    }

    pub fn set_deadline(&mut self, deadline: Instant) {
        self.0.get_mut().deadline = deadline;
    }

    /// Reads the line with which the vsock device reports that the guest took the connection.
    pub fn is_accepted(&mut self) -> Result<bool> {
        match self.0.skip_until(b'\n') {
            Err(error) if error.kind() == ErrorKind::TimedOut => Err(error.into()),
            line => Ok(line.is_ok_and(|length| length > 0)),
        }
    }

    pub fn call<C: Command>(&mut self, command: &C) -> Result<C::Reply> {
        self.request(command)?;
        self.reply(C::NAME)
    }

    pub fn request<C: Command>(&mut self, arguments: &C) -> Result<()> {
        let request = Request {
            execute: C::NAME,
            arguments,
        };
        let mut line = serde_json::to_vec(&request).map_err(Error::bad_request)?;
        line.push(b'\n');
        Ok(self.0.get_mut().write_all(&line)?)
    }

    pub fn reply<T: DeserializeOwned>(&mut self, command: &str) -> Result<T> {
        let limit = if command == ExecStatus::NAME {
            MAX_EXEC_REPLY
        } else {
            MAX_REPLY
        };
        match serde_json::from_slice(&self.line(limit)?).map_err(Error::bad_reply)? {
            Reply {
                error: Some(failure),
                ..
            } => Err(Error::refused(command, &failure)),
            Reply { value, .. } => value.ok_or_else(|| Error::bad_reply("it is empty")),
        }
    }

    fn line(&mut self, limit: u64) -> Result<Vec<u8>> {
        let mut line = Vec::new();
        self.0.by_ref().take(limit).read_until(b'\n', &mut line)?;
        match line.last() {
            Some(b'\n') => Ok(line),
            _ if line.len() as u64 == limit => Err(Error::bad_reply(format_args!(
                "it is longer than {limit} bytes"
            ))),
            _ => Err(io::Error::from(ErrorKind::UnexpectedEof).into()),
        }
    }

    /// Skips the late replies to calls that timed out, by asking the agent to echo a new id.
    pub fn resync(&mut self) -> Result<()> {
        static SERIAL: AtomicI64 = AtomicI64::new(0);
        // A restored guest may hold a reply for the VMM that it ran in before. Starting from the
        // time keeps our ids apart from that VMM's.
        let time = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64;
        let id = time + SERIAL.fetch_add(1, Ordering::Relaxed);
        self.0.get_mut().write_all(&[SENTINEL])?;
        self.request(&SyncDelimited { id })?;
        loop {
            self.0.skip_until(SENTINEL)?;
            let line = self.line(MAX_REPLY)?;
            // An earlier answer may have been cut short.
            let last = line
                .rsplit(|&byte| byte == SENTINEL)
                .next()
                .unwrap_or_default();
            if serde_json::from_slice(last).is_ok_and(|reply: Reply<i64>| reply.value == Some(id)) {
                return Ok(());
            }
        }
    }

    pub fn send(&mut self, frame: &Frame) -> Result<()> {
        Ok(frame.write_to(self.0.get_mut())?)
    }

    pub fn receive(&mut self) -> io::Result<Frame> {
        Frame::read_from(&mut self.0)
    }

    /// Whether the agent has sent something, or hung up.
    pub fn has_input(&self) -> bool {
        let socket = &self.0.get_ref().socket;
        !self.0.buffer().is_empty() || is_ready(socket, PollFlags::IN, Duration::ZERO)
    }

    /// The socket, and what has been read from it but not used.
    pub fn into_parts(self) -> (UnixStream, Vec<u8>) {
        let unused = self.0.buffer().to_vec();
        (self.0.into_inner().socket, unused)
    }
}

fn is_ready(socket: &UnixStream, wanted: PollFlags, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).ok();
    poll(&mut [PollFd::new(socket, wanted)], timeout.as_ref()) == Ok(1)
}

/// A socket whose reads and writes fail once a deadline has passed.
struct DeadlineSocket {
    socket: UnixStream,
    deadline: Instant,
}

impl DeadlineSocket {
    /// Checks the deadline before each transfer, so it also holds for an agent that never stops
    /// sending.
    fn attempt(
        &self,
        wanted: PollFlags,
        mut transfer: impl FnMut() -> rustix::io::Result<usize>,
    ) -> io::Result<usize> {
        while let Some(left) = self.deadline.checked_duration_since(Instant::now()) {
            match transfer() {
                Err(Errno::AGAIN | Errno::INTR) => is_ready(&self.socket, wanted, left),
                result => return Ok(result?),
            };
        }
        Err(ErrorKind::TimedOut.into())
    }
}

impl Read for DeadlineSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.attempt(PollFlags::IN, || {
            Ok(recv(&self.socket, &mut *buffer, RecvFlags::DONTWAIT)?.0)
        })
    }
}

impl Write for DeadlineSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        self.attempt(PollFlags::OUT, || send(&self.socket, bytes, flags))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

//! Builds and sends a request.

use std::io::{self, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use protocol::{chunked, frame};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::Serialize;

use crate::error::{Error, Result};
use crate::response::Response;

/// A request that has not been sent yet. Each is sent on a connection of its own.
pub struct Request<'a> {
    socket: &'a Path,
    timeout: Option<Duration>,
    /// The request line and the headers, each with its line ending.
    head: String,
    body: Vec<u8>,
    descriptors: &'a [BorrowedFd<'a>],
}

/// The connection of a request that has been sent, on which its answer will come.
pub struct PendingResponse(UnixStream);

impl PendingResponse {
    /// Waits for the answer, whatever its status.
    pub fn wait(self) -> Result<Response> {
        Response::read(self.0)
    }
}

impl<'a> Request<'a> {
    pub(crate) fn new(
        socket: &'a Path,
        timeout: Option<Duration>,
        method: &str,
        target: &str,
    ) -> Self {
        Self {
            socket,
            timeout,
            head: format!("{method} {target} HTTP/1.1\r\nHost: localhost\r\n"),
            body: Vec::new(),
            descriptors: &[],
        }
    }

    pub fn header(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.head += &format!("{name}: {value}\r\n");
        self
    }

    /// Sets the body.
    pub fn json(mut self, body: &impl Serialize) -> Result<Self> {
        self.body = serde_json::to_vec(body).map_err(io::Error::from)?;
        let len = self.body.len();
        Ok(self
            .header("Content-Type", "application/json")
            .header("Content-Length", len))
    }

    /// Attaches file descriptors, which the VMM receives by `SCM_RIGHTS`.
    pub fn descriptors(self, descriptors: &'a [BorrowedFd<'a>]) -> Self {
        Self {
            descriptors,
            ..self
        }
    }

    /// Sends the request and waits for the answer, whatever its status.
    pub fn send(&self) -> Result<Response> {
        self.start()?.wait()
    }

    /// Sends the request and waits for the answer. An error status is an error.
    pub fn call(&self) -> Result<Response> {
        self.send()?.error_for_status()
    }

    /// As [`Self::call`], with all of `content` as a chunked body.
    ///
    /// If `content` cannot be read to its end, the body is left unfinished, so the VMM discards it.
    pub fn upload(self, mut content: impl Read) -> Result<Response> {
        let pending = self.header("Transfer-Encoding", "chunked").start()?;
        loop {
            let chunk = frame::read_payload(&mut content)?.unwrap_or_default();
            // If the VMM has stopped reading, its answer says why.
            if chunked::write(&pending.0, &chunk).is_err() || chunk.is_empty() {
                return pending.wait()?.error_for_status();
            }
        }
    }

    /// Sends the request, and does not wait for the answer.
    pub fn start(&self) -> Result<PendingResponse> {
        let socket = connect(self.socket, self.timeout)?;
        let bytes = [self.head.as_bytes(), b"\r\n", &self.body].concat();
        let space = rustix::cmsg_space!(ScmRights(self.descriptors.len()));
        let mut space = vec![MaybeUninit::uninit(); space];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !self.descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(self.descriptors));
        }
        let parts = [IoSlice::new(&bytes)];
        let sent = rustix::io::retry_on_intr(|| {
            sendmsg(&socket, &parts, &mut control, SendFlags::NOSIGNAL)
        });
        // The VMM may refuse a request before it has all been sent. Its answer, or the lack of
        // one, says more than the error here would.
        let _ = sent.map(|count| (&socket).write_all(&bytes[count..]));
        Ok(PendingResponse(socket))
    }
}

fn connect(path: &Path, timeout: Option<Duration>) -> Result<UnixStream> {
    let socket = socket_path::connect(path);
    let socket = socket.map_err(|source| Error::Connect {
        socket: path.into(),
        source,
    })?;
    socket.set_read_timeout(timeout)?;
    socket.set_write_timeout(timeout)?;
    Ok(socket)
}

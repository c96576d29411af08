//! Reads requests off a connection.

use std::io::{self, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};
use serde::de::DeserializeOwned;

use super::response::HttpError;
use super::table::{ConnectionState, Registration};

const MAX_HEAD_LEN: usize = 16 << 10;
const MAX_HEADERS: usize = 64;
const MAX_DESCRIPTORS: usize = 64;

/// A client's connection, with the bytes and descriptors that no request has taken yet.
pub(super) struct Connection {
    pub registration: Registration,
    max_body_len: usize,
    /// Read, and not yet used.
    buffer: Vec<u8>,
    descriptors: Vec<OwnedFd>,
}

/// A request whose head has been read. A route reads its body on demand.
pub struct Request<'a> {
    pub method: String,
    /// The path and the query are as they were sent, and not yet percent-decoded.
    pub path: String,
    pub query: String,
    headers: Vec<(String, String)>,
    /// How much of the body has not been read.
    body_len: usize,
    keep_alive: bool,
    is_hijacked: bool,
    connection: &'a mut Connection,
}

impl Connection {
    pub fn new(registration: Registration, max_body_len: usize) -> Self {
        Self {
            registration,
            max_body_len,
            buffer: Vec::new(),
            descriptors: Vec::new(),
        }
    }

    /// Reads more bytes into the buffer. Returns false at the end of the stream.
    fn fill(&mut self) -> Result<bool, HttpError> {
        let mut chunk = [0; 2048];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut attached = RecvAncillaryBuffer::new(&mut space);
        let received = rustix::io::retry_on_intr(|| {
            let buffers = &mut [IoSliceMut::new(&mut chunk)];
            rustix::net::recvmsg(
                self.registration.stream(),
                buffers,
                &mut attached,
                RecvFlags::CMSG_CLOEXEC,
            )
        })?;
        for message in attached.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.descriptors.extend(descriptors);
            }
        }
        if received.flags.contains(ReturnFlags::CTRUNC) || self.descriptors.len() > MAX_DESCRIPTORS
        {
            let cause = format!(
                "a request carries at most {MAX_DESCRIPTORS} descriptors, and the VMM must have room for them"
            );
            return Err(HttpError::new(400, cause));
        }
        self.buffer.extend(&chunk[..received.bytes]);
        Ok(received.bytes != 0)
    }

    /// The next request, with its body unread, or `None` if the client has gone.
    pub fn next_request(&mut self) -> Result<Option<Request<'_>>, HttpError> {
        loop {
            let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
            let mut head = httparse::Request::new(&mut headers);
            let malformed =
                |error| HttpError::new(400, format_args!("the request is not HTTP: {error}"));
            let httparse::Status::Complete(len) = head.parse(&self.buffer).map_err(malformed)?
            else {
                if self.buffer.len() > MAX_HEAD_LEN {
                    return Err(HttpError::new(
                        400,
                        format_args!("the request's head is over {MAX_HEAD_LEN} bytes"),
                    ));
                }
                if self.fill()? {
                    continue;
                } else {
                    return Ok(None);
                }
            };
            let own = |header: &httparse::Header<'_>| {
                (
                    header.name.into(),
                    String::from_utf8_lossy(header.value).into(),
                )
            };
            let (method, headers) = (
                head.method.unwrap_or_default().into(),
                head.headers.iter().map(own).collect(),
            );
            let (path, query) = split_target(head.path.unwrap_or_default());
            let keep_alive = head.version == Some(1);
            self.buffer.drain(..len);
            let request = Request {
                method,
                path,
                query,
                headers,
                body_len: 0,
                keep_alive,
                is_hijacked: false,
                connection: self,
            };
            return request.with_framing().map(Some);
        }
    }
}

/// Splits a target into its path and query. Some clients send a whole URL.
fn split_target(target: &str) -> (String, String) {
    let target = match target.split_once("://") {
        Some((_, rest)) if !target.starts_with('/') => {
            rest.find('/').map_or("/", |start| &rest[start..])
        }
        _ => target,
    };
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    (path.into(), query.into())
}

impl Request<'_> {
    fn with_framing(mut self) -> Result<Self, HttpError> {
        let len = self.header("Content-Length").unwrap_or("0");
        self.body_len = len
            .parse()
            .map_err(|_| HttpError::new(400, "Content-Length is not a number"))?;
        self.keep_alive &= self
            .header("Connection")
            .is_none_or(|option| !option.eq_ignore_ascii_case("close"));
        self.connection
            .registration
            .set_state(ConnectionState::Busy)?;
        Ok(self)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers
            .iter()
            .find(|header| header.0.eq_ignore_ascii_case(name))
            .map(|header| header.1.as_str())
    }

    /// `None` for a chunked body, which only a route that hijacks the connection can read.
    pub fn body_len(&self) -> Option<usize> {
        let coding = self.header("Transfer-Encoding");
        coding
            .is_none_or(|coding| coding == "identity")
            .then_some(self.body_len)
    }

    pub fn body(&mut self) -> Result<Vec<u8>, HttpError> {
        self.body_within(0)
    }

    /// For a route that takes `limit` bytes even where the server's own limit is lower.
    pub fn body_within(&mut self, limit: usize) -> Result<Vec<u8>, HttpError> {
        let chunked =
            || HttpError::new(400, "a chunked body is not supported; send Content-Length");
        let len = self.body_len().ok_or_else(chunked)?;
        let limit = limit.max(self.connection.max_body_len);
        if len > limit {
            let cause = format!(
                "the body has {len} bytes, but the limit is {limit}; see --http-api-max-payload-size"
            );
            return Err(HttpError::new(400, cause));
        }
        if self.connection.buffer.len() < len {
            if self.header("Expect").is_some() {
                self.connection
                    .registration
                    .stream()
                    .write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
            }
            self.connection
                .registration
                .set_state(ConnectionState::Idle)?;
            while self.connection.buffer.len() < len {
                if !self.connection.fill()? {
                    return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
                }
            }
            self.connection
                .registration
                .set_state(ConnectionState::Busy)?;
        }
        self.body_len = 0;
        Ok(self.connection.buffer.drain(..len).collect())
    }

    pub fn json<T: DeserializeOwned>(&mut self) -> Result<T, HttpError> {
        Ok(spec::parse(&self.body()?)?)
    }

    /// Whether the client has hung up.
    pub fn is_abandoned(&self) -> bool {
        let mut watched = [PollFd::new(
            self.connection.registration.stream(),
            PollFlags::empty(),
        )];
        rustix::event::poll(&mut watched, Some(&Timespec::default())) == Ok(1)
    }

    /// The descriptors that came with the request. Call it after reading the body.
    pub fn descriptors(&mut self) -> Vec<OwnedFd> {
        std::mem::take(&mut self.connection.descriptors)
    }

    /// Gives the route the connection, and what was already read past the request's head or body.
    /// The server writes nothing more, and closes the connection when the route returns.
    pub fn hijack(&mut self) -> Result<(UnixStream, Vec<u8>), HttpError> {
        self.connection
            .registration
            .set_state(ConnectionState::Streaming)?;
        let stream = self.connection.registration.stream().try_clone()?;
        self.is_hijacked = true;
        Ok((stream, std::mem::take(&mut self.connection.buffer)))
    }

    /// Whether the connection can serve another request, or `None` if a route has hijacked it.
    pub(super) fn finish(mut self) -> Option<bool> {
        if self.is_hijacked {
            return None;
        }
        // A body that the route did not read is skipped. A client that sent `Expect` has not sent
        // its body and may never do so, so its connection is closed instead.
        let skipped =
            self.body_len() == Some(0) || (self.header("Expect").is_none() && self.body().is_ok());
        if self.connection.buffer.is_empty() {
            self.connection.descriptors.clear();
        }
        Some(self.keep_alive && skipped)
    }
}

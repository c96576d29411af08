//! A client of the VMM's REST API, with a connection for each request.

use std::fmt::{self, Display};
use std::io::{self, BufRead, BufReader, ErrorKind, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use protocol::api::{Fault, FaultKind};
use protocol::{chunked, frame};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::Serialize;
use serde::de::DeserializeOwned;
use spec::{Action, ActionType, Event, InstanceInfo, VmState, VmUpdate, WantedState};

use crate::registry;

/// How long a call to the agent may take, unless the user says. An absent agent is known at once.
pub const AGENT_PATIENCE: Duration = Duration::from_secs(60);
const MAX_HEAD: u64 = 16 << 10;

#[derive(Clone)]
pub struct Api {
    socket: PathBuf,
    /// For each read and write.
    timeout: Option<Duration>,
}

/// The VMM answered with an error.
#[derive(Debug)]
pub struct Refusal(Fault);

impl Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0.fault_message)
    }
}

impl std::error::Error for Refusal {}

/// How a call to the agent failed, if that is what `error` is.
pub fn fault_kind(error: &anyhow::Error) -> Option<FaultKind> {
    error.downcast_ref::<Refusal>()?.0.kind
}

/// The target of a route under `/agent`.
pub fn agent_route(route: &str, timeout: Duration, parameters: &[(&str, &str)]) -> String {
    let mut target = format!("/agent{route}?timeout_ms={}", timeout.as_millis().max(1));
    for (name, value) in parameters {
        target += &format!("&{name}=");
        for byte in value.bytes() {
            match byte {
                b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' | b'/' | b'.' => target.push(byte.into()),
                _ => target += &format!("%{byte:02X}"),
            }
        }
    }
    target
}

impl Api {
    pub fn new(socket: PathBuf) -> Self {
        Self {
            socket,
            timeout: None,
        }
    }

    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self {
            socket: self.socket.clone(),
            timeout: Some(timeout),
        }
    }

    pub fn get<T: DeserializeOwned>(&self, target: &str) -> Result<T> {
        self.fetch(target)?.accepted()?.json()
    }

    /// A `GET` whose answer may have any status.
    pub fn fetch(&self, target: &str) -> Result<Response> {
        Response::read(self.send("GET", target, "", &[], &[])?)
    }

    pub fn put(&self, target: &str, body: &impl Serialize) -> Result<Response> {
        self.exchange("PUT", target, "", body, &[])
    }

    pub fn act(&self, action_type: ActionType) -> Result<()> {
        self.put("/actions", &Action { action_type }).map(drop)
    }

    pub fn state(&self) -> Result<VmState> {
        Ok(self.get::<InstanceInfo>("/")?.state)
    }

    pub fn set_state(&self, state: WantedState) -> Result<()> {
        self.exchange("PATCH", "/vm", "", &VmUpdate { state }, &[])
            .map(drop)
    }

    /// From now on `name` means this descriptor wherever the VMM is given it.
    pub fn lend(&self, name: &str, descriptor: BorrowedFd) -> Result<()> {
        let body = spec::Descriptors { name: name.into() };
        self.exchange("PUT", "/descriptors", "", &body, &[descriptor])
            .map(drop)
    }

    /// The recent events, then each new one, until the VMM ends.
    pub fn events(&self) -> Result<impl Iterator<Item = Event> + use<>> {
        let lines = BufReader::new(self.fetch("/events")?.accepted()?.body()).lines();
        Ok(lines
            .map_while(io::Result::ok)
            .filter_map(|line| serde_json::from_str(&line).ok()))
    }

    /// Turns the connection into a stream of another protocol.
    pub fn upgrade(
        &self,
        target: &str,
        to: &str,
        body: &impl Serialize,
    ) -> Result<BufReader<UnixStream>> {
        let headers = format!("Connection: Upgrade\r\nUpgrade: {to}\r\n");
        Ok(self
            .exchange("PUT", target, &headers, body, &[])?
            .connection)
    }

    /// A `PUT` of all of `content`. If that cannot be read to its end, the body is left unfinished.
    pub fn upload(&self, target: &str, mut content: impl Read) -> Result<()> {
        let socket = self.send("PUT", target, "Transfer-Encoding: chunked\r\n", &[], &[])?;
        loop {
            let piece = frame::read_payload(&mut content)?.unwrap_or_default();
            // The answer says why the VMM stopped reading.
            if chunked::write(&socket, &piece).is_err() || piece.is_empty() {
                return Response::read(socket)?.accepted().map(drop);
            }
        }
    }

    fn exchange(
        &self,
        method: &str,
        target: &str,
        headers: &str,
        body: &impl Serialize,
        descriptors: &[BorrowedFd],
    ) -> Result<Response> {
        let body = serde_json::to_vec(body)?;
        let length = body.len();
        let headers =
            format!("{headers}Content-Type: application/json\r\nContent-Length: {length}\r\n");
        Response::read(self.send(method, target, &headers, &body, descriptors)?)?.accepted()
    }

    fn send(
        &self,
        method: &str,
        target: &str,
        headers: &str,
        body: &[u8],
        descriptors: &[BorrowedFd],
    ) -> Result<UnixStream> {
        let socket = registry::with_short_path(&self.socket, |path| UnixStream::connect(path))
            .with_context(|| format!("cannot reach the VM at {}", self.socket.display()))?;
        socket.set_read_timeout(self.timeout)?;
        socket.set_write_timeout(self.timeout)?;
        let head = format!("{method} {target} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n");
        let request = [head.as_bytes(), body].concat();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        let parts = [IoSlice::new(&request)];
        let sent = rustix::io::retry_on_intr(|| {
            sendmsg(&socket, &parts, &mut control, SendFlags::NOSIGNAL)
        });
        // If this fails, the answer or its absence says why.
        let _ = sent.map(|count| (&socket).write_all(&request[count..]));
        Ok(socket)
    }
}

pub struct Response {
    status: u16,
    headers: Vec<(String, String)>,
    connection: BufReader<UnixStream>,
}

impl Response {
    fn read(socket: UnixStream) -> Result<Self> {
        let mut connection = BufReader::new(socket);
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            let room = MAX_HEAD - head.len() as u64;
            match connection.by_ref().take(room).read_until(b'\n', &mut head) {
                Ok(1..) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    bail!("the VMM does not answer")
                }
                _ => bail!("the VMM ended without answering"),
            }
        }
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut parsed = httparse::Response::new(&mut headers);
        parsed.parse(&head).context("the answer is not HTTP")?;
        let text = |header: &httparse::Header| {
            (
                header.name.into(),
                String::from_utf8_lossy(header.value).into(),
            )
        };
        let headers = parsed.headers.iter().map(text).collect();
        Ok(Self {
            status: parsed.code.unwrap_or_default(),
            headers,
            connection,
        })
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let found = self
            .headers
            .iter()
            .find(|(found, _)| found.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.as_str())
    }

    /// Turns an error status into a [`Refusal`].
    pub fn accepted(self) -> Result<Self> {
        let status = self.status;
        if status < 300 {
            return Ok(self);
        }
        Err(self.json().map_or_else(
            |_| anyhow!("the VMM answered {status}"),
            |fault| Refusal(fault).into(),
        ))
    }

    pub fn body(self) -> Box<dyn Read + Send> {
        if self.header("Transfer-Encoding").is_some() {
            return Box::new(chunked::Reader::new(self.connection));
        }
        let length = self
            .header("Content-Length")
            .and_then(|length| length.parse().ok());
        Box::new(self.connection.take(length.unwrap_or(0)))
    }

    pub fn json<T: DeserializeOwned>(self) -> Result<T> {
        let text = io::read_to_string(self.body()).context("cannot read the VMM's answer")?;
        serde_json::from_str(&text).context("cannot understand the VMM's answer")
    }
}

#[test]
fn a_path_stays_one_parameter() {
    let target = agent_route(
        "/files",
        Duration::from_secs(1),
        &[("path", "/a b&c=é+\r\n")],
    );
    assert_eq!(
        target,
        "/agent/files?timeout_ms=1000&path=/a%20b%26c%3D%C3%A9%2B%0D%0A"
    );
}

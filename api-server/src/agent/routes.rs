//! The routes under `/agent`.

use std::io::{BufReader, Read, Write};
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use protocol::api::{
    EXEC_UPGRADE, ExecRequest, FORWARD_UPGRADE, Fault, FaultKind, FreezeRequest, FreezeStatus,
    MODE_HEADER, UserCredentials,
};
use protocol::command::{self, Command, ForwardTcp, FreezeState, SetTime};
use protocol::network::NetworkSettings;
use protocol::{Base64, chunked};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::client::Agent;
use super::error::{Error, Result};
use super::{exec, files};
use crate::http::{HttpError, Request, Response, RouteResult};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const EXEC_TIMEOUT: Duration = Duration::from_secs(60);
/// Room for 16 MiB of input as base64, and for any command line that Linux takes.
const MAX_EXEC_BODY: usize = 24 << 20;
/// A century, which can be added to any instant.
const MAX_TIMEOUT_MS: u64 = 100 * 365 * 24 * 3600 * 1000;

type InfoQuery = fn(&Agent, Instant) -> Result<Value>;

const TOPICS: [(&str, InfoQuery); 7] = [
    ("os", |agent, deadline| {
        agent.call(&command::GetOsInfo {}, deadline)
    }),
    ("host_name", |agent, deadline| {
        agent.call(&command::GetHostName {}, deadline)
    }),
    ("interfaces", |agent, deadline| {
        agent.call(&command::GetInterfaces {}, deadline)
    }),
    ("filesystems", |agent, deadline| {
        agent.call(&command::GetFilesystems {}, deadline)
    }),
    ("users", |agent, deadline| {
        agent.call(&command::GetUsers {}, deadline)
    }),
    ("time", |agent, deadline| {
        agent.call(&command::GetTime {}, deadline).map(Value::from)
    }),
    ("timezone", |agent, deadline| {
        agent.call(&command::GetTimezone {}, deadline)
    }),
];

/// A request to a route under `/agent`, with its query parameters parsed.
pub struct AgentRequest<'a, 'b> {
    agent: &'a Arc<Agent>,
    request: &'a mut Request<'b>,
    timeout: Option<Duration>,
    path: Option<String>,
    mode: Option<u32>,
}

/// Serves `request` by `route`, which is one of the functions below.
pub fn serve(
    agent: &Arc<Agent>,
    request: &mut Request<'_>,
    route: fn(&mut AgentRequest) -> Result<Response>,
) -> RouteResult {
    Ok(AgentRequest::new(agent, request)
        .and_then(|mut call| route(&mut call))
        .unwrap_or_else(Response::from))
}

impl From<Error> for Response {
    fn from(Error { kind, message }: Error) -> Self {
        let status = match kind {
            FaultKind::BadRequest => 400,
            FaultKind::Disabled => 403,
            FaultKind::NotFound => 404,
            FaultKind::Failed | FaultKind::IsFolder => 422,
            FaultKind::Unsupported => 501,
            FaultKind::BadReply => 502,
            FaultKind::Unreachable => 503,
            FaultKind::TimedOut => 504,
        };
        Self::json(&Fault {
            fault_message: message,
            kind: Some(kind),
        })
        .with_status(status)
    }
}

impl From<HttpError> for Error {
    fn from(error: HttpError) -> Self {
        let kind = if error.status == 503 {
            FaultKind::Unreachable
        } else {
            FaultKind::BadRequest
        };
        Self::new(kind, error.message)
    }
}

impl<'a, 'b> AgentRequest<'a, 'b> {
    fn new(agent: &'a Arc<Agent>, request: &'a mut Request<'b>) -> Result<Self> {
        let (mut timeout, mut path, mut mode) = (None, None, None);
        for (name, value) in form_urlencoded::parse(request.query.as_bytes()) {
            let wrong =
                |wanted| Error::bad_request(format_args!("{name}: {value:?} is not {wanted}"));
            match &*name {
                "timeout_ms" => {
                    let milliseconds: u64 = value.parse().map_err(|_| wrong("a whole number"))?;
                    timeout = Some(Duration::from_millis(milliseconds.min(MAX_TIMEOUT_MS)));
                }
                "mode" => {
                    let bits = u32::from_str_radix(&value, 8)
                        .ok()
                        .filter(|&bits| bits <= 0o7777);
                    mode = Some(bits.ok_or_else(|| wrong("a mode such as 644"))?);
                }
                // Bytes that are not UTF-8 have been replaced, and would name another file.
                "path" if value.contains(['\0', '\u{fffd}']) => {
                    return Err(wrong("UTF-8 without a NUL"));
                }
                "path" => path = Some(value.into_owned()),
                _ => {
                    return Err(Error::bad_request(format_args!(
                        "{name:?} is none of timeout_ms, path and mode"
                    )));
                }
            }
        }
        Ok(Self {
            agent,
            request,
            timeout,
            path,
            mode,
        })
    }

    fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(CALL_TIMEOUT)
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.timeout()
    }

    fn path(&mut self) -> Result<String> {
        self.path
            .take()
            .ok_or_else(|| Error::bad_request("the file must be named, as in ?path=/etc/hostname"))
    }

    fn body<T: DeserializeOwned>(&mut self) -> Result<T> {
        Ok(self.request.json()?)
    }

    fn exec_request(&mut self) -> Result<ExecRequest> {
        spec::parse(&self.request.body_within(MAX_EXEC_BODY)?).map_err(Error::bad_request)
    }

    /// Calls a streaming command, and joins the client to it.
    fn upgrade(&mut self, protocol: &str, command: &impl Command) -> Result<Response> {
        if !self
            .request
            .header("Upgrade")
            .is_some_and(|wanted| wanted.eq_ignore_ascii_case(protocol))
        {
            return Err(Error::bad_request(format_args!(
                "this route needs the header Upgrade: {protocol}"
            )));
        }
        // Taken first, so that nothing starts in the guest if there is no room for the stream.
        let (mut client, from_client) = self.request.hijack()?;
        let (mut guest, from_guest) = match self.agent.open(command, self.deadline()) {
            Ok((_, connection)) => connection.into_parts(),
            Err(error) => return respond_hijacked(&client, error.into()),
        };
        let head = format!(
            "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: {protocol}\r\n\r\n"
        );
        client.write_all(&[head.as_bytes(), &from_guest].concat())?;
        guest.write_all(&from_client)?;
        protocol::relay(client, guest)?;
        Ok(Response::NO_CONTENT)
    }
}

/// Writes a response on a connection that has been hijacked from the server.
fn respond_hijacked(mut client: impl Write, response: Response) -> Result<Response> {
    client.write_all(&response.encode(false))?;
    Ok(Response::NO_CONTENT)
}

pub fn status(call: &mut AgentRequest) -> Result<Response> {
    Ok(Response::json(&call.agent.status(call.deadline())))
}

pub fn exec(call: &mut AgentRequest) -> Result<Response> {
    let request = call.exec_request()?;
    let deadline = Instant::now() + call.timeout.unwrap_or(EXEC_TIMEOUT);
    let outcome = exec::run(call.agent, request, deadline, &|| {
        call.request.is_abandoned()
    })?;
    Ok(Response::json(&outcome))
}

pub fn exec_stream(call: &mut AgentRequest) -> Result<Response> {
    let request = call.exec_request()?;
    if request.stdin.is_some() {
        return Err(Error::bad_request("stdin: a stream's input goes in frames"));
    }
    call.upgrade(EXEC_UPGRADE, &exec::stream_command(&request)?)
}

pub fn forward(call: &mut AgentRequest) -> Result<Response> {
    let target: ForwardTcp = call.body()?;
    call.upgrade(FORWARD_UPGRADE, &target)
}

pub fn read_file(call: &mut AgentRequest) -> Result<Response> {
    let file = files::Download::start(call.agent, &call.path()?, call.timeout())?;
    send_body(call, file, "application/octet-stream")
}

pub fn read_archive(call: &mut AgentRequest) -> Result<Response> {
    let archive = files::Download::start_archive(call.agent, &call.path()?, call.timeout())?;
    send_body(call, archive, "application/x-tar")
}

fn send_body(
    call: &mut AgentRequest,
    mut file: files::Download,
    content_type: &str,
) -> Result<Response> {
    // A file that cannot be read at all gets an error status. Later the body can only break off.
    let mut piece = file.next_piece()?;
    let (mut client, _) = call.request.hijack()?;
    let mode = file
        .mode
        .map(|mode| format!("{MODE_HEADER}: {mode:o}\r\n"))
        .unwrap_or_default();
    let head = format!("HTTP/1.1 200 OK\r\nContent-Type: {content_type}\r\nConnection: close");
    client.write_all(format!("{head}\r\nTransfer-Encoding: chunked\r\n{mode}\r\n").as_bytes())?;
    while let Some(bytes) = piece {
        chunked::write(&client, &bytes)?;
        piece = file
            .next_piece()
            .inspect_err(|error| log::warn!("a file from the guest broke off: {error}"))?;
    }
    chunked::write(&client, &[])?;
    Ok(Response::NO_CONTENT)
}

pub fn write_file(call: &mut AgentRequest) -> Result<Response> {
    let (agent, path, mode, timeout) = (call.agent, call.path()?, call.mode, call.timeout());
    receive_body(call, |body| {
        files::upload(agent, &path, mode, body, timeout)
    })
}

pub fn write_archive(call: &mut AgentRequest) -> Result<Response> {
    let (agent, path, timeout) = (call.agent, call.path()?, call.timeout());
    receive_body(call, |body| {
        files::upload_archive(agent, &path, body, timeout)
    })
}

/// Streams a body of any size to `upload`, and answers with the outcome.
fn receive_body(
    call: &mut AgentRequest,
    upload: impl FnOnce(&mut dyn Read) -> Result<()>,
) -> Result<Response> {
    let (length, expects_continue) = (
        call.request.body_len(),
        call.request.header("Expect").is_some(),
    );
    let (mut client, early) = call.request.hijack()?;
    if expects_continue {
        client.write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
    }
    let source = BufReader::new(early.as_slice().chain(&client));
    let mut body: Box<dyn Read> = match length {
        Some(length) => Box::new(ExactLen(source.take(length as u64))),
        None => Box::new(chunked::Reader::new(source)),
    };
    let written = upload(&mut body);
    respond_hijacked(
        &client,
        written.map_or_else(Response::from, |()| Response::NO_CONTENT),
    )
}

/// A body that must have the length that it announced.
struct ExactLen<R>(std::io::Take<R>);

impl<R: Read> Read for ExactLen<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 && !buffer.is_empty() => {
                Err(std::io::ErrorKind::UnexpectedEof.into())
            }
            count => Ok(count),
        }
    }
}

/// Every topic that the agent answers.
pub fn all_information(call: &mut AgentRequest) -> Result<Response> {
    let (mut topics, deadline) = (Map::new(), call.deadline());
    for (name, query) in TOPICS {
        match query(call.agent, deadline) {
            Ok(answer) => drop(topics.insert(name.into(), answer)),
            Err(error) if matches!(error.kind, FaultKind::Unreachable | FaultKind::BadReply) => {
                return Err(error);
            }
            Err(_) => {}
        }
    }
    Ok(Response::json(&topics))
}

pub fn information(call: &mut AgentRequest) -> Result<Response> {
    let wanted = call
        .request
        .path
        .trim_end_matches('/')
        .rsplit('/')
        .next()
        .unwrap_or_default();
    let Some((_, query)) = TOPICS.iter().find(|(name, _)| *name == wanted) else {
        let names = TOPICS.map(|(name, _)| name).join(", ");
        return Err(Error::bad_request(format_args!(
            "the topic {wanted:?} is none of {names}"
        )));
    };
    Ok(Response::json(&query(call.agent, call.deadline())?))
}

pub fn set_time(call: &mut AgentRequest) -> Result<Response> {
    let SetTime { time } = call.body()?;
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as i64;
    call.agent.call(
        &SetTime {
            time: time.or(Some(now)),
        },
        call.deadline(),
    )?;
    Ok(Response::NO_CONTENT)
}

pub fn freeze(call: &mut AgentRequest) -> Result<Response> {
    let request: FreezeRequest = call.body()?;
    let thaw_after = request
        .thaw_after_ms
        .map(|time| Duration::from_millis(time.min(MAX_TIMEOUT_MS)));
    let count = match request.state {
        FreezeState::Frozen => call.agent.freeze(thaw_after, call.deadline())?,
        FreezeState::Thawed => call.agent.thaw(call.deadline())?,
    };
    Ok(Response::json(&json!({ "count": count })))
}

pub fn freeze_status(call: &mut AgentRequest) -> Result<Response> {
    let state = call
        .agent
        .call(&command::FreezeStatus {}, call.deadline())?;
    Ok(Response::json(&FreezeStatus { state }))
}

pub fn set_credentials(call: &mut AgentRequest) -> Result<Response> {
    let credentials: UserCredentials = call.body()?;
    if let Some(keys) = credentials.ssh_keys {
        let command = command::AddAuthorizedKeys {
            username: credentials.user.clone(),
            keys,
            reset: true,
        };
        call.agent.call(&command, call.deadline())?;
    }
    if let Some(password) = credentials.password {
        let command = command::SetUserPassword {
            username: credentials.user,
            password: Base64(password.into_bytes()),
            crypted: false,
        };
        call.agent.call(&command, call.deadline())?;
    }
    Ok(Response::NO_CONTENT)
}

pub fn mount_share(call: &mut AgentRequest) -> Result<Response> {
    let mount: command::MountShare = call.body()?;
    call.agent.call(&mount, call.deadline())?;
    Ok(Response::NO_CONTENT)
}

pub fn set_network(call: &mut AgentRequest) -> Result<Response> {
    let settings: NetworkSettings = call.body()?;
    call.agent.call(&settings, call.deadline())?;
    Ok(Response::NO_CONTENT)
}

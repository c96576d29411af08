//! Reads and writes the guest's files piece by piece, so their size does not matter.
//!
//! A transfer has no deadline as a whole. Each piece has `timeout`.

use std::io::Read;
use std::time::{Duration, Instant};

use protocol::Base64;
use protocol::api::{ExecRequest, FaultKind};
use protocol::command::{self, Command, FileClose, FileFlush, FileOpen, FileRead, FileWrite};
use protocol::frame::{self, Frame};

use super::client::Agent;
use super::connection::AgentConnection;
use super::error::{Error, Result, sanitize};
use super::exec;

/// What one call to the stock agent carries.
const STOCK_PIECE: usize = 256 << 10;
const DEFAULT_MODE: u32 = 0o644;

/// A file or an archive that is being read from the guest.
pub struct Download<'a> {
    /// The permission bits, which the stock agent does not tell.
    pub mode: Option<u32>,
    source: DownloadSource<'a>,
    timeout: Duration,
}

enum DownloadSource<'a> {
    Stream(AgentConnection),
    Stock(StockFile<'a>),
}

impl<'a> Download<'a> {
    pub fn start(agent: &'a Agent, path: &str, timeout: Duration) -> Result<Self> {
        let command = command::Download { path: path.into() };
        let (mode, source) = match agent.open(&command, Instant::now() + timeout) {
            Ok((info, connection)) => (Some(info.mode), DownloadSource::Stream(connection)),
            Err(error) if error.allows_fallback() => (
                None,
                DownloadSource::Stock(StockFile::open(agent, path, "rb", timeout)?),
            ),
            Err(error) => return Err(error),
        };
        Ok(Self {
            mode,
            source,
            timeout,
        })
    }

    /// Starts to read a file or a folder as a tar archive, which only `husk-agent` can make.
    pub fn start_archive(agent: &'a Agent, path: &str, timeout: Duration) -> Result<Self> {
        let command = command::DownloadArchive { path: path.into() };
        let (_, connection) = agent.open(&command, Instant::now() + timeout)?;
        Ok(Self {
            mode: None,
            source: DownloadSource::Stream(connection),
            timeout,
        })
    }

    /// The next piece, which is never empty, or `None` at the end.
    pub fn next_piece(&mut self) -> Result<Option<Vec<u8>>> {
        match &mut self.source {
            DownloadSource::Stream(connection) => {
                connection.set_deadline(Instant::now() + self.timeout);
                match connection.receive()? {
                    Frame::Output(bytes) if !bytes.is_empty() => Ok(Some(bytes)),
                    last => transfer_result(last).map(|()| None),
                }
            }
            DownloadSource::Stock(file) => {
                let data = file.call(&FileRead {
                    handle: file.handle,
                    count: Some(STOCK_PIECE),
                })?;
                if data.count != data.buf_b64.0.len() {
                    return Err(Error::bad_reply("its count is not the size of its data"));
                }
                Ok((data.count > 0).then_some(data.buf_b64.0))
            }
        }
    }
}

/// Writes all of `content` to `path`. `mode` is for a file that does not exist yet.
pub fn upload(
    agent: &Agent,
    path: &str,
    mode: Option<u32>,
    content: impl Read,
    timeout: Duration,
) -> Result<()> {
    let command = command::Upload {
        path: path.into(),
        mode,
    };
    match agent.open(&command, Instant::now() + timeout) {
        Ok((_, connection)) => send_frames(connection, content, timeout),
        Err(error) if error.allows_fallback() => upload_stock(agent, path, mode, content, timeout),
        Err(error) => Err(error),
    }
}

/// Has `husk-agent` unpack the tar archive in `content` into the folder `path`.
pub fn upload_archive(
    agent: &Agent,
    path: &str,
    content: impl Read,
    timeout: Duration,
) -> Result<()> {
    let command = command::UploadArchive { path: path.into() };
    let (_, connection) = agent.open(&command, Instant::now() + timeout)?;
    send_frames(connection, content, timeout)
}

fn send_frames(
    mut connection: AgentConnection,
    mut content: impl Read,
    timeout: Duration,
) -> Result<()> {
    // The agent sends a frame before the end only to report a failure.
    while !connection.has_input() {
        let piece = frame::read_payload(&mut content).map_err(cut_short)?;
        let frame = piece.map_or(Frame::EndOfInput, Frame::Input);
        connection.set_deadline(Instant::now() + timeout);
        connection.send(&frame)?;
        if frame == Frame::EndOfInput {
            return transfer_result(connection.receive()?);
        }
    }
    transfer_result(connection.receive()?)
        .and(Err(Error::bad_reply("it came before the end of the file")))
}

fn upload_stock(
    agent: &Agent,
    path: &str,
    mode: Option<u32>,
    mut content: impl Read,
    timeout: Duration,
) -> Result<()> {
    let is_new = StockFile::open(agent, path, "rb", timeout)
        .is_err_and(|error| error.kind == FaultKind::NotFound);
    let file = StockFile::open(agent, path, "wb", timeout)?;
    if is_new {
        // The stock agent makes files that anyone may write, and has no command to change that.
        let mode = format!("{:o}", mode.unwrap_or(DEFAULT_MODE));
        let command = ["chmod", "--", &mode, path].map(String::from).into();
        let request = ExecRequest {
            command,
            ..ExecRequest::default()
        };
        if !exec::run(agent, request, Instant::now() + timeout, &|| false)
            .is_ok_and(|chmod| chmod.success)
        {
            log::warn!("cannot run chmod in the guest, so {path:?} has the agent's default mode");
        }
    }
    loop {
        let mut piece = Vec::new();
        let count = content
            .by_ref()
            .take(STOCK_PIECE as u64)
            .read_to_end(&mut piece);
        let count = count.map_err(cut_short)?;
        if count == 0 {
            // A full disk may show only now.
            return file
                .call(&FileFlush {
                    handle: file.handle,
                })
                .map(drop);
        }
        let write = FileWrite {
            handle: file.handle,
            buf_b64: Base64(piece),
            count: None,
        };
        if file.call(&write)?.count != count {
            return Err(Error::new(
                FaultKind::Failed,
                "the guest wrote only part of the file",
            ));
        }
    }
}

fn cut_short(cause: std::io::Error) -> Error {
    Error::bad_request(format_args!("cannot read the request's body: {cause}"))
}

fn transfer_result(frame: Frame) -> Result<()> {
    match frame {
        Frame::Done => Ok(()),
        Frame::Failed(reason) => Err(Error::new(FaultKind::Failed, sanitize(&reason))),
        _ => Err(Error::bad_reply("a frame is out of place")),
    }
}

/// A file opened with the stock commands. The agent holds it until it is told to close it.
struct StockFile<'a> {
    agent: &'a Agent,
    handle: i64,
    timeout: Duration,
}

impl<'a> StockFile<'a> {
    fn open(agent: &'a Agent, path: &str, mode: &str, timeout: Duration) -> Result<Self> {
        let open = FileOpen {
            path: path.into(),
            mode: Some(mode.into()),
        };
        Ok(Self {
            agent,
            handle: agent.call(&open, Instant::now() + timeout)?,
            timeout,
        })
    }

    fn call<C: Command>(&self, command: &C) -> Result<C::Reply> {
        self.agent.call(command, Instant::now() + self.timeout)
    }
}

impl Drop for StockFile<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.call(&FileClose {
            handle: self.handle,
        }) {
            log::debug!("cannot close a file in the guest: {error}");
        }
    }
}

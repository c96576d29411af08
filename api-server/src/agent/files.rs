//! Reads and writes the guest's files piece by piece, so their size does not matter.
//!
//! A transfer has no deadline as a whole. Each piece has `patience`.

use std::io::Read;
use std::time::{Duration, Instant};

use protocol::Base64;
use protocol::api::{ExecRequest, FaultKind};
use protocol::command::{self, Command, FileClose, FileFlush, FileOpen, FileRead, FileWrite};
use protocol::frame::{self, Frame};

use super::client::Agent;
use super::error::{Error, Result, tame};
use super::exec;
use super::link::Link;

/// What one call to the stock agent carries.
const STOCK_PIECE: usize = 256 << 10;
const DEFAULT_MODE: u32 = 0o644;

pub struct Download<'a> {
    /// The permission bits, which the stock agent does not tell.
    pub mode: Option<u32>,
    source: Source<'a>,
    patience: Duration,
}

enum Source<'a> {
    Stream(Link),
    Stock(StockFile<'a>),
}

impl<'a> Download<'a> {
    pub fn start(agent: &'a Agent, path: &str, patience: Duration) -> Result<Self> {
        let command = command::Download { path: path.into() };
        let (mode, source) = match agent.open(&command, Instant::now() + patience) {
            Ok((facts, link)) => (Some(facts.mode), Source::Stream(link)),
            Err(error) if error.calls_for_fallback() => (
                None,
                Source::Stock(StockFile::open(agent, path, "rb", patience)?),
            ),
            Err(error) => return Err(error),
        };
        Ok(Self {
            mode,
            source,
            patience,
        })
    }

    /// The next piece, which is never empty, or `None` at the end.
    pub fn next_piece(&mut self) -> Result<Option<Vec<u8>>> {
        match &mut self.source {
            Source::Stream(link) => {
                link.set_deadline(Instant::now() + self.patience);
                match link.receive()? {
                    Frame::Output(bytes) if !bytes.is_empty() => Ok(Some(bytes)),
                    last => verdict(last).map(|()| None),
                }
            }
            Source::Stock(file) => {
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
    mut content: impl Read,
    patience: Duration,
) -> Result<()> {
    let command = command::Upload {
        path: path.into(),
        mode,
    };
    let mut link = match agent.open(&command, Instant::now() + patience) {
        Ok((_, link)) => link,
        Err(error) if error.calls_for_fallback() => {
            return upload_stock(agent, path, mode, content, patience);
        }
        Err(error) => return Err(error),
    };
    // The agent speaks before the end only to report a failure.
    while !link.has_news() {
        let piece = frame::read_payload(&mut content).map_err(cut_short)?;
        let frame = piece.map_or(Frame::EndOfInput, Frame::Input);
        link.set_deadline(Instant::now() + patience);
        link.send(&frame)?;
        if frame == Frame::EndOfInput {
            return verdict(link.receive()?);
        }
    }
    verdict(link.receive()?).and(Err(Error::bad_reply("it came before the end of the file")))
}

fn upload_stock(
    agent: &Agent,
    path: &str,
    mode: Option<u32>,
    mut content: impl Read,
    patience: Duration,
) -> Result<()> {
    let is_new = StockFile::open(agent, path, "rb", patience)
        .is_err_and(|error| error.kind == FaultKind::NotFound);
    let file = StockFile::open(agent, path, "wb", patience)?;
    if is_new {
        // The stock agent makes files that anyone may write, and has no command to change that.
        let mode = format!("{:o}", mode.unwrap_or(DEFAULT_MODE));
        let command = ["chmod", "--", &mode, path].map(String::from).into();
        let request = ExecRequest {
            command,
            ..ExecRequest::default()
        };
        if !exec::run(agent, request, Instant::now() + patience, &|| false)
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

fn verdict(frame: Frame) -> Result<()> {
    match frame {
        Frame::Done => Ok(()),
        Frame::Failed(reason) => Err(Error::new(FaultKind::Failed, tame(&reason))),
        _ => Err(Error::bad_reply("a frame is out of place")),
    }
}

/// A file opened with the stock commands. The agent holds it until it is told to close it.
struct StockFile<'a> {
    agent: &'a Agent,
    handle: i64,
    patience: Duration,
}

impl<'a> StockFile<'a> {
    fn open(agent: &'a Agent, path: &str, mode: &str, patience: Duration) -> Result<Self> {
        let open = FileOpen {
            path: path.into(),
            mode: Some(mode.into()),
        };
        Ok(Self {
            agent,
            handle: agent.call(&open, Instant::now() + patience)?,
            patience,
        })
    }

    fn call<C: Command>(&self, command: &C) -> Result<C::Reply> {
        self.agent.call(command, Instant::now() + self.patience)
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

//! A command in the guest, joined to this process's input and output.

use std::fmt::{self, Display};
use std::io::{self, BufReader, ErrorKind, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use protocol::api::{EXEC_UPGRADE, ExecOutcome, ExecRequest, FaultKind};
use protocol::frame::{self, Frame, INPUT_WINDOW};
use protocol::{Base64, Exit};
use signal_hook::consts::{SIGPIPE, SIGWINCH};

use crate::api::{AGENT_PATIENCE, Api, agent_route, fault_kind};
use crate::stdio;
use crate::terminal::{self, Raw};

/// The stock agent takes a command's input in one piece.
const MAX_STOCK_INPUT: u64 = 16 << 20;

/// The flags that `run` and `exec` share.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "The command")]
#[group(skip)]
pub struct Options {
    /// Pass standard input to the command
    #[arg(long, short)]
    pub interactive: bool,
    /// Give the command a terminal
    #[arg(long, short)]
    pub tty: bool,
    /// Set a variable, or pass one of yours on
    #[arg(long, short, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// The command's working folder
    #[arg(long, short, value_name = "PATH")]
    workdir: Option<String>,
    /// Whom to run it as, by name or number [default: root]
    #[arg(long, short, value_name = "USER[:GROUP]")]
    user: Option<String>,
}

impl Options {
    pub fn are_given(&self) -> bool {
        self.tty || !self.env.is_empty() || self.workdir.is_some() || self.user.is_some()
    }

    pub fn request(&self, command: Vec<String>) -> ExecRequest {
        let inherited = self.tty.then_some("TERM");
        let variables = inherited
            .into_iter()
            .chain(self.env.iter().map(String::as_str));
        let variable = |entry: &str| match entry.split_once('=') {
            Some((name, value)) => Some((name.into(), value.into())),
            None => Some((entry.into(), std::env::var(entry).ok()?)),
        };
        ExecRequest {
            command,
            env: variables.filter_map(variable).collect(),
            working_dir: self.workdir.clone(),
            user: self.user.clone(),
            stdin: None,
            tty: self.tty.then(terminal::size),
        }
    }
}

/// The guest could not start the program.
#[derive(Debug)]
pub struct NotStarted {
    message: String,
    is_missing: bool,
}

impl NotStarted {
    /// As a shell has it.
    pub fn status(&self) -> u8 {
        if self.is_missing { 127 } else { 126 }
    }

    fn recognise(error: anyhow::Error) -> anyhow::Error {
        match fault_kind(&error) {
            Some(kind @ (FaultKind::NotFound | FaultKind::IsFolder | FaultKind::Failed)) => Self {
                message: error.to_string(),
                is_missing: kind == FaultKind::NotFound,
            }
            .into(),
            _ => error,
        }
    }
}

impl Display for NotStarted {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for NotStarted {}

/// Reaches a running command from any thread.
#[derive(Clone)]
pub struct Remote(Arc<Mutex<UnixStream>>);

impl Remote {
    fn send(&self, frame: &Frame) -> io::Result<()> {
        frame.write_to(&*self.0.lock().unwrap())
    }

    /// Passes on a signal that this process got.
    pub fn signal(&self, signal: i32) {
        let frame = if signal == SIGWINCH {
            Frame::Resize(terminal::size())
        } else {
            Frame::Signal(signal as u8)
        };
        // If the connection has failed, its reader reports that.
        let _ = self.send(&frame);
    }
}

pub struct Session {
    reader: BufReader<UnixStream>,
    pub remote: Remote,
    has_tty: bool,
}

impl Session {
    /// Starts the command, or gives `None` if the guest's agent cannot stream.
    pub fn open(api: &Api, request: &ExecRequest) -> Result<Option<Self>> {
        let has_tty = request.tty.is_some();
        let target = agent_route("/exec-stream", AGENT_PATIENCE, &[]);
        let reader = match api.upgrade(&target, EXEC_UPGRADE, request) {
            Ok(reader) => reader,
            Err(error) => {
                return match fault_kind(&error) {
                    Some(FaultKind::Unsupported) if has_tty => {
                        bail!("a terminal needs husk-agent in the guest; use `husk console`")
                    }
                    Some(FaultKind::Unsupported | FaultKind::Disabled) if !has_tty => Ok(None),
                    _ => Err(NotStarted::recognise(error)),
                };
            }
        };
        let remote = Remote(Arc::new(Mutex::new(reader.get_ref().try_clone()?)));
        Ok(Some(Self {
            reader,
            remote,
            has_tty,
        }))
    }

    /// Passes input and output on until the command ends.
    pub fn attend(mut self, with_input: bool) -> Result<Exit> {
        let (unacknowledged, acknowledge) = mpsc::sync_channel(INPUT_WINDOW);
        if with_input && !terminal::is_in_background() {
            if self.has_tty {
                terminal::make_raw(Raw::InputAndOutput);
            }
            let remote = self.remote.clone();
            thread::spawn(move || send_input(&remote, &unacknowledged));
        } else if !self.has_tty {
            let _ = self.remote.send(&Frame::EndOfInput);
        }
        loop {
            let frame = Frame::read_from(&mut self.reader);
            let written = match frame
                .ok()
                .context("the guest went away before the command ended")?
            {
                Frame::Output(bytes) => terminal::print(bytes),
                Frame::ErrorOutput(bytes) => stdio::ERRORS.put(bytes),
                Frame::InputTaken => {
                    let _ = acknowledge.try_recv();
                    continue;
                }
                Frame::Exit(exit) => return Ok(exit),
                _ => bail!("the guest agent broke the protocol"),
            };
            match written {
                // As if the command had written to that pipe itself.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                    return Ok(Exit::Signal(SIGPIPE));
                }
                written => written.context("cannot write the command's output")?,
            }
        }
    }
}

impl Drop for Session {
    /// The agent waits for this, and a [`Remote`] would keep the connection open.
    fn drop(&mut self) {
        let _ = self.reader.get_ref().shutdown(Shutdown::Both);
    }
}

fn send_input(remote: &Remote, unacknowledged: &SyncSender<()>) -> Result<()> {
    while let Ok(Some(bytes)) = frame::read_payload(stdio::INPUT) {
        unacknowledged.send(())?;
        remote.send(&Frame::Input(bytes))?;
    }
    Ok(remote.send(&Frame::EndOfInput)?)
}

/// Runs a command to its end, and collects its output. Any agent can do this.
pub fn collect(api: &Api, request: &ExecRequest, timeout: Duration) -> Result<ExecOutcome> {
    api.put(&agent_route("/exec", timeout, &[]), request)?
        .json()
}

/// Runs a helper program that has to succeed.
pub fn output_of(api: &Api, words: &[&str]) -> Result<Vec<u8>> {
    let command = words.iter().copied().map(String::from).collect();
    let outcome = collect(
        api,
        &ExecRequest {
            command,
            ..ExecRequest::default()
        },
        AGENT_PATIENCE,
    )
    .with_context(|| format!("this needs {} in the guest", words[0]))?;
    let errors = terminal::printable(String::from_utf8_lossy(&outcome.stderr.0).trim());
    ensure!(
        outcome.success,
        "{} failed in the guest: {errors}",
        words[0]
    );
    ensure!(
        !outcome.truncated,
        "the output of {} is over 16 MiB",
        words[0]
    );
    Ok(outcome.stdout.0)
}

/// Does for the stock agent what a [`Session`] does: all the input first, the output at the end.
pub fn run_whole(api: &Api, mut request: ExecRequest, with_input: bool) -> Result<Exit> {
    if with_input {
        let mut input = Vec::new();
        stdio::INPUT
            .take(MAX_STOCK_INPUT + 1)
            .read_to_end(&mut input)?;
        if input.len() as u64 > MAX_STOCK_INPUT {
            bail!("the guest's agent takes at most 16 MiB of input; use `husk cp`, or husk-agent");
        }
        request.stdin = Some(Base64(input));
    }
    let outcome = collect(api, &request, crate::units::FOREVER).map_err(NotStarted::recognise)?;
    terminal::print(&outcome.stdout.0)?;
    stdio::ERRORS.put(&outcome.stderr.0)?;
    if outcome.truncated {
        let status = outcome.exit.shell_status();
        bail!(
            "the command ended with status {status}, but the guest's agent cut its output at 16 MiB"
        );
    }
    Ok(outcome.exit)
}

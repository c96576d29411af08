//! A command in the guest, joined to this process's input and output.

use std::io::{self, BufReader, ErrorKind, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Context, Result, bail};
use client::{AGENT_TIMEOUT, Client, agent_route};
use protocol::api::{EXEC_UPGRADE, ExecRequest, FaultKind};
use protocol::frame::{self, Frame, INPUT_WINDOW};
use protocol::{Base64, Exit};
use runner::exec::{SpawnError, exec_buffered};
use signal_hook::consts::{SIGPIPE, SIGWINCH};

use crate::stdio;
use crate::terminal::{self, RawMode};

/// The stock agent takes a command's input in one piece.
const MAX_STOCK_INPUT: u64 = 16 << 20;

/// The flags that say how a command runs in the guest. `husk run` and `husk exec` share them.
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
    /// Whether a flag is given that makes no sense without a command.
    pub fn needs_command(&self) -> bool {
        self.tty || !self.env.is_empty() || self.workdir.is_some() || self.user.is_some()
    }

    /// The agent's request to run `command` with these flags.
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

/// Reaches a running command from any thread.
#[derive(Clone)]
pub struct CommandHandle(Arc<Mutex<UnixStream>>);

impl CommandHandle {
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

/// A command that is running in the guest, with a stream for its input and output.
pub struct Session {
    reader: BufReader<UnixStream>,
    pub handle: CommandHandle,
    has_tty: bool,
}

impl Session {
    /// Starts the command, or gives `None` if the guest's agent cannot stream.
    pub fn open(api: &Client, request: &ExecRequest) -> Result<Option<Self>> {
        let has_tty = request.tty.is_some();
        let target = agent_route("/exec-stream", AGENT_TIMEOUT, &[]);
        let reader = match api.upgrade(&target, EXEC_UPGRADE, request) {
            Ok(reader) => reader,
            Err(error) => {
                return match error.agent_kind() {
                    Some(FaultKind::Unsupported) if has_tty => {
                        bail!("a terminal needs husk-agent in the guest; use `husk console`")
                    }
                    Some(FaultKind::Unsupported | FaultKind::Disabled) if !has_tty => Ok(None),
                    _ => Err(SpawnError::from_agent_error(error)),
                };
            }
        };
        let handle = CommandHandle(Arc::new(Mutex::new(reader.get_ref().try_clone()?)));
        Ok(Some(Self {
            reader,
            handle,
            has_tty,
        }))
    }

    /// Passes input and output on until the command ends.
    pub fn relay_until_exit(mut self, with_input: bool) -> Result<Exit> {
        let (unacknowledged, acknowledge) = mpsc::sync_channel(INPUT_WINDOW);
        if with_input && !terminal::is_in_background() {
            if self.has_tty {
                terminal::make_raw(RawMode::InputAndOutput);
            }
            let handle = self.handle.clone();
            thread::spawn(move || send_input(&handle, &unacknowledged));
        } else if !self.has_tty {
            let _ = self.handle.send(&Frame::EndOfInput);
        }
        loop {
            let frame = Frame::read_from(&mut self.reader);
            let written = match frame
                .ok()
                .context("the guest went away before the command ended")?
            {
                Frame::Output(bytes) => terminal::print(bytes),
                Frame::ErrorOutput(bytes) => stdio::STDERR.put(bytes),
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
    /// The agent waits for the connection to close, which a live [`CommandHandle`] would prevent.
    fn drop(&mut self) {
        let _ = self.reader.get_ref().shutdown(Shutdown::Both);
    }
}

/// Sends standard input to the command. The bounded channel keeps at most a window of frames
/// unacknowledged.
fn send_input(handle: &CommandHandle, unacknowledged: &SyncSender<()>) -> Result<()> {
    while let Ok(Some(bytes)) = frame::read_payload(stdio::STDIN) {
        unacknowledged.send(())?;
        handle.send(&Frame::Input(bytes))?;
    }
    Ok(handle.send(&Frame::EndOfInput)?)
}

/// Runs a command through the stock agent, which cannot stream: all the input is read first, and
/// the output is printed at the end.
pub fn run_buffered(api: &Client, mut request: ExecRequest, with_input: bool) -> Result<Exit> {
    if with_input {
        let mut input = Vec::new();
        stdio::STDIN
            .take(MAX_STOCK_INPUT + 1)
            .read_to_end(&mut input)?;
        if input.len() as u64 > MAX_STOCK_INPUT {
            bail!("the guest's agent takes at most 16 MiB of input; use `husk cp`, or husk-agent");
        }
        request.stdin = Some(Base64(input));
    }
    let outcome = exec_buffered(api, &request, runner::units::FOREVER)
        .map_err(SpawnError::from_agent_error)?;
    terminal::print(&outcome.stdout.0)?;
    stdio::STDERR.put(&outcome.stderr.0)?;
    if outcome.truncated {
        let status = outcome.exit.shell_status();
        bail!(
            "the command ended with status {status}, but the guest's agent cut its output at 16 MiB"
        );
    }
    Ok(outcome.exit)
}

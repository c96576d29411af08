//! `husk-exec-stream`: a program whose input, output and signals pass while it runs.

use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use protocol::command::{ExecStream, Started};
use protocol::frame::{self, Frame, INPUT_WINDOW};
use protocol::{Exit, TerminalSize};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use super::{Agent, StreamHandler, exec};
use crate::accounts::Account;
use crate::connection::{Connection, SharedWriter};
use crate::error::{Context, Error, Result};
use crate::sys;

/// How long the program's children may go on writing to its output after it has ended.
const OUTPUT_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// From SIGHUP to SIGKILL, when the host has hung up.
const HANG_UP_GRACE: Duration = Duration::from_secs(2);
/// What a terminal takes for the end of input.
const CONTROL_D: u8 = 4;

/// A running program, with our ends of its pipes or its terminal.
struct StreamingProcess {
    child: Child,
    input: File,
    outputs: Vec<Output>,
    terminal: Option<File>,
}

/// One output of the program, and the kind of frame that carries it.
struct Output {
    source: File,
    frame: fn(Vec<u8>) -> Frame,
}

pub fn start(request: ExecStream) -> Result<(Started, StreamHandler)> {
    let mut command = Command::new(&request.path);
    let account = request.user.as_deref().map(Account::find).transpose()?;
    if let Some(Account { name, home, .. }) = &account {
        command.envs([("USER", name), ("LOGNAME", name), ("HOME", home)]);
    }
    command
        .args(&request.arg)
        .envs(exec::variables(&request.env)?);
    if let Some(folder) = &request.cwd {
        // Left to `spawn`, a missing folder would read as a missing program.
        if !std::path::Path::new(folder).is_dir() {
            return Err(Error::new(format!("the guest has no folder {folder:?}")));
        }
        command.current_dir(folder);
    }
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let terminal = request
        .tty
        .map(|size| attach_terminal(&mut command, size, account.as_ref()));
    let terminal = terminal.transpose().context("open a terminal")?;
    sys::start_session(&mut command, terminal.is_some(), account);
    let child = command.spawn().context(format!("run {:?}", request.path))?;
    let started = Started {
        pid: child.id().into(),
    };
    let process = StreamingProcess::new(child, terminal);
    Ok((
        started,
        Box::new(|agent, connection| process.run(agent, connection)),
    ))
}

/// Gives the terminal's master side three times: for input, for output, and for resizing.
fn attach_terminal(
    command: &mut Command,
    size: TerminalSize,
    owner: Option<&Account>,
) -> io::Result<[File; 3]> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = File::from(openpt(flags)?);
    unlockpt(&master)?;
    resize(&master, size)?;
    let peer = ioctl_tiocgptpeer(&master, flags)?;
    rustix::fs::fchown(&peer, owner.map(|owner| owner.uid), None)?;
    command
        .stdin(peer.try_clone()?)
        .stdout(peer.try_clone()?)
        .stderr(peer);
    Ok([master.try_clone()?, master.try_clone()?, master])
}

fn resize(terminal: &File, size: TerminalSize) -> io::Result<()> {
    let size = Winsize {
        ws_row: size.rows,
        ws_col: size.columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    Ok(tcsetwinsize(terminal, size)?)
}

impl StreamingProcess {
    fn new(mut child: Child, terminal: Option<[File; 3]>) -> Self {
        if let Some([input, source, terminal]) = terminal {
            let outputs = vec![Output {
                source,
                frame: Frame::Output,
            }];
            return Self {
                child,
                input,
                outputs,
                terminal: Some(terminal),
            };
        }
        fn piped(pipe: Option<impl Into<OwnedFd>>) -> File {
            pipe.expect("a program without a terminal has pipes")
                .into()
                .into()
        }
        let outputs = vec![
            Output {
                source: piped(child.stdout.take()),
                frame: Frame::Output,
            },
            Output {
                source: piped(child.stderr.take()),
                frame: Frame::ErrorOutput,
            },
        ];
        Self {
            input: piped(child.stdin.take()),
            child,
            outputs,
            terminal: None,
        }
    }

    fn run(self, agent: &Agent, connection: &mut Connection) -> io::Result<()> {
        let _streaming = agent.streams.read();
        let Self {
            mut child,
            input,
            outputs,
            terminal,
        } = self;
        let pid = Pid::from_child(&child);
        let (ended, running) = io::pipe()?;
        let (queue, queued) = mpsc::sync_channel(INPUT_WINDOW);
        let (writer, is_terminal) = (connection.writer.clone(), terminal.is_some());
        // Not joined: a child of the program may hold its input open and never read it.
        thread::spawn(move || forward_input(input, queued, is_terminal, &writer));
        let (ended, writer) = (&ended, &connection.writer);
        thread::scope(|scope| {
            let waiter = scope.spawn(move || {
                let _closed_at_the_end = running;
                wait_without_reaping(pid)
            });
            scope.spawn(move || {
                let delivered = forward_output(outputs, ended, writer);
                let exit = waiter.join().expect("waiting does not panic");
                delivered.and_then(|()| writer.send(Frame::Exit(exit?)))
            });
            let mut queue = Some(queue);
            while let Ok(frame) = Frame::read_from(&mut connection.reader) {
                // None of these can fail while there is a program left to receive them.
                match (frame, &queue, &terminal) {
                    (Frame::Input(bytes), Some(queue), _) => drop(queue.send(bytes)),
                    (Frame::EndOfInput, ..) => queue = None,
                    (Frame::Resize(size), _, Some(terminal)) => drop(resize(terminal, size)),
                    (Frame::Signal(number), ..) => {
                        signal(pid, Signal::from_named_raw(number.into()))
                    }
                    _ => {}
                }
            }
            for (timeout, next) in [(Duration::ZERO, Signal::HUP), (HANG_UP_GRACE, Signal::KILL)] {
                if !has_ended(ended, timeout) {
                    signal(pid, Some(next));
                }
            }
        });
        child.wait().map(drop)
    }
}

fn signal(leader: Pid, signal: Option<Signal>) {
    let _ = signal.map(|signal| kill_process_group(leader, signal));
}

fn has_ended(ended: &PipeReader, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).ok();
    poll(&mut [PollFd::new(ended, PollFlags::IN)], timeout.as_ref()) == Ok(1)
}

/// While the process is not reaped its id cannot be reused, so a late signal cannot reach another
/// process.
fn wait_without_reaping(pid: Pid) -> io::Result<Exit> {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    let status = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), options))?;
    let exit = status.and_then(|status| {
        status
            .exit_status()
            .map(Exit::ExitCode)
            .or(status.terminating_signal().map(Exit::Signal))
    });
    exit.ok_or_else(|| io::Error::other("the process has no exit status"))
}

fn forward_input(
    mut input: File,
    queued: Receiver<Vec<u8>>,
    is_terminal: bool,
    writer: &SharedWriter,
) {
    for bytes in queued {
        // Input that the program no longer takes is dropped. The host sends no more of it once
        // its window is used up.
        if input.write_all(&bytes).is_ok() && writer.send(Frame::InputTaken).is_err() {
            return;
        }
    }
    if is_terminal {
        let _ = input.write_all(&[CONTROL_D]);
    }
}

/// Sends the outputs on until they are closed, or the program has ended and they are drained.
fn forward_output(
    mut outputs: Vec<Output>,
    ended: &PipeReader,
    writer: &SharedWriter,
) -> io::Result<()> {
    let mut deadline: Option<Instant> = None;
    while !outputs.is_empty() {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if left == Some(Duration::ZERO) {
            return outputs.iter().try_for_each(|output| output.drain(writer));
        }
        let mut fds: Vec<_> = outputs
            .iter()
            .map(|output| PollFd::new(&output.source, PollFlags::IN))
            .collect();
        fds.extend(
            deadline
                .is_none()
                .then(|| PollFd::new(ended, PollFlags::IN)),
        );
        match poll(
            &mut fds,
            left.and_then(|left| Timespec::try_from(left).ok()).as_ref(),
        ) {
            Err(Errno::INTR) => continue,
            result => result?,
        };
        let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        if ready.get(outputs.len()) == Some(&true) {
            deadline = Some(Instant::now() + OUTPUT_DRAIN_TIMEOUT);
        }
        for index in (0..outputs.len()).rev().filter(|&index| ready[index]) {
            // A terminal that every process has closed reads as an error.
            match frame::read_payload(&outputs[index].source) {
                Ok(Some(bytes)) => writer.send((outputs[index].frame)(bytes))?,
                Ok(None) | Err(_) => drop(outputs.remove(index)),
            }
        }
    }
    Ok(())
}

impl Output {
    /// Sends what has been written so far. A slow host must not cost the program its last lines.
    fn drain(&self, writer: &SharedWriter) -> io::Result<()> {
        // A terminal counts only the front of its buffer, so ask again, a bounded number of times.
        for _ in 0..32 {
            let mut waiting = (&self.source).take(rustix::io::ioctl_fionread(&self.source)?);
            while let Some(bytes) = frame::read_payload(&mut waiting)? {
                writer.send((self.frame)(bytes))?;
            }
        }
        Ok(())
    }
}

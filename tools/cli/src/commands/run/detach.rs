//! `husk run --detach`: the same `husk run` as a second process, whose output goes to a record.
//!
//! The first process only waits until the VM is up, so that a mistake is still reported in the
//! terminal, and by the exit status. The second tells it how far it has got in two lines: the VM's
//! name, and then that the VM has started.

use std::io::{self, BufRead, BufReader, PipeReader};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use anyhow::Result;
use protocol::frame::{self, Frame};
use runner::record::{Record, Recorder};
use rustix::stdio::{dup2_stderr, dup2_stdout};

use crate::commands::background;
use crate::{failure, terminal};

/// The hidden flag by which the second process knows what it is.
const CHILD_FLAG: &str = "--detached-child";

/// The first process. Gives its exit status.
pub fn start_child() -> Result<u8> {
    let mut child = Command::new(std::env::current_exe()?)
        .args(["run", CHILD_FLAG])
        .args(std::env::args_os().skip(2))
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()?;
    let pipe = child.stdout.take().expect("its output is piped");
    let mut lines = BufReader::new(pipe).lines().map_while(io::Result::ok);
    // Until it has a name, it reports its own errors.
    let Some(name) = lines.next() else {
        return exit_status(child);
    };
    if lines.next().is_some() {
        terminal::print(name + "\n")?;
        return Ok(0);
    }
    let status = exit_status(child)?;
    if let Some(record) = Record::open(&name)? {
        record.read_output(false, background::show)?;
        record.remove()?;
    }
    Ok(status)
}

fn exit_status(mut child: Child) -> Result<u8> {
    let code = child.wait()?.code();
    Ok(code.map_or(failure::INTERNAL_STATUS, |code| code as u8))
}

/// The second process, from the moment that its output is recorded.
pub struct Detached {
    recorder: Arc<Mutex<Recorder>>,
    copiers: [JoinHandle<()>; 2],
    pub parent: Parent,
}

/// The first process, as the second reaches it.
#[derive(Clone)]
pub struct Parent(Arc<OwnedFd>);

impl Detached {
    pub fn start(name: &str) -> Result<Self> {
        let recorder = Arc::new(Mutex::new(Recorder::create(name)?));
        let parent = Parent(Arc::new(io::stdout().as_fd().try_clone_to_owned()?));
        let ((output, output_writer), (errors, errors_writer)) = (io::pipe()?, io::pipe()?);
        dup2_stdout(output_writer)?;
        dup2_stderr(errors_writer)?;
        parent.tell(name);
        Ok(Self {
            copiers: [
                copy(output, Frame::Output, recorder.clone()),
                copy(errors, Frame::ErrorOutput, recorder.clone()),
            ],
            recorder,
            parent,
        })
    }

    /// Records the last of the output, and then the exit status.
    pub fn finish(self, status: u8) -> Result<()> {
        let null = std::fs::File::options().write(true).open("/dev/null")?;
        dup2_stdout(&null)?;
        dup2_stderr(&null)?;
        for copier in self.copiers {
            let _ = copier.join();
        }
        self.recorder.lock().unwrap().finish(status);
        Ok(())
    }
}

impl Parent {
    /// Lets the first process go, and leaves its terminal. Until now Ctrl-C has reached both.
    pub fn release(&self) {
        let _ = rustix::process::setsid();
        self.tell("started");
    }

    fn tell(&self, line: &str) {
        // The VM runs on if nobody is listening.
        let _ = rustix::io::write(&self.0, format!("{line}\n").as_bytes());
    }
}

fn copy(
    pipe: PipeReader,
    kind: fn(Vec<u8>) -> Frame,
    recorder: Arc<Mutex<Recorder>>,
) -> JoinHandle<()> {
    thread::spawn(move || {
        while let Ok(Some(bytes)) = frame::read_payload(&pipe) {
            recorder.lock().unwrap().append(&kind(bytes));
        }
    })
}

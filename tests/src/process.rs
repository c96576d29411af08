//! Child processes.

use std::io::Write;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::stream::tail;
use crate::{Stream, wait_for};

/// A child whose output is being read. It is killed when dropped.
pub struct Process {
    child: Child,
    name: String,
    /// Take it to close the child's input.
    pub stdin: Option<ChildStdin>,
    pub stdout: Stream,
    pub stderr: Stream,
}

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_with_stdout(command, Stdio::piped())
    }

    /// Unless `stdout` is a new pipe, the `stdout` stream stays empty.
    #[track_caller]
    pub fn spawn_with_stdout(command: &mut Command, stdout: Stdio) -> Self {
        let name = command.get_program().to_string_lossy().into_owned();
        let spawned = command
            .stdin(Stdio::piped())
            .stdout(stdout)
            .stderr(Stdio::piped())
            .spawn();
        let mut child = spawned.unwrap_or_else(|error| {
            panic!("cannot run {name}: {error}; `tools/dev setup` installs what the tests need")
        });
        let stdout = child
            .stdout
            .take()
            .map_or_else(|| Stream::new(std::io::empty()), Stream::new);
        Self {
            name,
            stdin: child.stdin.take(),
            stdout,
            stderr: Stream::new(child.stderr.take().unwrap()),
            child,
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Writes to the child's input.
    #[track_caller]
    pub fn send(&mut self, text: &str) {
        self.stdin
            .as_mut()
            .expect("the input is open")
            .write_all(text.as_bytes())
            .unwrap();
    }

    /// Gives a command to the bare-metal guest's shell, and returns its answer.
    #[track_caller]
    pub fn ask(&mut self, command: &str) -> String {
        self.send(&format!("{command}\n"));
        let name = command.split(':').next().unwrap();
        self.stdout.line_after(&format!("{name}: "))
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// The exit status, if the child has ended.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for(&format!("{} to end", self.name), || self.status())
    }

    /// Waits for the child to exit, and returns its code.
    #[track_caller]
    pub fn exit_code(&mut self) -> i32 {
        let status = self.wait();
        status
            .code()
            .unwrap_or_else(|| panic!("{} ended with {status}", self.name))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let ended = self.child.try_wait();
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!(
                "--- {} ({ended:?})\n{}{}",
                self.name,
                tail(&self.stdout.text()),
                tail(&self.stderr.text())
            );
        }
    }
}

/// Runs a command that must succeed, and returns its output without the final newline.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let mut process = Process::spawn(command);
    process.stdin = None;
    let output = process.stdout.finish();
    let status = process.wait();
    assert!(
        status.success(),
        "{command:?} ended with {status}: {}",
        process.stderr.finish()
    );
    output.trim_end().into()
}

/// Runs a shell script that must succeed at every line, and returns its output.
#[track_caller]
pub fn shell(script: &str) -> String {
    run(Command::new("sh").args(["-ec", script]))
}

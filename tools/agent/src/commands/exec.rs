//! `guest-exec`: a program whose output is collected, and fetched when it has ended.

use std::collections::HashMap;
use std::io::{self, PipeReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::thread::{self, JoinHandle};

use protocol::Base64;
use protocol::command::{Capture, CaptureMode, Exec, ExecState, Started};

use crate::error::{Context, Error, Result};
use crate::sys;

/// For each of the two outputs, as in the stock agent.
const MAX_OUTPUT: u64 = 16 << 20;

/// The processes that `guest-exec` has started and whose results have not been fetched, by id.
#[derive(Default)]
pub struct ExecProcesses(Mutex<HashMap<i64, JoinHandle<ExecState>>>);

impl ExecProcesses {
    pub fn start(&self, exec: Exec) -> Result<Started> {
        let mut command = Command::new(&exec.path);
        command.args(&exec.arg);
        if let Some(env) = &exec.env {
            command.env_clear().envs(variables(env)?);
        }
        command.stdin(if exec.input_data.is_some() {
            Stdio::piped()
        } else {
            Stdio::null()
        });
        let outputs = capture(&mut command, exec.capture_output).context("make a pipe")?;
        sys::start_session(&mut command, false, None);
        let child = command.spawn().context(format!("run {:?}", exec.path))?;
        // The command holds the pipes' writing ends.
        drop(command);
        let pid = child.id().into();
        let input = exec.input_data.unwrap_or_default().0;
        let waiter = thread::Builder::new().spawn(move || finish(child, &input, outputs));
        self.0
            .lock()
            .unwrap()
            .insert(pid, waiter.context("start a thread")?);
        Ok(Started { pid })
    }

    /// The end is reported once, and then the process is forgotten.
    pub fn status(&self, pid: i64) -> Result<ExecState> {
        let mut processes = self.0.lock().unwrap();
        let unknown = || Error::new(format!("guest-exec started no process {pid}"));
        let waiter = processes.remove(&pid).ok_or_else(unknown)?;
        if waiter.is_finished() {
            return waiter
                .join()
                .map_err(|_| Error::new("the process's result was lost"));
        }
        processes.insert(pid, waiter);
        Ok(ExecState::default())
    }
}

pub fn variables(entries: &[String]) -> Result<Vec<(&str, &str)>> {
    let bad = |entry| Error::new(format!("the variable {entry:?} is not NAME=VALUE"));
    entries
        .iter()
        .map(|entry| entry.split_once('=').ok_or_else(|| bad(entry)))
        .collect()
}

fn capture(command: &mut Command, capture: Capture) -> io::Result<[Option<PipeReader>; 2]> {
    let mode = match capture {
        Capture::Flag(false) => CaptureMode::None,
        Capture::Flag(true) => CaptureMode::Separated,
        Capture::Mode(mode) => mode,
    };
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let mut outputs = [None, None];
    if matches!(
        mode,
        CaptureMode::Stdout | CaptureMode::Separated | CaptureMode::Merged
    ) {
        let (reader, writer) = io::pipe()?;
        if mode == CaptureMode::Merged {
            command.stderr(writer.try_clone()?);
        }
        command.stdout(writer);
        outputs[0] = Some(reader);
    }
    if matches!(mode, CaptureMode::Stderr | CaptureMode::Separated) {
        let (reader, writer) = io::pipe()?;
        command.stderr(writer);
        outputs[1] = Some(reader);
    }
    Ok(outputs)
}

fn finish(mut child: Child, input: &[u8], outputs: [Option<PipeReader>; 2]) -> ExecState {
    let stdin = child.stdin.take();
    let [out, err] = thread::scope(|scope| {
        // A program is free to leave its input unread.
        scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input)));
        outputs
            .map(|pipe| scope.spawn(|| pipe.and_then(collect)))
            .map(|reader| reader.join().ok().flatten())
    });
    let ((out_data, out_truncated), (err_data, err_truncated)) = (out.unzip(), err.unzip());
    let status = child.wait().ok();
    ExecState {
        exited: true,
        exitcode: status.and_then(|status| status.code()),
        signal: status.and_then(|status| status.signal()),
        out_data,
        err_data,
        out_truncated,
        err_truncated,
    }
}

/// The output, if there is any, and whether its end was dropped.
fn collect(mut pipe: PipeReader) -> Option<(Base64, bool)> {
    let mut bytes = Vec::new();
    let kept = Read::by_ref(&mut pipe)
        .take(MAX_OUTPUT)
        .read_to_end(&mut bytes);
    let dropped = kept.and_then(|_| io::copy(&mut pipe, &mut io::sink()));
    (!bytes.is_empty()).then_some((Base64(bytes), !matches!(dropped, Ok(0))))
}

//! Runs a program in the guest, and collects its output.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use protocol::api::{ExecOutcome, ExecRequest, FaultKind};
use protocol::command::{Capture, Exec, ExecStatus, ExecStream};
use protocol::frame::{Frame, INPUT_WINDOW, MAX_PAYLOAD};
use protocol::{Base64, Exit};

use super::client::Agent;
use super::connection::AgentConnection;
use super::error::{Error, Result};

/// For each of the two outputs.
const MAX_OUTPUT: usize = 16 << 20;
/// The stock agent cannot add to its environment, only replace it.
const STOCK_PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const FIRST_POLL: Duration = Duration::from_millis(2);
const SLOWEST_POLL: Duration = Duration::from_millis(250);

/// Checks a request, and puts it in the agent's terms.
pub fn stream_command(request: &ExecRequest) -> Result<ExecStream> {
    let (path, arguments) = request
        .command
        .split_first()
        .ok_or_else(|| Error::bad_request("command is empty"))?;
    if let Some(name) = request
        .env
        .keys()
        .find(|name| name.is_empty() || name.contains('='))
    {
        return Err(Error::bad_request(format_args!(
            "env: {name:?} is not a variable's name"
        )));
    }
    let env: Vec<_> = request
        .env
        .iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    if request
        .command
        .iter()
        .chain(&env)
        .any(|text| text.contains('\0'))
    {
        return Err(Error::bad_request("an argument or variable holds a NUL"));
    }
    let (cwd, user) = (request.working_dir.clone(), request.user.clone());
    Ok(ExecStream {
        path: path.clone(),
        arg: arguments.into(),
        env,
        cwd,
        user,
        tty: request.tty,
    })
}

/// `is_abandoned` tells that nobody waits for the outcome any more.
pub fn run(
    agent: &Agent,
    request: ExecRequest,
    deadline: Instant,
    is_abandoned: &dyn Fn() -> bool,
) -> Result<ExecOutcome> {
    if request.tty.is_some() {
        return Err(Error::bad_request("tty is for /agent/exec-stream"));
    }
    let command = stream_command(&request)?;
    let input = request.stdin.unwrap_or_default().0;
    match agent.open(&command, deadline) {
        Ok((_, connection)) => collect(connection, &input),
        Err(error) if error.allows_fallback() => {
            run_stock(agent, command, input, deadline, is_abandoned)
        }
        Err(error) => Err(error),
    }
}

fn outcome(exit: Exit, [mut stdout, mut stderr]: [Vec<u8>; 2], truncated: bool) -> ExecOutcome {
    let truncated = truncated || stdout.len().max(stderr.len()) > MAX_OUTPUT;
    stdout.truncate(MAX_OUTPUT);
    stderr.truncate(MAX_OUTPUT);
    let (stdout, stderr) = (Base64(stdout), Base64(stderr));
    ExecOutcome {
        success: exit.success(),
        exit,
        stdout,
        stderr,
        truncated,
    }
}

fn collect(mut connection: AgentConnection, input: &[u8]) -> Result<ExecOutcome> {
    let pieces = input
        .chunks(MAX_PAYLOAD)
        .map(|piece| Frame::Input(piece.into()));
    let mut unsent = pieces.chain([Frame::EndOfInput]);
    unsent
        .by_ref()
        .take(INPUT_WINDOW)
        .try_for_each(|frame| connection.send(&frame))?;
    let mut outputs = [Vec::new(), Vec::new()];
    loop {
        let (output, bytes) = match connection.receive() {
            Ok(Frame::Output(bytes)) => (&mut outputs[0], bytes),
            Ok(Frame::ErrorOutput(bytes)) => (&mut outputs[1], bytes),
            Ok(Frame::InputTaken) => {
                unsent
                    .next()
                    .map(|frame| connection.send(&frame))
                    .transpose()?;
                continue;
            }
            Ok(Frame::Exit(exit)) => return Ok(outcome(exit, outputs, false)),
            Ok(_) => return Err(Error::bad_reply("a frame is out of place")),
            // Hanging up ends the process.
            Err(error) if error.kind() == ErrorKind::TimedOut => return Err(timed_out("is ended")),
            Err(error) => return Err(error.into()),
        };
        // One byte more than is kept shows that there was more.
        let room = MAX_OUTPUT + 1 - output.len();
        output.extend_from_slice(&bytes[..bytes.len().min(room)]);
    }
}

fn run_stock(
    agent: &Agent,
    ExecStream {
        path,
        arg,
        mut env,
        cwd,
        user,
        ..
    }: ExecStream,
    input: Vec<u8>,
    deadline: Instant,
    is_abandoned: &dyn Fn() -> bool,
) -> Result<ExecOutcome> {
    if cwd.is_some() || user.is_some() {
        let message = "choosing the user or the working folder needs husk-agent in the guest";
        return Err(Error::new(FaultKind::Unsupported, message));
    }
    if !env.is_empty() && !env.iter().any(|variable| variable.starts_with("PATH=")) {
        env.push(STOCK_PATH.into());
    }
    let exec = Exec {
        path,
        arg,
        env: (!env.is_empty()).then_some(env),
        input_data: (!input.is_empty()).then_some(Base64(input)),
        capture_output: Capture::Flag(true),
    };
    let status = ExecStatus {
        pid: agent.call(&exec, deadline)?.pid,
    };
    let mut pause = FIRST_POLL;
    let state = loop {
        // Other calls get their turn in between.
        std::thread::sleep(pause.min(deadline.saturating_duration_since(Instant::now())));
        pause = (pause * 2).min(SLOWEST_POLL);
        match agent.call(&status, deadline) {
            Ok(state) if state.exited => break state,
            Ok(_) if is_abandoned() => return Err(timed_out("may still be running")),
            Ok(_) => {}
            Err(_) if Instant::now() >= deadline => return Err(timed_out("may still be running")),
            Err(error) => return Err(error),
        }
    };
    let exit = state
        .signal
        .map(Exit::Signal)
        .or(state.exitcode.map(Exit::ExitCode));
    let exit = exit.ok_or_else(|| Error::bad_reply("it has neither an exit code nor a signal"))?;
    let outputs = [state.out_data, state.err_data].map(|data| data.unwrap_or_default().0);
    Ok(outcome(
        exit,
        outputs,
        [state.out_truncated, state.err_truncated].contains(&Some(true)),
    ))
}

fn timed_out(consequence: &str) -> Error {
    Error::new(
        FaultKind::TimedOut,
        format_args!("the command did not finish in time, and {consequence}"),
    )
}

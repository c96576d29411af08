//! `husk probe`

use std::io::Read;
use std::time::{Duration, Instant};

use anyhow::Result;
use protocol::Exit;
use protocol::api::{AgentStatus, ExecRequest, FaultKind};

use crate::api::{agent_route, fault_kind};
use crate::registry::Target;
use crate::terminal::{self, printable};
use crate::{session, units};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Lets the VMM's own report of a time-out arrive first.
const SLACK: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_millis(500);
/// How much of a wrong answer is shown.
const EXCERPT: usize = 200;

#[derive(clap::Args)]
#[command(after_help = "\
Exit status:
  0  the check passed
  1  not yet: the agent answered, and the check failed
  3  the agent is unreachable, or the VM is not running
  4  the agent has disabled the command that the check needs, or lacks it")]
#[command(group = clap::ArgGroup::new("check").args(["ping", "file", "command"]).required(true))]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// Pass if the agent answers
    #[arg(long)]
    ping: bool,
    /// Pass if this file can be read in the guest
    #[arg(long, value_name = "PATH")]
    file: Option<String>,
    /// ... and holds this text; line endings after it do not count
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["ping", "command"], allow_hyphen_values = true)]
    equals: Option<String>,
    /// The limit for one attempt [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    timeout: Option<Duration>,
    /// Try until the check passes: for this long, or else until --timeout, or else for ever
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    wait: Option<Option<Duration>>,
    /// Pass if this command exits with status 0 in the guest
    #[arg(last = true)]
    command: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Failure {
    NotYet = 1,
    Unreachable = 3,
    Impossible = 4,
}

type Verdict = Option<(Failure, String)>;

pub fn run(options: &Options) -> u8 {
    let timeout = options.timeout.unwrap_or(DEFAULT_TIMEOUT);
    let wait = options
        .wait
        .map(|wait| wait.or(options.timeout).unwrap_or(units::FOREVER));
    let deadline = Instant::now() + wait.unwrap_or_default();
    let mut limit = timeout.min(wait.filter(|wait| !wait.is_zero()).unwrap_or(timeout));
    let mut verdict = attempt(options, limit);
    while let Some((failure, reason)) = verdict {
        let left = deadline.saturating_duration_since(Instant::now() + PAUSE);
        if left < PAUSE || failure == Failure::Impossible {
            terminal::complain(reason);
            return failure as u8;
        }
        std::thread::sleep(PAUSE);
        limit = limit.min(left);
        verdict = attempt(options, limit);
        // An attempt that the end of the wait cut short says nothing about the agent.
        if verdict.is_some() && limit < timeout && Instant::now() >= deadline {
            verdict = Some((failure, reason));
        }
    }
    0
}

fn attempt(options: &Options, timeout: Duration) -> Verdict {
    check(options, timeout).unwrap_or_else(|error| {
        let failure = match fault_kind(&error) {
            None | Some(FaultKind::Unreachable | FaultKind::BadReply) => Failure::Unreachable,
            Some(FaultKind::Disabled | FaultKind::Unsupported | FaultKind::BadRequest) => {
                Failure::Impossible
            }
            Some(_) => Failure::NotYet,
        };
        Some((failure, format!("{error:#}")))
    })
}

fn check(options: &Options, timeout: Duration) -> Result<Verdict> {
    let api = options.target.find()?.api.with_timeout(timeout + SLACK);
    if options.ping {
        let status: AgentStatus = api.get(&agent_route("", timeout, &[]))?;
        return Ok(status.reason.map(|reason| (Failure::Unreachable, reason)));
    }
    if let Some(path) = &options.file {
        let file = api
            .fetch(&agent_route("/files", timeout, &[("path", path)]))?
            .accepted()?;
        let Some(wanted) = &options.equals else {
            return Ok(None);
        };
        let (mut content, limit) = (Vec::new(), wanted.len() + EXCERPT);
        let is_whole = file.body().take(limit as u64).read_to_end(&mut content)? < limit;
        if is_whole && without_line_ends(&content) == without_line_ends(wanted.as_bytes()) {
            return Ok(None);
        }
        let content = String::from_utf8_lossy(&content);
        return Ok(Some((
            Failure::NotYet,
            format!("{path} holds {content:?}, not {wanted:?}"),
        )));
    }
    let request = ExecRequest {
        command: options.command.clone(),
        ..ExecRequest::default()
    };
    let outcome = session::collect(&api, &request, timeout)?;
    let mut reason = match outcome.exit {
        exit if exit.success() => return Ok(None),
        Exit::ExitCode(code) => format!("the command exited with status {code}"),
        Exit::Signal(signal) => format!("the command was killed by signal {signal}"),
    };
    if let Some(output) = [outcome.stderr.0, outcome.stdout.0]
        .iter()
        .find(|output| !output.is_empty())
    {
        let excerpt = String::from_utf8_lossy(&output[..output.len().min(EXCERPT)]);
        reason += &format!(": {}", printable(&excerpt.trim().replace('\n', " ")));
    }
    Ok(Some((Failure::NotYet, reason)))
}

fn without_line_ends(mut text: &[u8]) -> &[u8] {
    while let [rest @ .., b'\n' | b'\r'] = text {
        text = rest;
    }
    text
}

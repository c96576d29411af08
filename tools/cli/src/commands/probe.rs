//! `husk probe`

use std::io::Read;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::Result;
use client::agent_route;
use protocol::Exit;
use protocol::api::{AgentStatus, ExecRequest, FaultKind};
use runner::text::sanitize;
use runner::{exec, freeze, migration, units};
use spec::{Event, EventKind, MigrationDirection, MigrationPhase, VmState};

use crate::target::Target;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Added to the client's timeout, so that the VMM's own report of a timeout arrives first.
const REPORT_MARGIN: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// A rendered probe has one second beyond its `--timeout`, of which `REPORT_MARGIN` may take half.
const PAUSE_QUERY_TIMEOUT: Duration = Duration::from_millis(250);
/// How much of a wrong answer is shown.
const EXCERPT_LEN: usize = 200;

#[derive(clap::Args)]
#[command(after_help = "\
Exit status:
  0  the check passed
  1  not yet: the agent answered, and the check failed
  3  the agent is unreachable, or the VM is not running
  4  the agent has disabled the command that the check needs, or lacks it")]
/// The arguments of `husk probe`.
#[command(group = clap::ArgGroup::new("check").args(["running", "ping", "file", "command"]).required(true))]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// Pass if the VM runs and is not paused; this needs no agent
    #[arg(long)]
    running: bool,
    /// Pass if the agent answers
    #[arg(long)]
    ping: bool,
    /// Pass if this file can be read in the guest
    #[arg(long, value_name = "PATH")]
    file: Option<String>,
    /// ... and holds this text; line endings after it do not count
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["running", "ping", "command"], allow_hyphen_values = true)]
    equals: Option<String>,
    /// Pass while the VM is paused, frozen or awaited, as a liveness probe must for the VM to be
    /// saved, mended or moved
    #[arg(long)]
    pass_if_paused: bool,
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

/// Why a check failed. The values are the exit statuses.
#[derive(Clone, Copy, PartialEq)]
enum ProbeFailure {
    NotYet = 1,
    Unreachable = 3,
    Impossible = 4,
}

/// `None` if the check passed, or else the kind of failure and its message.
type ProbeResult = Option<(ProbeFailure, String)>;

pub fn run(options: &Options) -> u8 {
    let timeout = options.timeout.unwrap_or(DEFAULT_TIMEOUT);
    let wait = options
        .wait
        .map(|wait| wait.or(options.timeout).unwrap_or(units::FOREVER));
    let deadline = Instant::now() + wait.unwrap_or_default();
    let mut limit = timeout.min(wait.filter(|wait| !wait.is_zero()).unwrap_or(timeout));
    let mut result = probe_once(options, limit);
    while let Some((failure, reason)) = result {
        let left = deadline.saturating_duration_since(Instant::now() + RETRY_INTERVAL);
        if left < RETRY_INTERVAL || failure == ProbeFailure::Impossible {
            log::error!("{reason}");
            return failure as u8;
        }
        std::thread::sleep(RETRY_INTERVAL);
        limit = limit.min(left);
        result = probe_once(options, limit);
        // An attempt that the end of the wait cut short says nothing about the agent.
        if result.is_some() && limit < timeout && Instant::now() >= deadline {
            result = Some((failure, reason));
        }
    }
    0
}

fn probe_once(options: &Options, timeout: Duration) -> ProbeResult {
    let began_ms = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
    let deadline = Instant::now() + timeout;
    let result = check(options, timeout).unwrap_or_else(|error| {
        let failure = match error.downcast_ref().and_then(client::Error::agent_kind) {
            None | Some(FaultKind::Unreachable | FaultKind::BadReply) => ProbeFailure::Unreachable,
            Some(FaultKind::Disabled | FaultKind::Unsupported | FaultKind::BadRequest) => {
                ProbeFailure::Impossible
            }
            Some(_) => ProbeFailure::NotYet,
        };
        Some((failure, format!("{error:#}")))
    });
    let is_excused = |failure| match failure {
        // A frozen guest's agent refuses all but a few commands.
        ProbeFailure::Impossible if is_frozen(options, timeout) => true,
        _ => was_paused_since(options, began_ms, deadline),
    };
    result.filter(|(failure, _)| !(options.pass_if_paused && is_excused(*failure)))
}

fn is_frozen(options: &Options, timeout: Duration) -> bool {
    let vm = options.target.find_now();
    vm.is_ok_and(|vm| freeze::is_frozen(&vm.api, timeout).unwrap_or(false))
}

/// Whether the VM is paused, or was since `time_ms`. Even a short pause can make a check time out.
fn was_paused_since(options: &Options, time_ms: u64, deadline: Instant) -> bool {
    let Ok(vm) = options.target.find_now() else {
        return false;
    };
    // No answer counts as no pause, so a busy VMM gets all the time that the check has left.
    let api = || {
        let left = deadline.saturating_duration_since(Instant::now());
        vm.api.with_timeout(left.max(PAUSE_QUERY_TIMEOUT))
    };
    let tells_of_a_pause = |event: Event| {
        event.time_ms >= time_ms
            && match event.kind {
                EventKind::Migration(status) => status.phase != MigrationPhase::Precopy,
                kind => kind == EventKind::Resumed,
            }
    };
    let is_changing_hands = || {
        migration::status(&api()).is_some_and(|status| match status.direction {
            MigrationDirection::Send => status.phase == MigrationPhase::Switchover,
            MigrationDirection::Receive => status.phase.is_active(),
        })
    };
    api().state().is_ok_and(|state| state == VmState::Paused)
        || is_changing_hands()
        || api()
            .recent_events(PAUSE_QUERY_TIMEOUT)
            .is_ok_and(|mut events| events.any(tells_of_a_pause))
}

fn check(options: &Options, timeout: Duration) -> Result<ProbeResult> {
    let api = options
        .target
        .find_now()?
        .api
        .with_timeout(timeout + REPORT_MARGIN);
    if options.running {
        let reason = match api.state()? {
            VmState::Running => return Ok(None),
            VmState::Paused => "the VM is paused",
            VmState::NotStarted => "the VM has not started",
        };
        return Ok(Some((ProbeFailure::Unreachable, reason.into())));
    }
    if options.ping {
        let status: AgentStatus = api.get(&agent_route("", timeout, &[]))?;
        return Ok(status
            .reason
            .map(|reason| (ProbeFailure::Unreachable, reason)));
    }
    if let Some(path) = &options.file {
        let file = api
            .request("GET", &agent_route("/files", timeout, &[("path", path)]))
            .call()?;
        let Some(wanted) = &options.equals else {
            return Ok(None);
        };
        let (mut content, limit) = (Vec::new(), wanted.len() + EXCERPT_LEN);
        let is_whole = file.body().take(limit as u64).read_to_end(&mut content)? < limit;
        if is_whole && without_line_ends(&content) == without_line_ends(wanted.as_bytes()) {
            return Ok(None);
        }
        let content = String::from_utf8_lossy(&content);
        return Ok(Some((
            ProbeFailure::NotYet,
            format!("{path} holds {content:?}, not {wanted:?}"),
        )));
    }
    let request = ExecRequest {
        command: options.command.clone(),
        ..ExecRequest::default()
    };
    let outcome = exec::exec_buffered(&api, &request, timeout)?;
    let mut reason = match outcome.exit {
        exit if exit.success() => return Ok(None),
        Exit::ExitCode(code) => format!("the command exited with status {code}"),
        Exit::Signal(signal) => format!("the command was killed by signal {signal}"),
    };
    if let Some(output) = [outcome.stderr.0, outcome.stdout.0]
        .iter()
        .find(|output| !output.is_empty())
    {
        let excerpt = String::from_utf8_lossy(&output[..output.len().min(EXCERPT_LEN)]);
        reason += &format!(": {}", sanitize(&excerpt.trim().replace('\n', " ")));
    }
    Ok(Some((ProbeFailure::NotYet, reason)))
}

fn without_line_ends(mut text: &[u8]) -> &[u8] {
    while let [rest @ .., b'\n' | b'\r'] = text {
        text = rest;
    }
    text
}

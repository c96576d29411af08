//! `husk pause`, `resume`, `reboot` and `stop`.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use spec::{ActionType, EventKind, ExitReason, WantedState};

use crate::registry::{State, Target, Vm};
use crate::terminal::say;
use crate::{shutdown, units};

/// How long a VMM may take to flush its disks and end.
const FLUSH: Duration = Duration::from_secs(30);

pub fn pause(target: &Target) -> Result<()> {
    let vm = target.find()?;
    match vm.state() {
        State::Running => vm
            .api
            .set_state(WantedState::Paused)
            .map(|()| tell(&vm, "is paused"))?,
        State::Paused => tell(&vm, "is paused already"),
        state => return refuse(&vm, "paused", state),
    }
    Ok(())
}

pub fn resume(target: &Target) -> Result<()> {
    let vm = target.find()?;
    match vm.state() {
        State::Paused => vm
            .api
            .set_state(WantedState::Resumed)
            .map(|()| tell(&vm, "is running"))?,
        State::Running => tell(&vm, "is running already"),
        state => return refuse(&vm, "resumed", state),
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct Reboot {
    #[command(flatten)]
    target: Target,
    /// Reset the VM without asking the guest, which loses what it has not written
    #[arg(long, short)]
    force: bool,
}

pub fn reboot(Reboot { target, force }: &Reboot) -> Result<()> {
    let vm = target.find()?;
    match vm.state() {
        State::Running if *force => vm
            .api
            .act(ActionType::Reset)
            .map(|()| tell(&vm, "was reset")),
        State::Running => vm
            .api
            .act(ActionType::Reboot)
            .map(|()| tell(&vm, "was asked to reboot")),
        state => refuse(&vm, "rebooted", state),
    }
}

#[derive(clap::Args)]
pub struct Stop {
    #[command(flatten)]
    target: Target,
    /// How long the guest has to shut down [default: 25s]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    grace_period: Option<Duration>,
    /// Flush the disks and stop the VM without asking the guest
    #[arg(long, short, conflicts_with = "grace_period")]
    force: bool,
}

pub fn stop(options: &Stop) -> Result<()> {
    let vm = options.target.find()?;
    let ending = match (vm.state(), vm.pid().and_then(Pid::from_raw)) {
        (State::Starting, Some(pid)) => {
            kill_process(pid, Signal::TERM)?;
            "was still starting, and has been stopped"
        }
        (State::NotAnswering, Some(pid)) if options.force => {
            kill_process(pid, Signal::KILL)?;
            "was not answering, and has been killed"
        }
        (State::NotAnswering, Some(_)) => bail!("{} is not answering; --force kills it", vm.name),
        (state @ (State::Starting | State::NotAnswering), None) => {
            return refuse(&vm, "stopped", state);
        }
        (state, _) => {
            if state == State::Stopping && !options.force {
                tell(&vm, "is shutting down already; waiting for it");
            }
            let grace = options.grace_period.unwrap_or(shutdown::DEFAULT_GRACE);
            end(&vm, if options.force { Duration::ZERO } else { grace })?
        }
    };
    vm.wait_until_released()?;
    tell(&vm, ending);
    Ok(())
}

/// Says how the VM ended.
fn end(vm: &Vm, grace: Duration) -> Result<&'static str> {
    let mut events = vm.api.events()?;
    let (sender, ended) = mpsc::channel();
    thread::spawn(move || {
        sender.send(events.find_map(|event| match event.kind {
            EventKind::Exited { reason, .. } => Some(reason),
            _ => None,
        }))
    });
    if !grace.is_zero() {
        shutdown::keep_asking(vm);
    }
    let reason = match ended.recv_timeout(grace) {
        Err(RecvTimeoutError::Timeout) => {
            // The VMM may end before it answers.
            let forced = vm.api.act(ActionType::PowerOff);
            ended
                .recv_timeout(FLUSH)
                .or_else(|late| forced.and(Err(late.into())))?
        }
        reason => reason?,
    };
    Ok(match reason {
        Some(ExitReason::PowerOff | ExitReason::Reset) => "has shut down",
        Some(ExitReason::ForcedStop) if grace.is_zero() => "was stopped by force",
        Some(ExitReason::ForcedStop) => "did not shut down in time, and was stopped by force",
        Some(ExitReason::Panic) => "has ended: its guest panicked",
        _ => "has ended: its VMM failed",
    })
}

fn tell(vm: &Vm, news: &str) {
    say(format_args!("{} {news}", vm.name));
}

fn refuse(vm: &Vm, done: &str, state: State) -> Result<()> {
    if state == State::NotAnswering {
        // The connection's own error says more.
        vm.api.with_timeout(Duration::from_secs(1)).state()?;
    }
    bail!("{} cannot be {done}: it is {state}", vm.name)
}

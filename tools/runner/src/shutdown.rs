//! Ends a VM: by asking its guest to shut down, or by force.

use std::fmt::{self, Display};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use client::Client;
use rustix::process::{Pid, Signal, kill_process};
use spec::{ActionType, EventKind, ExitReason, VmState, WantedState};

use crate::facts::Facts;
use crate::migration;
use crate::registry::{State, Vm};

/// How long a VMM may take to flush its disks and end.
pub(crate) const FLUSH_TIMEOUT: Duration = Duration::from_secs(30);
/// Leaves time to flush the disks within the 30 seconds that Kubernetes gives a pod by default.
pub const DEFAULT_GRACE_PERIOD: Duration = Duration::from_secs(25);
const REQUEST_INTERVAL: Duration = Duration::from_secs(2);

/// How to stop a VM.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StopMode {
    /// Ask the guest to shut down, and stop the VM by force if it has not after this long.
    Graceful(Duration),
    /// Flush the disks and end the VM at once. Kill it if it does not answer.
    Force,
}

/// How a VM that was told to stop has ended. It displays as the rest of a sentence about the VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopOutcome {
    ShutDown,
    Forced,
    /// The guest used up its grace period.
    TimedOut,
    StoppedWhileStarting,
    /// The VMM did not answer, so its disks could not be flushed.
    Killed,
    /// It was too late to cancel its migration.
    Migrated,
    GuestPanicked,
    VmmFailed,
}

impl Display for StopOutcome {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::ShutDown => "has shut down",
            Self::Forced => "was stopped by force",
            Self::TimedOut => "did not shut down in time, and was stopped by force",
            Self::StoppedWhileStarting => "was still starting, and has been stopped",
            Self::Killed => "was not answering, and has been killed",
            Self::Migrated => "has moved to another VMM, and runs on there",
            Self::GuestPanicked => "has ended: its guest panicked",
            Self::VmmFailed => "has ended: its VMM failed",
        })
    }
}

/// Stops the VM, and waits until its name and its disks can be used again.
pub fn stop(vm: &Vm, mode: StopMode) -> Result<StopOutcome> {
    let grace = match mode {
        StopMode::Graceful(grace) => grace,
        StopMode::Force => Duration::ZERO,
    };
    let outcome = match (vm.state(), vm.pid().and_then(Pid::from_raw)) {
        (State::Starting, Some(pid)) => stop_while_starting(vm, pid, grace)?,
        (State::NotAnswering, Some(pid)) if mode == StopMode::Force => {
            kill_process(pid, Signal::KILL)?;
            StopOutcome::Killed
        }
        (State::NotAnswering, Some(_)) => bail!("{} is not answering; --force kills it", vm.name),
        (state @ (State::Starting | State::NotAnswering), None) => {
            return Err(vm.wrong_state("stopped", state));
        }
        (State::Incoming, _) if migration::cancel(&vm.api).is_ok() => {
            match stop_by_api(vm, grace) {
                // A target ends as a failure when its migration is cancelled.
                Ok(StopOutcome::VmmFailed) | Err(_) => StopOutcome::StoppedWhileStarting,
                Ok(outcome) => outcome,
            }
        }
        (state, _) => {
            if state == State::Stopping && mode != StopMode::Force {
                log::info!("{} is shutting down already; waiting for it", vm.name);
            }
            stop_by_api(vm, grace)?
        }
    };
    vm.wait_until_gone()?;
    Ok(outcome)
}

/// A signal ends a `husk run` that is still setting up. But once it has asked the VMM to start, it
/// takes the signal as a request to shut the guest down in its own time, and `grace` must still
/// hold.
fn stop_while_starting(vm: &Vm, pid: Pid, grace: Duration) -> Result<StopOutcome> {
    kill_process(pid, Signal::TERM)?;
    let start = Instant::now();
    while vm.is_locked() && start.elapsed() < FLUSH_TIMEOUT {
        // This fails if the VMM is on its way out already.
        if matches!(vm.state(), State::Running | State::Paused | State::Stopping)
            && let Ok(outcome) = stop_by_api(vm, grace)
        {
            return Ok(outcome);
        }
        thread::sleep(Duration::from_millis(10));
    }
    if vm.is_locked() && grace.is_zero() {
        kill_process(pid, Signal::KILL)?;
    }
    Ok(StopOutcome::StoppedWhileStarting)
}

fn stop_by_api(vm: &Vm, grace: Duration) -> Result<StopOutcome> {
    let mut events = vm.api.events()?;
    let (sender, ended) = mpsc::channel();
    thread::spawn(move || {
        sender.send(events.find_map(|event| match event.kind {
            EventKind::Exited { reason, .. } => Some(reason),
            _ => None,
        }))
    });
    // A guest that shuts down takes its agent with it, and the command's last output and status.
    let supervisor = vm.pid().and_then(Pid::from_raw);
    let supervisor = supervisor.filter(|_| Facts::of(vm).stops_by_signal);
    match supervisor {
        _ if grace.is_zero() => {}
        Some(pid) => kill_process(pid, Signal::TERM)?,
        None => request_repeatedly(vm),
    }
    let reason = match ended.recv_timeout(grace) {
        // That is how `husk run` ends a VM whose command has ended.
        Ok(Some(ExitReason::ForcedStop)) if supervisor.is_some() => Some(ExitReason::PowerOff),
        Err(RecvTimeoutError::Timeout) => {
            // The VMM may end before it answers, so an error here counts only if it does not end.
            let forced = vm.api.action(ActionType::PowerOff);
            match ended.recv_timeout(FLUSH_TIMEOUT) {
                Ok(reason) => reason,
                Err(late) => return Err(forced.err().map_or(late.into(), Into::into)),
            }
        }
        reason => reason?,
    };
    Ok(match reason {
        Some(ExitReason::PowerOff | ExitReason::Reset) => StopOutcome::ShutDown,
        Some(ExitReason::ForcedStop) if grace.is_zero() => StopOutcome::Forced,
        Some(ExitReason::ForcedStop) => StopOutcome::TimedOut,
        Some(ExitReason::Migrated) => StopOutcome::Migrated,
        Some(ExitReason::Panic) => StopOutcome::GuestPanicked,
        _ => StopOutcome::VmmFailed,
    })
}

/// Asks the guest to shut down, and repeats that until the VMM has gone, since a guest that is
/// still booting misses the request.
///
/// It does so on a thread, so that a slow answer cannot make the caller miss its deadline.
pub(crate) fn request_repeatedly(vm: &Vm) {
    vm.mark_stopping();
    let api = vm.api.clone();
    thread::spawn(move || {
        while resume_if_paused(&api).is_ok() {
            // A VM that is to end need not move, and could not be shut down while it does.
            let _ = migration::cancel(&api);
            // A failure is tried again, and at the deadline the VM is stopped anyway.
            let _ = api.action(ActionType::Shutdown);
            thread::sleep(REQUEST_INTERVAL);
        }
    });
}

/// Resumes a paused VM, so that its guest can shut down. Fails only if the VMM has gone.
pub(crate) fn resume_if_paused(api: &Client) -> Result<()> {
    if api.state()? == VmState::Paused {
        let _ = api.set_state(WantedState::Resumed);
    }
    Ok(())
}

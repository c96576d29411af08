//! `husk pause`, `resume`, `reboot` and `stop`.

use std::fmt::Display;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use runner::registry::{self, State, Vm};
use runner::shutdown::{self, StopMode};
use runner::units;
use spec::{ActionType, WantedState};

use crate::target::Target;

pub fn pause(target: &Target) -> Result<()> {
    let vm = target.find()?;
    match vm.settled_state() {
        State::Running => vm
            .api
            .set_state(WantedState::Paused)
            .map(|()| report(&vm, "is paused"))?,
        // The VMM refuses this if the pause is a snapshot's, which will end by itself.
        State::Paused => vm
            .api
            .set_state(WantedState::Paused)
            .map(|()| report(&vm, "is paused already"))?,
        state => return Err(vm.wrong_state("paused", state)),
    }
    Ok(())
}

pub fn resume(target: &Target) -> Result<()> {
    let vm = target.find()?;
    match vm.settled_state() {
        State::Paused => vm
            .api
            .set_state(WantedState::Resumed)
            .map(|()| report(&vm, "is running"))?,
        State::Running => report(&vm, "is running already"),
        state => return Err(vm.wrong_state("resumed", state)),
    }
    Ok(())
}

/// The arguments of `husk reboot`.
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
    match vm.settled_state() {
        State::Running if *force => vm
            .api
            .action(ActionType::Reset)
            .map(|()| report(&vm, "was reset"))?,
        State::Running => vm
            .api
            .action(ActionType::Reboot)
            .map(|()| report(&vm, "was asked to reboot"))?,
        state => return Err(vm.wrong_state("rebooted", state)),
    }
    Ok(())
}

/// The arguments of `husk stop`.
#[derive(clap::Args)]
pub struct Stop {
    #[command(flatten)]
    target: Target,
    /// Stop all of this user's VMs, side by side
    #[arg(long, short, conflicts_with_all = ["name", "api_sock"])]
    all: bool,
    /// How long the guest has to shut down [default: 25s]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    grace_period: Option<Duration>,
    /// Flush the disks and stop the VM without asking the guest
    #[arg(long, short, conflicts_with = "grace_period")]
    force: bool,
}

pub fn stop(options: &Stop) -> Result<()> {
    let grace = options
        .grace_period
        .unwrap_or(shutdown::DEFAULT_GRACE_PERIOD);
    let mode = if options.force {
        StopMode::Force
    } else {
        StopMode::Graceful(grace)
    };
    let stop = |vm: &Vm| shutdown::stop(vm, mode).map(|outcome| report(vm, outcome));
    if !options.all {
        return stop(&options.target.find()?);
    }
    let vms = registry::list()?;
    let stop_if_there = |vm: &Vm| match stop(vm) {
        // A job may end by itself at any moment.
        Err(_) if vm.ends_soon() => Ok(()),
        outcome => outcome.with_context(|| format!("cannot stop {}", vm.name)),
    };
    thread::scope(|scope| {
        let stops = Vec::from_iter(vms.iter().map(|vm| scope.spawn(|| stop_if_there(vm))));
        (stops.into_iter()).try_for_each(|stop| stop.join().expect("a stop does not panic"))
    })
}

fn report(vm: &Vm, what_happened: impl Display) {
    log::info!("{} {what_happened}", vm.name);
}

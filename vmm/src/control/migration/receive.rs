//! The target's side. It writes no shared file, and runs no guest code, until the source says so.

use std::sync::Arc;
use std::time::Duration;

use devices::lock;
use spec::{EventKind, ExitReason, JobKind, MigrationDirection, MigrationPhase};
use spec::{MigrationReceive, MigrationStatus, VmConfig, VmState};

use super::monitor::Monitor;
use crate::control::{Control, Exit, Handle};
use crate::error::{Context, Result};
use crate::machine::{Arrival, Machine};
use crate::migration::{Connection, Endpoint, ReceivedVm, Target};
use crate::progress::Progress;
use crate::seccomp::{Filter, Seccomp};
use crate::threads;

/// The gaps between announcements after the first, since a switch may miss one.
const ANNOUNCE_GAPS_MS: [u64; 4] = [50, 100, 200, 400];

impl Control {
    /// Starts a job that waits for a VM like the configured one. If that fails, this VMM ends.
    pub fn receive_migration(&mut self, request: &MigrationReceive) -> Result<MigrationStatus> {
        self.ensure_not_started("it cannot receive another")?;
        let target = Target::prepare(&self.config, &self.host, request)?;
        let endpoint = Endpoint::listen(&mut self.host, &request.connection)?;
        let monitor = Monitor::new(self, MigrationDirection::Receive, &request.connection);
        let (status, progress, of_job) =
            (monitor.update(|_| ()), monitor.progress(), monitor.clone());
        let seccomp = self.options.seccomp;
        let run = move |progress: &Progress| run(&of_job, target, endpoint, seccomp, progress);
        self.start_job(JobKind::Migration, progress, run)
            .inspect_err(|error| monitor.abort(error))
            .map(|_| status)
    }

    /// Takes a whole stream on this thread, as far as building the machine.
    #[cfg(feature = "fuzzing")]
    pub fn receive_now(&mut self, request: &MigrationReceive) -> Result<()> {
        let mut target = Target::prepare(&self.config, &self.host, request)?;
        let progress = Progress::new(|_, _| ());
        let connection = Endpoint::listen(&mut self.host, &request.connection)?.open(&progress)?;
        let mut arrival = target.accept(&connection)?;
        let received = target.receive(&connection, &mut arrival)?;
        self.load_received(target.config, received)
    }

    fn load_received(&mut self, config: Arc<VmConfig>, received: ReceivedVm) -> Result<()> {
        if let Some(document) = received.metadata {
            let stored = lock(self.handle.mmds()).put(document);
            stored
                .map_err(|error| error.to_string())
                .context("the metadata")?;
        }
        self.launch(config, received.origin, VmState::NotStarted)
    }

    fn start_received(&mut self, is_running: bool) -> Result<()> {
        self.ensure_job_is_wanted()?;
        let machine = self.machine()?;
        machine.set_locked(true)?;
        if is_running {
            machine.resume();
        }
        machine.announce();
        self.set_state(if is_running {
            VmState::Running
        } else {
            VmState::Paused
        });
        self.host.release_unused(&self.config);
        self.handle.emit(EventKind::Started);
        if !is_running {
            self.handle.emit(EventKind::Paused {
                reason: "it was paused on the source".into(),
            });
        }
        Ok(())
    }
}

fn run(
    monitor: &Monitor,
    target: Target,
    endpoint: Endpoint,
    seccomp: Seccomp,
    progress: &Progress,
) -> Result<()> {
    let mut arrival = None;
    let outcome = endpoint.await_source(progress).and_then(|connection| {
        monitor.connected();
        let outcome = receive(monitor, target, &connection, &mut arrival);
        // Whoever hears from the source that the VM has moved must find it ready for requests.
        if outcome.is_ok() {
            monitor.finish(&outcome, progress);
        }
        Target::conclude(connection, &outcome);
        outcome
    });
    match &outcome {
        Ok(()) => tidy_up(monitor.handle.clone(), arrival, seccomp),
        Err(error) => {
            let message = format_args!("the VM has not arrived: {error}");
            monitor.handle.end(Exit::new(ExitReason::Failure, message));
            monitor.finish(&outcome, progress);
        }
    }
    outcome
}

fn receive(
    monitor: &Monitor,
    mut target: Target,
    connection: &Connection,
    arrival: &mut Option<Arrival>,
) -> Result<()> {
    let arrival = arrival.insert(target.accept(connection)?);

    monitor.enter(MigrationPhase::Precopy, connection.progress);
    let received = target.receive(connection, arrival)?;

    monitor.enter(MigrationPhase::Switchover, connection.progress);
    let (config, is_running) = (target.config.clone(), received.is_running);
    (monitor.handle).query(|control| control.load_received(config, received))?;
    Target::await_start(connection)?;
    (monitor.handle).query(move |control| control.start_received(is_running))
}

/// Does on a thread of its own what neither the guest nor the next request should wait for.
fn tidy_up(handle: Handle, arrival: Option<Arrival>, seccomp: Seccomp) {
    let run = move || {
        drop(arrival);
        for gap in ANNOUNCE_GAPS_MS {
            std::thread::sleep(Duration::from_millis(gap));
            // The VM may be moving on already, and must not draw its frames back here.
            handle.post(|control| {
                (control.ensure_not_migrating())
                    .and_then(|()| control.machine().map(Machine::announce))
            });
        }
    };
    if let Err(error) = threads::spawn("announce", seccomp, Filter::Timer, run) {
        log::warn!("the guest's new place is announced only once: {error}");
    }
}

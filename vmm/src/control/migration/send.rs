//! The source's side.
//!
//! Until `hand_over` the source has given nothing up, so after any failure the VM simply runs on.
//! From then on it runs again only if the target is known not to.

use std::time::Instant;

use devices::lock;
use spec::{EventKind, ExitReason, JobKind, MigrationDirection, MigrationPhase};
use spec::{MigrationSend, MigrationStatus, VmState};

use super::monitor::Monitor;
use crate::control::{Control, Exit};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::migration::{Endpoint, SavedVm, SharedImages, Source, StartError};
use crate::progress::Progress;
use crate::state;

/// What it takes to get back a VM that has been handed over.
pub struct HandOver {
    shared: SharedImages,
    was_running: bool,
}

impl Control {
    /// Starts a job that sends the VM. When that succeeds, this VMM ends.
    pub fn send_migration(&mut self, request: MigrationSend) -> Result<MigrationStatus> {
        let name = request.connection.clone();
        let endpoint = Endpoint::connect(&mut self.host, &name)?;
        let (machine, seccomp) = (self.machine()?, self.options.seccomp);
        let source = Source::prepare(machine, &self.config, &self.host, seccomp, request)?;
        let monitor = Monitor::new(self, MigrationDirection::Send, &name);
        let (status, progress) = (monitor.update(|_| ()), monitor.progress());
        let job = SendJob {
            monitor: monitor.clone(),
            paused_at: None,
        };
        let run = move |progress: &Progress| job.run(source, endpoint, progress);
        self.start_live_job(JobKind::Migration, progress, run)
            .inspect_err(|error| monitor.abort(error))
            .map(|_| status)
    }

    /// Takes back a VM whose migration is unresolved. The caller vouches that the target has ended.
    pub fn roll_back_migration(&mut self) -> Result<()> {
        let status = self.handle.migration();
        let status = status.filter(|it| it.phase == MigrationPhase::Unresolved);
        let mut status = status.context_as(ErrorKind::WrongState, "no migration is unresolved")?;
        // The job has said its last word.
        self.join_job();
        let was_running = self.take_back().context("cannot take the VM back")?;
        self.machine()?.set_logging(&self.config, false, false)?;
        status.phase = MigrationPhase::Failed;
        lock(&self.handle.0.published).migration = Some(status.clone());
        self.handle.emit(EventKind::Migration(status));
        if was_running { self.resume() } else { Ok(()) }
    }

    /// The VM still counts as running: so short a pause must not fail a probe.
    fn pause_and_save(&mut self) -> Result<SavedVm> {
        let machine = self.machine()?;
        machine.pause();
        let (state, saved_at) = (machine.save()?, Instant::now());
        Ok(SavedVm {
            state: state::encode(&self.config, state)?,
            saved_at,
            is_running: self.state == VmState::Running,
            metadata: lock(self.handle.mmds()).get().cloned(),
        })
    }

    /// Whatever the guest did before its pause was queued before this, and has cancelled the job.
    fn hand_over(&mut self, shared: SharedImages) -> Result<()> {
        self.ensure_job_is_wanted()?;
        self.handed_over = Some(HandOver {
            shared,
            was_running: self.state == VmState::Running,
        });
        self.machine()?.set_locked(false)
    }

    /// Undoes `hand_over`, and tells whether the VM was running.
    fn take_back(&mut self) -> Result<bool> {
        let (machine, hand_over) = (self.machine()?, self.handed_over.as_ref());
        let HandOver {
            shared,
            was_running,
        } = hand_over.context("the VM has not been handed over")?;
        machine.set_locked(true)?;
        (shared.ensure_unchanged()).inspect_err(|_| drop(machine.set_locked(false)))?;
        let was_running = *was_running;
        self.handed_over = None;
        Ok(was_running)
    }

    /// Lets the VM go on after a switchover that the target has refused.
    fn undo_switchover(&mut self) -> Result<()> {
        if self.handed_over.is_some() {
            self.take_back()?;
        }
        if self.state == VmState::Running {
            self.machine()?.resume();
        }
        Ok(())
    }
}

/// The steps of a migration, on the job's thread.
struct SendJob {
    monitor: Monitor,
    paused_at: Option<Instant>,
}

impl SendJob {
    fn run(mut self, source: Source, endpoint: Endpoint, progress: &Progress) -> Result<()> {
        let handle = self.monitor.handle.clone();
        let outcome = match self.send(source, endpoint, progress) {
            Ok(()) => {
                let downtime = self.paused_at.map(|time| time.elapsed().as_millis() as u64);
                let status = self.monitor.update(|status| status.downtime_ms = downtime);
                let message = format_args!("the VM has moved to {}", status.connection);
                handle.end(Exit::new(ExitReason::Migrated, message));
                Ok(())
            }
            Err(StartError::Refused(error)) if self.paused_at.is_none() => Err(error),
            Err(StartError::Refused(error)) => match handle.query(Control::undo_switchover) {
                Ok(()) => Err(error),
                Err(_) if progress.check_cancelled().is_err() => Err(error),
                Err(then) => {
                    return self.leave_unresolved(format!("{error}; then {then}"), progress);
                }
            },
            Err(StartError::NoAnswer(error)) => {
                return self.leave_unresolved(error.to_string(), progress);
            }
        };
        self.monitor.finish(&outcome, progress);
        outcome
    }

    fn send(
        &mut self,
        mut source: Source,
        endpoint: Endpoint,
        progress: &Progress,
    ) -> std::result::Result<(), StartError> {
        let (monitor, connection) = (&self.monitor, endpoint.open(progress)?);
        monitor.connected();
        source.offer(&connection)?;

        monitor.enter(MigrationPhase::Precopy, progress);
        source.precopy(&connection, |percent| {
            monitor.update(|it| (it.rounds, it.throttle_percent) = (it.rounds + 1, percent));
        })?;

        monitor.enter(MigrationPhase::Switchover, progress);
        self.paused_at = Some(Instant::now());
        let saved = monitor.handle.query(Control::pause_and_save)?;
        let shared = source.finish(&connection, saved)?;
        monitor.handle.query(|control| control.hand_over(shared))?;
        Source::start_target(&connection)
    }

    fn leave_unresolved(&self, cause: String, progress: &Progress) -> Result<()> {
        let reason = format!("it is unknown whether the migration's target runs the VM: {cause}");
        log::error!("{reason}");
        let shown = reason.clone();
        let _ = self
            .monitor
            .handle
            .query(move |control| control.pause(&shown));
        self.monitor.update(|status| status.error = Some(cause));
        self.monitor.enter(MigrationPhase::Unresolved, progress);
        Err(Error::new(reason))
    }
}

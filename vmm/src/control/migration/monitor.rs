//! Publishes how far a migration has got.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use devices::lock;
use spec::{EventKind, MigrationDirection, MigrationPhase, MigrationStatus};

use crate::control::{Control, Handle};
use crate::error::{Error, Result};
use crate::progress::Progress;

/// Keeps the status of one migration, and emits it as an event.
#[derive(Clone)]
pub struct Monitor {
    pub handle: Handle,
    began: Arc<OnceLock<Instant>>,
}

impl Monitor {
    /// For the job that `control` starts next.
    pub fn new(control: &Control, direction: MigrationDirection, connection: &str) -> Self {
        let status = MigrationStatus {
            job_id: control.next_job_id(),
            direction,
            connection: connection.into(),
            ..MigrationStatus::default()
        };
        let handle = control.handle();
        lock(&handle.0.published).migration = Some(status.clone());
        handle.emit(EventKind::Migration(status));
        Self {
            handle,
            began: Arc::default(),
        }
    }

    /// The job's progress, which reports here.
    pub fn progress(&self) -> Progress {
        let this = self.clone();
        Progress::new(move |done, total| this.emit((done, total), |_| ()))
    }

    /// Starts the clock.
    pub fn connected(&self) {
        self.began.get_or_init(Instant::now);
    }

    /// Changes the status without an event.
    pub fn update(&self, change: impl FnOnce(&mut MigrationStatus)) -> MigrationStatus {
        let mut published = lock(&self.handle.0.published);
        let status = published.migration.get_or_insert_default();
        change(status);
        status.clone()
    }

    pub fn enter(&self, phase: MigrationPhase, progress: &Progress) {
        self.emit(progress.bytes(), |status| status.phase = phase);
    }

    /// Reports the end of a migration whose outcome is known.
    pub fn finish(&self, outcome: &Result<()>, progress: &Progress) {
        let (phase, error) = match (outcome, progress.check_cancelled()) {
            (Ok(()), _) => (MigrationPhase::Completed, None),
            (Err(_), Err(cancelled)) => (MigrationPhase::Cancelled, Some(cancelled.to_string())),
            (Err(error), Ok(())) => (MigrationPhase::Failed, Some(error.to_string())),
        };
        self.update(|status| status.error = error);
        self.enter(phase, progress);
    }

    /// Reports that the job could not be started.
    pub fn abort(&self, error: &Error) {
        self.update(|status| status.error = Some(error.to_string()));
        self.emit((0, 0), |status| status.phase = MigrationPhase::Failed);
    }

    fn emit(&self, (done, total): (u64, u64), change: impl FnOnce(&mut MigrationStatus)) {
        let elapsed = self.began.get().map(Instant::elapsed).unwrap_or_default();
        self.handle.emit(EventKind::Migration(self.update(|status| {
            (status.transferred_bytes, status.remaining_bytes) = (done, total.saturating_sub(done));
            status.elapsed_ms = elapsed.as_millis() as u64;
            change(status);
        })));
    }
}

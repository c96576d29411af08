//! The jobs that send and receive the VM, and what they ask of the control thread.

mod monitor;
mod receive;
mod send;

pub(super) use send::HandOver;

use super::Control;
use crate::error::{Context, ErrorKind, Result, ensure};

impl Control {
    /// Ends the migration that is under way. The VM stays with its source.
    pub fn cancel_migration(&self) -> Result<()> {
        let active = self.handle.migration().filter(|it| it.phase.is_active());
        let active = active.context_as(ErrorKind::NotFound, "no migration is under way")?;
        self.cancel_job(active.job_id)
    }

    pub(super) fn ensure_not_migrating(&self) -> Result<()> {
        ensure!(
            self.handle.migration().is_none_or(|it| !it.phase.is_active()),
            Busy: "the VM is being migrated; try again when that has ended, or cancel it"
        );
        ensure!(
            self.handed_over.is_none(),
            WrongState: "the VM may be running on the target of its migration; if it is, stop this \
             copy by force, and if not, roll the migration back"
        );
        Ok(())
    }
}

//! A hold keeps the VM paused and unchanged for one client, across several requests.
//!
//! A client that saves the memory and then copies the disks needs that: if anyone resumed the VM in
//! between, the disks would be newer than the memory.

use std::os::fd::OwnedFd;

use spec::{HoldRequest, HoldStatus, VmState};

use super::{Control, Handle};
use crate::error::{Context, Error, ErrorKind, Result};

/// The control thread's record of the hold.
pub(super) struct Hold {
    status: HoldStatus,
    /// Whether the hold is the only reason that the VM is paused.
    pub resume_on_release: bool,
    /// The names of the descriptors that are closed when the hold ends.
    lent: Vec<String>,
}

/// Ownership of the hold. Dropping it cancels the owner's job, closes the descriptors that the
/// owner lent, and resumes the VM if it was running before.
pub struct HoldGuard {
    handle: Handle,
    status: HoldStatus,
}

impl HoldGuard {
    pub fn status(&self) -> &HoldStatus {
        &self.status
    }
}

impl Drop for HoldGuard {
    fn drop(&mut self) {
        self.handle.post(|control| control.cancel_any_job());
        let _ = self
            .handle
            .call_as(Some(self.status.hold_id), Control::release_hold);
    }
}

impl Handle {
    /// Until the guard is dropped, only commands that name the hold can change the VM.
    pub fn hold(&self, request: HoldRequest) -> Result<HoldGuard> {
        Ok(HoldGuard {
            status: self.call(|control| control.take_hold(request))?,
            handle: self.clone(),
        })
    }
}

impl Control {
    pub fn hold_status(&self) -> Result<HoldStatus> {
        let hold = self
            .hold
            .as_ref()
            .context_as(ErrorKind::NotFound, "the VM is not held")?;
        Ok(hold.status.clone())
    }

    /// Lends descriptors to the VMM: until they are closed, or with `hold_id` until that hold ends.
    pub fn lend(
        &mut self,
        name: String,
        descriptors: Vec<OwnedFd>,
        hold_id: Option<u64>,
    ) -> Result<()> {
        if hold_id.is_some() {
            self.check_hold(hold_id)?;
        }
        self.host.lend(name.clone(), descriptors)?;
        if let Some(hold) = self.hold.as_mut().filter(|_| hold_id.is_some()) {
            hold.lent.push(name);
        }
        Ok(())
    }

    /// Fails if a migration, or a hold other than `hold_id`, forbids changing the VM.
    pub(super) fn check_available(&self, hold_id: Option<u64>) -> Result<()> {
        self.ensure_not_migrating()?;
        self.check_hold(hold_id)
    }

    /// Fails unless `hold_id` names the current hold, or there is neither.
    fn check_hold(&self, hold_id: Option<u64>) -> Result<()> {
        match (self.hold.as_ref().map(|hold| &hold.status), hold_id) {
            (None, None) => Ok(()),
            (Some(hold), Some(id)) if hold.hold_id == id => Ok(()),
            (_, Some(id)) => Err(Error::with_kind(
                ErrorKind::NotFound,
                format_args!("the VM has no hold {id}"),
            )),
            (Some(hold), None) => Err(Error::with_kind(
                ErrorKind::Busy,
                format_args!(
                    "the VM is held for {}; try again when that has ended",
                    hold.reason
                ),
            )),
        }
    }

    fn take_hold(
        &mut self,
        HoldRequest {
            reason,
            keep_running,
        }: HoldRequest,
    ) -> Result<HoldStatus> {
        self.machine()?;
        let resume_on_release = self.state == VmState::Running && !keep_running;
        if !keep_running {
            self.pause(&format!("held for {reason}"))?;
        }
        let status = HoldStatus {
            hold_id: self.next_id(),
            reason,
        };
        self.hold = Some(Hold {
            status: status.clone(),
            resume_on_release,
            lent: Vec::new(),
        });
        Ok(status)
    }

    fn release_hold(&mut self) -> Result<()> {
        let hold = self.hold.take().context("the VM is not held")?;
        for name in &hold.lent {
            self.host.close_lent(name);
        }
        self.finish_unplugs();
        if hold.resume_on_release {
            self.resume()?;
        }
        Ok(())
    }
}

//! A handle on a running VMM.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Signal, WaitId, WaitIdOptions, pidfd_send_signal, waitid};

use crate::{Confinement, Dns, GuestInterface};

/// A VMM that the jailer has started. It is killed when this is dropped, or this process dies.
///
/// As a descriptor it is a pidfd, which becomes readable when the VMM has ended.
#[derive(Debug)]
pub struct VmmProcess {
    pub(crate) pid: u32,
    pub(crate) pidfd: OwnedFd,
    pub(crate) confinement: Confinement,
    pub(crate) interfaces: Vec<GuestInterface>,
    pub(crate) dns: Dns,
    /// The kernel sends the VMM SIGKILL when this end of the pipe closes.
    pub(crate) _liveness_pipe: io::PipeWriter,
}

impl VmmProcess {
    /// The VMM's process id, in this process's namespace.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub fn confinement(&self) -> Confinement {
        self.confinement
    }

    /// The guest's interfaces, in the order in which the VMM must be given them.
    pub fn interfaces(&self) -> &[GuestInterface] {
        &self.interfaces
    }

    pub fn dns(&self) -> &Dns {
        &self.dns
    }

    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        Ok(pidfd_send_signal(&self.pidfd, signal)?)
    }

    /// Waits for the VMM to end. There is no status if another process inherited and reaped it.
    pub fn wait(&self) -> io::Result<Option<ExitStatus>> {
        retry_on_intr(|| poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], None))?;
        match retry_on_intr(|| waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED)) {
            Ok(status) => Ok(status.and_then(|status| {
                let raw = status
                    .exit_status()
                    .map(|code| code << 8)
                    .or(status.terminating_signal());
                raw.map(ExitStatus::from_raw)
            })),
            Err(Errno::CHILD) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

impl AsFd for VmmProcess {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

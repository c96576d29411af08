//! Interrupts and doorbells: the two things that devices need from the hypervisor.

use std::io;
use std::sync::Arc;

use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

/// An eventfd, shared between whoever rings it and whoever listens.
#[derive(Clone)]
pub struct Bell(Arc<EventFd>);

impl Bell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?)))
    }

    pub fn ring(&self) {
        // It fails only when the counter is full, and then it has rung.
        let _ = self.0.write(1);
    }

    /// Silences the bell, and says whether it had rung.
    pub fn take(&self) -> bool {
        self.0.read().is_ok()
    }

    pub fn event(&self) -> &EventFd {
        &self.0
    }
}

impl vm_superio::Trigger for Bell {
    type E = std::convert::Infallible;

    fn trigger(&self) -> Result<(), Self::E> {
        self.ring();
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MsiMessage {
    pub address: u64,
    pub data: u32,
}

/// Turns bells into message-signalled interrupts.
pub trait MsiRouter: Send + Sync {
    /// From now on `bell` delivers `message`, at once if it has rung already.
    fn connect(&self, bell: &Bell, message: MsiMessage) -> io::Result<()>;
    /// From now on rings stay in the bell.
    fn disconnect(&self, bell: &Bell) -> io::Result<()>;
}

/// A guest write that rings a bell without leaving the hypervisor.
#[derive(Clone)]
pub struct Doorbell {
    pub address: u64,
    /// Only a 32-bit write of this value rings it; any write, if there is none.
    pub value: Option<u32>,
    pub bell: Bell,
}

pub trait Doorbells: Send + Sync {
    fn attach(&self, doorbell: &Doorbell) -> io::Result<()>;
    fn detach(&self, doorbell: &Doorbell) -> io::Result<()>;
}

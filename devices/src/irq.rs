//! The two things that devices need from the hypervisor: interrupts to the guest, and I/O events
//! from it.

use std::io;
use std::sync::{Arc, Mutex};

use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::lock;

/// A non-blocking eventfd. Clones share it: one side signals, and the other, a thread or KVM,
/// waits.
#[derive(Clone)]
pub struct EventNotifier(Arc<EventFd>);

impl EventNotifier {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?)))
    }

    pub fn signal(&self) {
        // It fails only when the counter is full, and then it is signalled already.
        let _ = self.0.write(1);
    }

    /// Returns whether it had been signalled.
    pub fn clear(&self) -> bool {
        self.0.read().is_ok()
    }

    pub fn eventfd(&self) -> &EventFd {
        &self.0
    }
}

impl vm_superio::Trigger for EventNotifier {
    type E = std::convert::Infallible;

    fn trigger(&self) -> Result<(), Self::E> {
        self.signal();
        Ok(())
    }
}

/// The memory write with which a PCI device interrupts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MsiMessage {
    pub address: u64,
    pub data: u32,
}

/// Makes the routes by which eventfds become message-signalled interrupts.
pub trait MsiRouter: Send + Sync {
    /// A route for `notifier`, disabled at first.
    fn route(self: Arc<Self>, notifier: EventNotifier) -> Box<dyn MsiRoute>;
}

/// The route of one MSI vector. Dropping it frees the route.
pub trait MsiRoute: Send {
    /// From now on the eventfd delivers `message`, at once if it is signalled already.
    fn enable(&mut self, message: MsiMessage) -> io::Result<()>;
    /// From now on a signal stays in the eventfd.
    fn disable(&mut self) -> io::Result<()>;
}

/// The input pins of the guest's interrupt controller.
pub trait InterruptController {
    /// An eventfd that raises an edge on `pin` when it is signalled.
    fn edge_triggered(&self, pin: u32) -> io::Result<EventNotifier>;
    /// A new connection to `pin`, which other devices may share.
    fn level_triggered(&self, pin: u32) -> LevelIrq;
}

/// A level-triggered pin, which is high for as long as any device on it asserts it.
pub struct SharedLine {
    set_level: Box<dyn Fn(bool) + Send + Sync>,
    asserted_by: Mutex<usize>,
}

impl SharedLine {
    /// `set_level` is called whenever the level changes.
    pub fn new(set_level: impl Fn(bool) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            set_level: Box::new(set_level),
            asserted_by: Mutex::new(0),
        })
    }

    pub fn connect(self: &Arc<Self>) -> LevelIrq {
        LevelIrq {
            line: self.clone(),
            asserted: false,
        }
    }
}

/// One device's connection to a [`SharedLine`]. Dropping it lets go of the line.
pub struct LevelIrq {
    line: Arc<SharedLine>,
    asserted: bool,
}

impl LevelIrq {
    pub fn set(&mut self, asserted: bool) {
        if std::mem::replace(&mut self.asserted, asserted) == asserted {
            return;
        }
        let mut count = lock(&self.line.asserted_by);
        *count = if asserted { *count + 1 } else { *count - 1 };
        if *count == usize::from(asserted) {
            (self.line.set_level)(asserted);
        }
    }
}

impl Drop for LevelIrq {
    fn drop(&mut self) {
        self.set(false);
    }
}

/// KVM's ioeventfd: a guest write to `address` signals `notifier`, with no exit to the VMM.
#[derive(Clone)]
pub struct IoEvent {
    pub address: u64,
    /// Only a 32-bit write of this value counts. Without a value, any write does.
    pub value: Option<u32>,
    pub notifier: EventNotifier,
}

/// Where a device registers its [`IoEvent`]s.
pub trait IoEventRegistry: Send + Sync {
    fn attach(&self, io_event: &IoEvent) -> io::Result<()>;
    fn detach(&self, io_event: &IoEvent) -> io::Result<()>;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_line_stays_high_until_its_last_device_lets_go() {
        let (sender, levels) = std::sync::mpsc::channel();
        let line = SharedLine::new(move |level| sender.send(level).unwrap());
        let (mut first, mut second) = (line.connect(), line.connect());
        first.set(true);
        second.set(true);
        second.set(true);
        first.set(false);
        assert_eq!(Vec::from_iter(levels.try_iter()), [true]);
        drop(second);
        assert_eq!(Vec::from_iter(levels.try_iter()), [false]);
    }
}

//! Stands in for the VMM and the hypervisor.

use std::io;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use devices::event::{EventSink, MachineEvent};
use devices::irq::{EventNotifier, IoEvent, IoEventRegistry, MsiMessage, MsiRoute, MsiRouter};
use devices::lock;
use devices::thread::Thread;

/// Runs threads unconfined, and wires nothing: kicks go by the registers, and the driver polls.
#[derive(Default)]
pub struct TestPlatform {
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl TestPlatform {
    pub(crate) fn start_threads(&self, wanted: &Receiver<Thread>) {
        let start = |Thread { body, .. }| thread::spawn(|| body(&|| ()));
        lock(&self.threads).extend(wanted.try_iter().map(start));
    }

    /// The devices must have been dropped.
    pub(crate) fn join_threads(&self) {
        for thread in lock(&self.threads).drain(..) {
            thread.join().expect("a device's thread has panicked");
        }
    }
}

impl EventSink for TestPlatform {
    fn report(&self, _: MachineEvent) {}
}

impl IoEventRegistry for TestPlatform {
    fn attach(&self, _: &IoEvent) -> io::Result<()> {
        Ok(())
    }

    fn detach(&self, _: &IoEvent) -> io::Result<()> {
        Ok(())
    }
}

impl MsiRouter for TestPlatform {
    fn route(self: Arc<Self>, _: EventNotifier) -> Box<dyn MsiRoute> {
        Box::new(Unwired)
    }
}

struct Unwired;

impl MsiRoute for Unwired {
    fn enable(&mut self, _: MsiMessage) -> io::Result<()> {
        Ok(())
    }

    fn disable(&mut self) -> io::Result<()> {
        Ok(())
    }
}

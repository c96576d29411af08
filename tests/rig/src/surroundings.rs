//! Stands in for the VMM and the hypervisor.

use std::io;
use std::sync::Mutex;
use std::thread::{self, JoinHandle};

use devices::irq::{Bell, Doorbell, Doorbells, MsiMessage, MsiRouter};
use devices::lock;
use devices::platform::{Platform, Report, Thread};

/// Runs threads unconfined, and wires nothing: kicks go by the registers, and the driver polls.
#[derive(Default)]
pub struct Surroundings {
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Surroundings {
    /// The devices must have been dropped.
    pub(crate) fn join_threads(&self) {
        for thread in lock(&self.threads).drain(..) {
            thread.join().expect("a device's thread has panicked");
        }
    }
}

impl Platform for Surroundings {
    fn spawn(&self, Thread { body, .. }: Thread) {
        lock(&self.threads).push(thread::spawn(|| body(&|| ())));
    }

    fn report(&self, _: Report) {}
}

impl Doorbells for Surroundings {
    fn attach(&self, _: &Doorbell) -> io::Result<()> {
        Ok(())
    }

    fn detach(&self, _: &Doorbell) -> io::Result<()> {
        Ok(())
    }
}

impl MsiRouter for Surroundings {
    fn connect(&self, _: &Bell, _: MsiMessage) -> io::Result<()> {
        Ok(())
    }

    fn disconnect(&self, _: &Bell) -> io::Result<()> {
        Ok(())
    }
}

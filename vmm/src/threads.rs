//! Starts threads, each under its seccomp filter.

use std::io;
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};

use devices::thread::{HealthProbe, Thread, ThreadBody};

use crate::error::{Context, Result};
use crate::seccomp::{Filter, Seccomp};

/// Starts a thread that has nothing to prepare, and so is confined from its first step.
pub fn spawn(
    name: &str,
    seccomp: Seccomp,
    filter: Filter,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).spawn(move || {
        confine_or_exit(seccomp, filter);
        body();
    })
}

/// A thread that went on unconfined would handle guest data with no protection.
fn confine_or_exit(seccomp: Seccomp, filter: Filter) {
    if let Err(error) = seccomp.confine(filter) {
        log::error!("{error}");
        std::process::exit(spec::ExitReason::Failure.status().into());
    }
}

/// The thread of a vCPU or a device. Its owner tells it to end, and dropping this waits for that,
/// so that its files are closed before anyone opens them again.
pub struct ConfinedThread {
    name: String,
    probe: HealthProbe,
    /// Hears from the thread once its filter is installed.
    confined: Receiver<()>,
    handle: Option<JoinHandle<()>>,
}

impl ConfinedThread {
    pub fn spawn(
        name: String,
        seccomp: Seccomp,
        filter: Filter,
        probe: HealthProbe,
        body: ThreadBody,
    ) -> Result<Self> {
        let (announce, confined) = mpsc::sync_channel(1);
        let confine = move || {
            confine_or_exit(seccomp, filter);
            let _ = announce.send(());
        };
        let handle = thread::Builder::new()
            .name(name.clone())
            .spawn(move || body(&confine))
            .context(format_args!("cannot start the thread {name}"))?;
        Ok(Self {
            name,
            probe,
            confined,
            handle: Some(handle),
        })
    }

    pub fn for_device(thread: Thread, seccomp: Seccomp) -> Result<Self> {
        let filter = Filter::Worker(thread.role);
        Self::spawn(thread.name, seccomp, filter, thread.probe, thread.body)
    }

    /// To be called once.
    pub fn wait_until_confined(&self) {
        let _ = self.confined.recv();
    }

    /// The thread's name, and how to ask for its health.
    pub fn probe(&self) -> (String, HealthProbe) {
        (self.name.clone(), self.probe.clone())
    }

    /// Lets the thread run for as long as the process does.
    pub fn detach(mut self) {
        self.handle = None;
    }
}

impl Drop for ConfinedThread {
    fn drop(&mut self) {
        if let Some(handle) = self.handle.take() {
            let _ = handle.join();
        }
    }
}

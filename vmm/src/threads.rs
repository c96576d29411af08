//! Starts a machine's threads, each under its seccomp filter.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use devices::platform::{Probe, ThreadBody};

use crate::error::{Context, Result};
use crate::seccomp::{Filter, Seccomp};

pub struct Threads {
    seccomp: Seccomp,
    handles: Vec<JoinHandle<()>>,
    confined: (Sender<()>, Receiver<()>),
    unconfirmed: usize,
    pub probes: Vec<(String, Probe)>,
}

impl Threads {
    pub fn new(seccomp: Seccomp) -> Self {
        Self {
            seccomp,
            handles: Vec::new(),
            confined: mpsc::channel(),
            unconfirmed: 0,
            probes: Vec::new(),
        }
    }

    pub fn spawn(
        &mut self,
        name: String,
        filter: Filter,
        probe: Probe,
        body: ThreadBody,
    ) -> Result<()> {
        let (seccomp, confined) = (self.seccomp, self.confined.0.clone());
        let confine = move || {
            // Carrying on unconfined is not an option.
            if let Err(error) = seccomp.confine(filter) {
                log::error!("{error}");
                std::process::exit(spec::ExitReason::Failure.status().into());
            }
            let _ = confined.send(());
        };
        let spawned = thread::Builder::new()
            .name(name.clone())
            .spawn(move || body(&confine));
        self.handles
            .push(spawned.context(format_args!("cannot start the thread {name}"))?);
        self.unconfirmed += 1;
        self.probes.push((name, probe));
        Ok(())
    }

    /// Lets the last thread outlive the machine.
    pub fn detach_last(&mut self) {
        self.handles.pop();
    }

    pub fn wait_until_confined(&mut self) {
        self.confined
            .1
            .iter()
            .take(std::mem::take(&mut self.unconfirmed))
            .for_each(drop);
    }
}

impl Drop for Threads {
    /// The threads have been told to end. Their files must be closed before a reboot opens them.
    fn drop(&mut self) {
        self.handles
            .drain(..)
            .for_each(|handle| drop(handle.join()));
    }
}

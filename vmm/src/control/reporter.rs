//! What one machine's threads tell the control thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use devices::lock;
use devices::platform::{Platform, Report, Thread};
use spec::{EventKind, ExitReason, OnReset};

use super::{Control, Exit, Handle};

/// However often the guest repeats itself, at most one ending and one pause wait in the queue.
pub struct Reporter {
    handle: Handle,
    threads: Mutex<Vec<Thread>>,
    flags: Arc<Flags>,
}

#[derive(Default)]
struct Flags {
    ending: AtomicBool,
    pausing: AtomicBool,
}

impl Reporter {
    pub(super) fn new(handle: Handle) -> Self {
        Self {
            handle,
            threads: Mutex::default(),
            flags: Arc::default(),
        }
    }

    /// The threads that devices have asked for.
    pub fn take_threads(&self) -> Vec<Thread> {
        std::mem::take(&mut lock(&self.threads))
    }

    pub fn fail(&self, message: String) {
        self.end(ExitReason::Failure, message);
    }

    /// The job is dropped if by then another machine has taken this one's place.
    fn post(&self, job: impl FnOnce(&mut Control, &Flags) + Send + 'static) {
        let flags = self.flags.clone();
        self.handle.post(move |control| {
            if control
                .machine
                .as_ref()
                .is_some_and(|machine| Arc::ptr_eq(&machine.reporter.flags, &flags))
            {
                job(control, &flags);
            }
        });
    }

    fn end(&self, reason: ExitReason, message: impl ToString) {
        if self.flags.ending.swap(true, Ordering::SeqCst) {
            return;
        }
        if reason == ExitReason::Panic {
            self.handle.emit(EventKind::Panicked);
        }
        let exit = Exit::new(reason, message);
        self.post(
            move |control, _| match (reason, control.config.machine.on_reset) {
                // A failure to boot again ends the VM by itself.
                (ExitReason::Reset, OnReset::Restart) => drop(control.reset()),
                _ => control.end(exit),
            },
        );
    }
}

impl Platform for Reporter {
    fn spawn(&self, thread: Thread) {
        lock(&self.threads).push(thread);
    }

    fn report(&self, report: Report) {
        match report {
            Report::PowerOff => self.end(ExitReason::PowerOff, "the guest powered off"),
            Report::Reset => self.end(ExitReason::Reset, "the guest reset itself"),
            Report::Panic => self.end(ExitReason::Panic, "the guest's kernel panicked"),
            Report::NothingToBoot => self.end(
                ExitReason::NothingToBoot,
                "the firmware found no bootable disk",
            ),
            Report::DiskError {
                drive_id,
                error,
                pause,
            } => {
                let reason = format!("drive {drive_id}: {error}");
                log::error!("{reason}");
                self.handle.emit(EventKind::DiskError { drive_id, error });
                if pause && !self.flags.pausing.swap(true, Ordering::SeqCst) {
                    self.post(move |control, flags| {
                        let _ = control.pause(&reason);
                        flags.pausing.store(false, Ordering::SeqCst);
                    });
                }
            }
            Report::DeviceFailed { device, error } => {
                log::warn!("{device} needs a reset: {error}");
                self.handle.emit(EventKind::DeviceFailed { device, error });
            }
            Report::Knock(channel) => {
                if let Some(listener) = self.handle.0.knock_listener.get() {
                    listener(channel);
                }
            }
        }
    }
}

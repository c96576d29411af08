//! What one machine's threads tell the control thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use devices::event::{EventSink, MachineEvent};
use spec::{EventKind, ExitReason, OnReset, WatchdogAction};

use super::{Control, Exit, Handle};

/// Passes one machine's events to the control thread.
///
/// However often the guest repeats itself, at most one command of each kind waits in the queue.
pub struct Reporter {
    handle: Handle,
    flags: Arc<Flags>,
}

#[derive(Default)]
struct Flags {
    ending: AtomicBool,
    pausing: AtomicBool,
    watchdog: AtomicBool,
}

impl Reporter {
    pub(super) fn new(handle: Handle) -> Self {
        Self {
            handle,
            flags: Arc::default(),
        }
    }

    /// Runs `command` once no job is using the machine. It is dropped if by then another machine
    /// has taken this one's place.
    fn post(&self, command: impl FnOnce(&mut Control, &Flags) + Send + 'static) {
        let flags = self.flags.clone();
        let if_current = move |control: &mut Control| {
            let current = control.reporter.as_ref();
            if current.is_some_and(|reporter| Arc::ptr_eq(&reporter.flags, &flags)) {
                command(control, &flags);
            }
        };
        self.handle.post(|control| {
            control.interrupt_live_job();
            control.after_job(Box::new(if_current));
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

impl EventSink for Reporter {
    fn report(&self, event: MachineEvent) {
        match event {
            MachineEvent::PowerOff => self.end(ExitReason::PowerOff, "the guest powered off"),
            MachineEvent::Reset => self.end(ExitReason::Reset, "the guest reset itself"),
            MachineEvent::Panic => self.end(ExitReason::Panic, "the guest's kernel panicked"),
            MachineEvent::NothingToBoot => self.end(
                ExitReason::NothingToBoot,
                "the firmware found no bootable disk",
            ),
            MachineEvent::VcpuFailed(reason) => self.end(ExitReason::Failure, reason),
            MachineEvent::WatchdogExpired => {
                if !self.flags.watchdog.swap(true, Ordering::SeqCst) {
                    self.post(|control, flags| {
                        flags.watchdog.store(false, Ordering::SeqCst);
                        control.act_on_watchdog();
                    });
                }
            }
            MachineEvent::Ejected => self.post(|control, _| control.finish_unplugs()),
            MachineEvent::DiskError {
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
            MachineEvent::DeviceFailed { device, error } => {
                log::warn!("{device} needs a reset: {error}");
                self.handle.emit(EventKind::DeviceFailed { device, error });
            }
            MachineEvent::GuestConnected(channel) => {
                if let Some(listener) = self.handle.0.connection_listener.get() {
                    listener(channel);
                }
            }
        }
    }
}

impl Control {
    fn act_on_watchdog(&mut self) {
        let action = self.config.watchdog.unwrap_or_default().action;
        log::warn!("the guest's watchdog has expired: {action:?}");
        self.handle.emit(EventKind::WatchdogExpired { action });
        match action {
            // A failure to boot again ends the VM by itself.
            WatchdogAction::Reset => drop(self.reset()),
            WatchdogAction::Shutdown => drop(self.press_power_button()),
            WatchdogAction::PowerOff => {
                self.end(Exit::new(
                    ExitReason::ForcedStop,
                    "the guest's watchdog expired",
                ));
            }
        }
    }
}

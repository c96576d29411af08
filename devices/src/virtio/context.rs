//! What a device's threads share with its transport and with the VMM.

use std::sync::atomic::{AtomicU16, AtomicU32, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::DeviceError;
use crate::event::{EventSink, MachineEvent};
use crate::irq::EventNotifier;
use crate::lock;
use crate::thread::Thread;

/// How a transport interrupts the guest.
pub(super) trait VirtioInterrupt: Send + Sync {
    fn queue_used(&self, queue: usize);
    fn config_changed(&self);
    /// The eventfd that raises the interrupt of `queue`, for a vhost back end to signal by itself.
    /// A driver without MSI-X has none.
    fn irqfd(&self, queue: usize) -> Option<EventNotifier>;
}

/// The longest that workers poll before they sleep.
#[derive(Clone, Default)]
pub struct PollWindow(Arc<AtomicU16>);

impl PollWindow {
    pub fn set_micros(&self, micros: u16) {
        self.0.store(micros, Ordering::Relaxed);
    }

    pub(super) fn get(&self) -> Duration {
        Duration::from_micros(self.0.load(Ordering::Relaxed).into())
    }
}

/// Whether a change of configuration may interrupt the guest.
///
/// A device without a driver must not. Nobody would lower its INTx line, which others share.
enum Driver {
    /// The next driver may have read the configuration already, so it is told of a change later.
    Absent {
        missed_change: bool,
    },
    Ready,
}

/// What a virtio device and its threads share: its name, the way to interrupt the guest, and
/// whether it has failed.
pub struct DeviceContext {
    pub name: String,
    pub(super) events: Arc<dyn EventSink>,
    threads: Sender<Thread>,
    pub(super) poll_window: PollWindow,
    pub(super) interrupt: OnceLock<Arc<dyn VirtioInterrupt>>,
    pub(super) config_generation: AtomicU32,
    driver: Mutex<Driver>,
    pub(super) failure: Mutex<Option<String>>,
}

impl DeviceContext {
    /// Also returns where the threads that the device wants will arrive.
    pub fn new(
        name: String,
        events: Arc<dyn EventSink>,
        poll_window: PollWindow,
    ) -> (Arc<Self>, Receiver<Thread>) {
        let (threads, wanted) = mpsc::channel();
        let context = Self {
            name,
            events,
            threads,
            poll_window,
            interrupt: OnceLock::new(),
            config_generation: AtomicU32::new(0),
            driver: Mutex::new(Driver::Absent {
                missed_change: false,
            }),
            failure: Mutex::new(None),
        };
        (Arc::new(context), wanted)
    }

    /// Asks the VMM to start a thread for the device.
    pub fn request_thread(&self, thread: Thread) {
        let _ = self.threads.send(thread);
    }

    pub(super) fn config_changed(&self) {
        self.config_generation.fetch_add(1, Ordering::SeqCst);
        match &mut *lock(&self.driver) {
            Driver::Absent { missed_change } => *missed_change = true,
            Driver::Ready => self.raise_config_interrupt(),
        }
    }

    pub(super) fn driver_is_ready(&self) {
        let before = std::mem::replace(&mut *lock(&self.driver), Driver::Ready);
        if let Driver::Absent {
            missed_change: true,
        } = before
        {
            self.raise_config_interrupt();
        }
    }

    /// For a driver that was saved while it set the device up. The state does not say whether it
    /// missed a change, and an interrupt too many does no harm.
    pub(super) fn assume_missed_change(&self) {
        *lock(&self.driver) = Driver::Absent {
            missed_change: true,
        };
    }

    /// Forgets the driver, and a failure.
    pub(super) fn reset(&self) {
        *lock(&self.driver) = Driver::Absent {
            missed_change: false,
        };
        *lock(&self.failure) = None;
    }

    fn raise_config_interrupt(&self) {
        if let Some(interrupt) = self.interrupt.get() {
            interrupt.config_changed();
        }
    }

    /// Marks the device as needing a reset.
    pub(super) fn fail(&self, error: &DeviceError) {
        let error = error.to_string();
        *lock(&self.failure) = Some(error.clone());
        self.config_changed();
        self.events.report(MachineEvent::DeviceFailed {
            device: self.name.clone(),
            error,
        });
    }

    pub(super) fn failure(&self) -> Option<String> {
        lock(&self.failure).clone()
    }
}

//! What a device's threads share with its transport and with the VMM.

use std::sync::atomic::{AtomicU16, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::Fault;
use crate::irq::Bell;
use crate::lock;
use crate::platform::{Platform, Report};

/// How a transport interrupts the guest.
pub(super) trait Notifier: Send + Sync {
    fn queue_used(&self, queue: usize);
    fn config_changed(&self);
    /// A bell that interrupts for `queue` with no help from the VMM, if the guest wants one.
    fn direct_bell(&self, queue: usize) -> Option<Bell>;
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

pub struct Link {
    pub name: String,
    pub(super) platform: Arc<dyn Platform>,
    pub(super) poll_window: PollWindow,
    pub(super) notifier: OnceLock<Arc<dyn Notifier>>,
    pub(super) config_generation: AtomicU32,
    pub(super) failure: Mutex<Option<String>>,
}

impl Link {
    pub fn new(name: String, platform: Arc<dyn Platform>, poll_window: PollWindow) -> Arc<Self> {
        Arc::new(Self {
            name,
            platform,
            poll_window,
            notifier: OnceLock::new(),
            config_generation: AtomicU32::new(0),
            failure: Mutex::new(None),
        })
    }

    pub(super) fn config_changed(&self) {
        self.config_generation.fetch_add(1, Ordering::SeqCst);
        if let Some(notifier) = self.notifier.get() {
            notifier.config_changed();
        }
    }

    /// Marks the device as needing a reset.
    pub(super) fn fail(&self, fault: &Fault) {
        let error = fault.to_string();
        *lock(&self.failure) = Some(error.clone());
        self.config_changed();
        self.platform.report(Report::DeviceFailed {
            device: self.name.clone(),
            error,
        });
    }

    pub(super) fn failure(&self) -> Option<String> {
        lock(&self.failure).clone()
    }
}

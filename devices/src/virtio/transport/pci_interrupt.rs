//! How a virtio-pci device interrupts: by MSI-X if the driver has turned that on, or else by INTx.

use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, Ordering};

use crate::irq::{EventNotifier, LevelIrq};
use crate::lock;
use crate::virtio::context::VirtioInterrupt;

const NO_VECTOR: u16 = 0xffff;
const ISR_QUEUE: u8 = 1;
const ISR_CONFIG: u8 = 2;

/// The interrupt sources of a device are its configuration, which is source 0, and then its queues.
pub(super) struct PciInterrupt {
    /// One for each MSI-X vector.
    pub notifiers: Vec<EventNotifier>,
    /// The vector that the driver has chosen for each source.
    vectors: Vec<AtomicU16>,
    msix_enabled: AtomicBool,
    /// The ISR status register: why the device has interrupted since the driver last read it.
    isr: AtomicU8,
    intx: Option<Mutex<Intx>>,
}

struct Intx {
    irq: LevelIrq,
    disabled: bool,
}

impl PciInterrupt {
    pub fn new(sources: usize, intx: Option<LevelIrq>, isr: u8) -> io::Result<Self> {
        let notifiers = (0..sources).map(|_| EventNotifier::new());
        Ok(Self {
            notifiers: notifiers.collect::<io::Result<_>>()?,
            vectors: (0..sources).map(|_| NO_VECTOR.into()).collect(),
            msix_enabled: false.into(),
            isr: isr.into(),
            intx: intx.map(|irq| {
                Mutex::new(Intx {
                    irq,
                    disabled: true,
                })
            }),
        })
    }

    pub fn vector(&self, source: usize) -> u16 {
        self.vectors
            .get(source)
            .map_or(NO_VECTOR, |vector| vector.load(Ordering::Relaxed))
    }

    pub fn set_vector(&self, source: usize, vector: u16) {
        if let Some(chosen) = self.vectors.get(source) {
            let exists = usize::from(vector) < self.notifiers.len();
            chosen.store(if exists { vector } else { NO_VECTOR }, Ordering::Relaxed);
        }
    }

    /// Follows the two switches in configuration space.
    pub fn configure(&self, msix_enabled: bool, intx_disabled: bool) {
        self.msix_enabled.store(msix_enabled, Ordering::SeqCst);
        if let Some(intx) = &self.intx {
            lock(intx).disabled = intx_disabled;
        }
        self.update_intx();
    }

    pub fn has_intx(&self) -> bool {
        self.intx.is_some()
    }

    pub fn is_intx_pending(&self) -> bool {
        self.has_intx() && !self.msix_enabled.load(Ordering::SeqCst) && self.isr() != 0
    }

    pub fn isr(&self) -> u8 {
        self.isr.load(Ordering::SeqCst)
    }

    /// Reading the register is how a driver acknowledges an INTx interrupt.
    pub fn take_isr(&self) -> u8 {
        let isr = self.isr.swap(0, Ordering::SeqCst);
        self.update_intx();
        isr
    }

    pub fn reset(&self) {
        (0..self.vectors.len()).for_each(|source| self.set_vector(source, NO_VECTOR));
        self.take_isr();
    }

    /// The level is worked out under the lock, so the last caller leaves the right one.
    fn update_intx(&self) {
        if let Some(intx) = &self.intx {
            let Intx { irq, disabled } = &mut *lock(intx);
            irq.set(!*disabled && self.is_intx_pending());
        }
    }

    fn notifier(&self, source: usize) -> Option<&EventNotifier> {
        self.notifiers.get(usize::from(self.vector(source)))
    }

    fn raise(&self, source: usize, cause: u8) {
        let was_clear = self.isr.fetch_or(cause, Ordering::SeqCst) == 0;
        if let Some(notifier) = self.notifier(source) {
            notifier.signal();
        }
        if was_clear {
            self.update_intx();
        }
    }
}

impl VirtioInterrupt for PciInterrupt {
    fn queue_used(&self, queue: usize) {
        self.raise(queue + 1, ISR_QUEUE);
    }

    fn config_changed(&self) {
        self.raise(0, ISR_CONFIG);
    }

    fn irqfd(&self, queue: usize) -> Option<EventNotifier> {
        self.notifier(queue + 1).cloned()
    }
}

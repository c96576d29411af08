//! virtio over MMIO (virtio 1.2, section 4.2).

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_mmio::*;

use super::core::Register;
use super::{Core, CoreState, TransportInputs, component_id};
use crate::bus::{BusDevice, read_bytes, value_of};
use crate::device::Device;
use crate::irq::EventNotifier;
use crate::lock;
use crate::state::{State, Versioned};
use crate::virtio::context::VirtioInterrupt;

/// The saved state of an [`MmioTransport`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct MmioState {
    core: CoreState,
    interrupt_status: u32,
}

impl Versioned for MmioState {}

struct MmioInterrupt {
    irq: EventNotifier,
    status: AtomicU32,
    /// A vhost back end signals `irq` and cannot set `status`, so a used queue is always assumed.
    has_irqfd_user: AtomicBool,
}

impl MmioInterrupt {
    fn raise(&self, cause: u32) {
        self.status.fetch_or(cause, Ordering::SeqCst);
        self.irq.signal();
    }

    fn status(&self) -> u32 {
        let assumed =
            u32::from(self.has_irqfd_user.load(Ordering::Relaxed)) * VIRTIO_MMIO_INT_VRING;
        self.status.load(Ordering::SeqCst) | assumed
    }
}

impl VirtioInterrupt for MmioInterrupt {
    fn queue_used(&self, _: usize) {
        self.raise(VIRTIO_MMIO_INT_VRING);
    }

    fn config_changed(&self) {
        self.raise(VIRTIO_MMIO_INT_CONFIG);
    }

    fn irqfd(&self, _: usize) -> Option<EventNotifier> {
        self.has_irqfd_user.store(true, Ordering::SeqCst);
        Some(self.irq.clone())
    }
}

/// A virtio device at a fixed address, with an interrupt pin of its own.
pub struct MmioTransport {
    core: Mutex<Core>,
    interrupt: Arc<MmioInterrupt>,
}

impl MmioTransport {
    pub const LEN: u64 = 0x1000;

    pub fn new(
        inputs: TransportInputs,
        base: u64,
        irq: EventNotifier,
        saved: Option<MmioState>,
    ) -> io::Result<Self> {
        let status = saved
            .as_ref()
            .map_or(0, |saved| saved.interrupt_status)
            .into();
        let interrupt = Arc::new(MmioInterrupt {
            irq,
            status,
            has_irqfd_user: false.into(),
        });
        let io_event = |base, queue| {
            (
                base + u64::from(VIRTIO_MMIO_QUEUE_NOTIFY),
                Some(queue as u32),
            )
        };
        let mut core = Core::new(
            inputs,
            interrupt.clone(),
            io_event,
            saved.map(|saved| saved.core),
        )?;
        core.set_base(Some(base));
        Ok(Self {
            core: Mutex::new(core),
            interrupt,
        })
    }

    pub(super) fn core(&self) -> MutexGuard<'_, Core> {
        lock(&self.core)
    }
}

impl Device for MmioTransport {
    fn pause(&self) {
        self.core().pause();
    }

    fn resume(&self) {
        self.core().resume();
    }

    fn flush(&self) -> io::Result<()> {
        self.core().flush()
    }

    fn set_locked(&self, is_locked: bool) -> io::Result<()> {
        self.core().set_locked(is_locked)
    }

    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        let saved = MmioState {
            core: self.core().save(id, state)?,
            interrupt_status: self.interrupt.status.load(Ordering::SeqCst),
        };
        state.put(&component_id(id), &saved);
        Ok(())
    }
}

fn core_register(offset: u32) -> Option<Register> {
    Some(match offset {
        VIRTIO_MMIO_DEVICE_FEATURES => Register::DeviceFeatures,
        VIRTIO_MMIO_DEVICE_FEATURES_SEL => Register::DeviceFeaturesSelect,
        VIRTIO_MMIO_DRIVER_FEATURES => Register::DriverFeatures,
        VIRTIO_MMIO_DRIVER_FEATURES_SEL => Register::DriverFeaturesSelect,
        VIRTIO_MMIO_QUEUE_SEL => Register::QueueSelect,
        VIRTIO_MMIO_QUEUE_NUM_MAX => Register::QueueMaxSize,
        VIRTIO_MMIO_QUEUE_NUM => Register::QueueSize,
        VIRTIO_MMIO_QUEUE_READY => Register::QueueReady,
        VIRTIO_MMIO_STATUS => Register::Status,
        VIRTIO_MMIO_QUEUE_DESC_LOW => Register::QueueDescriptors(0),
        VIRTIO_MMIO_QUEUE_DESC_HIGH => Register::QueueDescriptors(1),
        VIRTIO_MMIO_QUEUE_AVAIL_LOW => Register::QueueAvailable(0),
        VIRTIO_MMIO_QUEUE_AVAIL_HIGH => Register::QueueAvailable(1),
        VIRTIO_MMIO_QUEUE_USED_LOW => Register::QueueUsed(0),
        VIRTIO_MMIO_QUEUE_USED_HIGH => Register::QueueUsed(1),
        VIRTIO_MMIO_CONFIG_GENERATION => Register::ConfigGeneration,
        _ => return None,
    })
}

impl BusDevice for MmioTransport {
    fn read(&self, offset: u64, data: &mut [u8]) {
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG.into()) {
            return self.core().read_config(offset, data);
        }
        let value = match offset as u32 {
            VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => self.core().capabilities.device_id,
            VIRTIO_MMIO_VENDOR_ID => u32::from_le_bytes(*b"HUSK"),
            VIRTIO_MMIO_INTERRUPT_STATUS => self.interrupt.status(),
            // There are no shared memory regions.
            VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
            offset => core_register(offset).map_or(0, |register| self.core().read(register)),
        };
        read_bytes(&value.to_le_bytes(), 0, data);
    }

    fn write(&self, offset: u64, data: &[u8]) {
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG.into()) {
            return self.core().write_config(offset, data);
        }
        if data.len() != 4 {
            return;
        }
        let (offset, value) = (offset as u32, value_of(data) as u32);
        if let Some(register) = core_register(offset) {
            self.core().write(register, value);
        }
        match offset {
            VIRTIO_MMIO_QUEUE_NOTIFY => self.core().kick(value as usize),
            VIRTIO_MMIO_INTERRUPT_ACK => {
                self.interrupt.status.fetch_and(!value, Ordering::SeqCst);
            }
            VIRTIO_MMIO_STATUS if value == 0 => self.interrupt.status.store(0, Ordering::SeqCst),
            _ => {}
        }
    }
}

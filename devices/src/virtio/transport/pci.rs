//! virtio over PCI (virtio 1.2, section 4.1).

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, AtomicU16, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_CONSOLE, VIRTIO_ID_NET};

use super::core::Register;
use super::{Attachment, Core, CoreState, Transport, TransportState};
use crate::bus::{BusDevice, read_bytes, value_of};
use crate::irq::{Bell, MsiRouter};
use crate::lock;
use crate::pci::{ConfigSpace, Identity, Msix, MsixState, PciFunction};
use crate::virtio::link::Notifier;

// The BAR has a page for each of these.
const PAGE: u64 = 0x1000;
const COMMON: u64 = 0;
const ISR: u64 = 1;
const DEVICE: u64 = 2;
const NOTIFY: u64 = 3;
const MSIX_TABLE: u64 = 4;
const MSIX_PENDING: u64 = 5;

// The common registers that are not the core's.
const CONFIG_VECTOR: u64 = 0x10;
const QUEUE_COUNT: u64 = 0x12;
const QUEUE_VECTOR: u64 = 0x1a;
const QUEUE_NOTIFY_OFFSET: u64 = 0x1e;
const COMMON_LEN: u64 = 0x38;

const NOTIFY_STRIDE: u64 = 4;
const NO_VECTOR: u16 = 0xffff;
const VENDOR_CAPABILITY: u8 = 0x09;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct PciState {
    core: CoreState,
    config_space: Vec<u8>,
    msix: MsixState,
    vectors: Vec<u16>,
}

struct Vectors {
    bells: Vec<Bell>,
    /// The vector of configuration changes, then that of each queue.
    assigned: Vec<AtomicU16>,
    isr: AtomicU8,
}

impl Vectors {
    fn get(&self, source: usize) -> u16 {
        self.assigned
            .get(source)
            .map_or(NO_VECTOR, |vector| vector.load(Ordering::Relaxed))
    }

    fn assign(&self, source: usize, vector: u16) {
        if let Some(assigned) = self.assigned.get(source) {
            let exists = usize::from(vector) < self.bells.len();
            assigned.store(if exists { vector } else { NO_VECTOR }, Ordering::Relaxed);
        }
    }

    fn bell(&self, source: usize) -> Option<&Bell> {
        self.bells.get(usize::from(self.get(source)))
    }

    /// There is no INTx line: a driver without a vector polls.
    fn raise(&self, source: usize, isr_bit: u8) {
        self.isr.fetch_or(isr_bit, Ordering::SeqCst);
        self.bell(source).into_iter().for_each(Bell::ring);
    }
}

impl Notifier for Vectors {
    fn queue_used(&self, queue: usize) {
        self.raise(queue + 1, 1);
    }

    fn config_changed(&self) {
        self.raise(0, 2);
    }

    fn direct_bell(&self, queue: usize) -> Option<Bell> {
        self.bell(queue + 1).cloned()
    }
}

pub struct PciTransport {
    core: Mutex<Core>,
    config_space: Mutex<ConfigSpace>,
    msix: Mutex<Msix>,
    vectors: Arc<Vectors>,
    msix_capability: usize,
    /// The capability through which the BAR can be reached from configuration space.
    window_capability: usize,
}

impl PciTransport {
    pub const BAR_LEN: u64 = 8 * PAGE;

    /// Without an `address`, firmware places the BAR.
    pub fn new(
        parts: Attachment,
        address: Option<u32>,
        router: Arc<dyn MsiRouter>,
        saved: Option<PciState>,
    ) -> io::Result<Self> {
        let profile = parts.device.profile();
        let sources = profile.queue_sizes.len() + 1;
        let vectors = Arc::new(Vectors {
            bells: (0..sources)
                .map(|_| Bell::new())
                .collect::<io::Result<_>>()?,
            assigned: (0..sources).map(|_| NO_VECTOR.into()).collect(),
            isr: 0.into(),
        });
        let mut space = ConfigSpace::new(&identity(profile.device_id));
        space.add_bar(Self::BAR_LEN as u32, address);
        let window_capability = add_virtio_capabilities(&mut space, parts.device.config().len());
        let msix_capability = add_msix_capability(&mut space, sources);

        let saved = saved.map(|saved| {
            space.write(0, &saved.config_space);
            (0..)
                .zip(saved.vectors)
                .for_each(|(source, vector)| vectors.assign(source, vector));
            (saved.core, saved.msix)
        });
        let (core, msix) = saved.unzip();
        let mut msix = Msix::new(vectors.bells.clone(), router, msix);
        msix.set_control(space.get(msix_capability + 2, 2) as u16);
        let doorbell = |base, queue| (base + NOTIFY * PAGE + queue as u64 * NOTIFY_STRIDE, None);
        Ok(Self {
            core: Mutex::new(Core::new(parts, vectors.clone(), doorbell, core)?),
            config_space: Mutex::new(space),
            msix: Mutex::new(msix),
            vectors,
            msix_capability,
            window_capability,
        })
    }

    fn read_common(&self, offset: u64) -> u32 {
        let core = self.core();
        let queue = core.read(Register::QueueSelect);
        match offset {
            CONFIG_VECTOR => self.vectors.get(0).into(),
            QUEUE_COUNT => core.profile.queue_sizes.len() as u32,
            QUEUE_VECTOR => self.vectors.get(queue as usize + 1).into(),
            QUEUE_NOTIFY_OFFSET => queue,
            _ => core_register(offset).map_or(0, |register| core.read(register)),
        }
    }

    fn write_common(&self, offset: u64, value: u32) {
        let mut core = self.core();
        let queue = core.read(Register::QueueSelect) as usize;
        match (offset, core_register(offset)) {
            (CONFIG_VECTOR, _) => self.vectors.assign(0, value as u16),
            (QUEUE_VECTOR, _) => self.vectors.assign(queue + 1, value as u16),
            (_, Some(Register::Status)) if value == 0 => {
                core.write(Register::Status, 0);
                (0..self.vectors.bells.len())
                    .for_each(|source| self.vectors.assign(source, NO_VECTOR));
                self.vectors.isr.store(0, Ordering::SeqCst);
            }
            (_, Some(register)) => core.write(register, value),
            _ => {}
        }
    }

    /// The offset and length in the BAR that an access to configuration space stands for.
    fn windowed(&self, offset: usize, len: usize) -> Option<(u64, usize)> {
        let (space, start) = (lock(&self.config_space), self.window_capability);
        let (target, width) = (space.get(start + 8, 4), space.get(start + 12, 4) as usize);
        (offset == start + 16 && space.get(start + 4, 1) == 0).then_some((target, width.min(len)))
    }
}

fn identity(device_id: u32) -> Identity {
    let class = match device_id {
        VIRTIO_ID_NET => 0x02_0000,
        VIRTIO_ID_BLOCK => 0x01_8000,
        VIRTIO_ID_CONSOLE => 0x07_8000,
        _ => 0xff_0000,
    };
    let device = 0x1040 + device_id as u16;
    Identity {
        vendor: ConfigSpace::RED_HAT,
        device,
        revision: 1,
        class,
        subsystem: 0x1100,
    }
}

/// Returns the offset of the window capability.
fn add_virtio_capabilities(space: &mut ConfigSpace, config_len: usize) -> usize {
    let mut add = |kind: u8, page: u64, len: u64, extra: &[u8]| {
        let place = [(page * PAGE) as u32, len as u32].map(u32::to_le_bytes);
        let head = [16 + extra.len() as u8, kind, 0, 0, 0, 0];
        space.add_capability(
            VENDOR_CAPABILITY,
            &[&head, place.as_flattened(), extra].concat(),
        )
    };
    add(1, COMMON, COMMON_LEN, &[]);
    add(2, NOTIFY, PAGE, &(NOTIFY_STRIDE as u32).to_le_bytes());
    add(3, ISR, 1, &[]);
    if config_len != 0 {
        add(4, DEVICE, PAGE, &[]);
    }
    let window = add(5, 0, 0, &[0; 4]);
    space.allow(window + 4, &[0xff]);
    space.allow(window + 8, &[0xff; 8]);
    window
}

fn add_msix_capability(space: &mut ConfigSpace, vectors: usize) -> usize {
    let places = [MSIX_TABLE, MSIX_PENDING].map(|page| ((page * PAGE) as u32).to_le_bytes());
    let body = [&(vectors as u16 - 1).to_le_bytes(), places.as_flattened()].concat();
    let start = space.add_capability(Msix::CAPABILITY, &body);
    space.allow(start + 2, &Msix::WRITABLE_CONTROL.to_le_bytes());
    start
}

fn core_register(offset: u64) -> Option<Register> {
    Some(match offset {
        0x00 => Register::DeviceFeaturesSelect,
        0x04 => Register::DeviceFeatures,
        0x08 => Register::DriverFeaturesSelect,
        0x0c => Register::DriverFeatures,
        0x14 => Register::Status,
        0x15 => Register::ConfigGeneration,
        0x16 => Register::QueueSelect,
        0x18 => Register::QueueSize,
        0x1c => Register::QueueReady,
        0x20 => Register::QueueDescriptors(0),
        0x24 => Register::QueueDescriptors(1),
        0x28 => Register::QueueAvailable(0),
        0x2c => Register::QueueAvailable(1),
        0x30 => Register::QueueUsed(0),
        0x34 => Register::QueueUsed(1),
        _ => return None,
    })
}

impl Transport for PciTransport {
    fn core(&self) -> MutexGuard<'_, Core> {
        lock(&self.core)
    }

    fn save(&self) -> TransportState {
        TransportState::Pci(PciState {
            core: self.core().save(),
            config_space: lock(&self.config_space).save(),
            msix: lock(&self.msix).save(),
            vectors: (0..self.vectors.bells.len())
                .map(|source| self.vectors.get(source))
                .collect(),
        })
    }
}

impl BusDevice for PciTransport {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let (page, offset) = (offset / PAGE, offset % PAGE);
        match page {
            // Some drivers move a 64-bit field in one access.
            COMMON => (offset..)
                .step_by(4)
                .zip(data.chunks_mut(4))
                .for_each(|(offset, word)| {
                    read_bytes(&self.read_common(offset).to_le_bytes(), 0, word);
                }),
            ISR => read_bytes(&[self.vectors.isr.swap(0, Ordering::SeqCst)], offset, data),
            DEVICE => self.core().read_config(offset, data),
            MSIX_TABLE => lock(&self.msix).read_table(offset, data),
            MSIX_PENDING => lock(&self.msix).read_pending(offset as usize, data),
            _ => {}
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        let (page, offset) = (offset / PAGE, offset % PAGE);
        match page {
            COMMON => (offset..)
                .step_by(4)
                .zip(data.chunks(4))
                .for_each(|(offset, word)| {
                    self.write_common(offset, value_of(word) as u32);
                }),
            DEVICE => self.core().write_config(offset, data),
            NOTIFY => self.core().kick((offset / NOTIFY_STRIDE) as usize),
            MSIX_TABLE => lock(&self.msix).write_table(offset as usize, data),
            _ => {}
        }
    }
}

impl PciFunction for PciTransport {
    fn read_config(&self, offset: usize, data: &mut [u8]) {
        match self.windowed(offset, data.len()) {
            Some((target, len)) => self.read(target, &mut data[..len]),
            None => lock(&self.config_space).read(offset, data),
        }
    }

    fn write_config(&self, offset: usize, data: &[u8]) {
        if let Some((target, len)) = self.windowed(offset, data.len()) {
            return self.write(target, &data[..len]);
        }
        let mut space = lock(&self.config_space);
        let was_bus_master = space.is_bus_master();
        space.write(offset, data);
        lock(&self.msix).set_control(space.get(self.msix_capability + 2, 2) as u16);
        // This is how Linux stops a device before kexec gives its buffers to the next kernel.
        if was_bus_master && !space.is_bus_master() {
            self.core().write(Register::Status, 0);
        }
    }

    fn bar(&self) -> Option<Range<u64>> {
        lock(&self.config_space).bar()
    }

    fn set_mapped(&self, address: Option<u64>) {
        self.core().set_base(address);
    }
}

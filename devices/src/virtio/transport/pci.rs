//! virtio over PCI (virtio 1.2, section 4.1).

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::{
    VIRTIO_ID_BLOCK, VIRTIO_ID_CONSOLE, VIRTIO_ID_INPUT, VIRTIO_ID_NET, VIRTIO_ID_SCSI,
};

use super::core::Register;
use super::pci_interrupt::PciInterrupt;
use super::{Core, CoreState, TransportInputs, component_id};
use crate::bus::{read_bytes, value_of};
use crate::device::Device;
use crate::irq::{LevelIrq, MsiRouter};
use crate::lock;
use crate::pci::{Bar, BarKind, ConfigSpace, Identity, Msix, MsixState, PciFunction};
use crate::state::{State, Versioned};

const RED_HAT: u16 = 0x1af4;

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
const VENDOR_CAPABILITY: u8 = 0x09;

/// The saved state of a [`PciTransport`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct PciState {
    core: CoreState,
    config_space: Vec<u8>,
    msix: MsixState,
    vectors: Vec<u16>,
    #[serde(default)]
    has_intx: bool,
    #[serde(default)]
    isr: u8,
}

impl Versioned for PciState {}

/// What the machine gives to a device on PCI.
pub struct PciResources {
    /// Without an address, the guest or its firmware places the BAR.
    pub bar_address: Option<u64>,
    pub msi: Arc<dyn MsiRouter>,
    pub intx: LevelIrq,
}

/// A virtio device as a PCI function, with all its registers in one BAR.
pub struct PciTransport {
    core: Mutex<Core>,
    config_space: Mutex<ConfigSpace>,
    msix: Mutex<Msix>,
    interrupt: Arc<PciInterrupt>,
    /// The guest has turned bus mastering off, after it had been on.
    released: AtomicBool,
    msix_capability: usize,
    /// The capability through which the BAR can be reached from configuration space.
    window_capability: usize,
}

impl PciTransport {
    pub const BAR_LEN: u64 = 8 * PAGE;

    pub fn new(
        inputs: TransportInputs,
        resources: PciResources,
        saved: Option<PciState>,
    ) -> io::Result<Self> {
        let capabilities = inputs.device.capabilities();
        let sources = capabilities.queue_sizes.len() + 1;
        let (has_intx, isr) = saved
            .as_ref()
            .map_or((true, 0), |saved| (saved.has_intx, saved.isr));
        let intx = has_intx.then_some(resources.intx);
        let interrupt = Arc::new(PciInterrupt::new(sources, intx, isr)?);

        let mut space = ConfigSpace::new(&identity(capabilities.device_id));
        space.add_bar(0, BarKind::Memory32, Self::BAR_LEN);
        if let Some(address) = resources.bar_address {
            space.assign_bar(0, address);
        }
        if has_intx {
            space.add_interrupt_pin();
        }
        let window_capability = add_virtio_capabilities(&mut space, inputs.device.config().len());
        let msix_capability = add_msix_capability(&mut space, sources);

        let saved = saved.map(|saved| {
            space.write(0, &saved.config_space);
            for (source, vector) in saved.vectors.into_iter().enumerate() {
                interrupt.set_vector(source, vector);
            }
            (saved.core, saved.msix)
        });
        let (core, msix) = saved.unzip();
        let mut msix = Msix::new(interrupt.notifiers.clone(), resources.msi, msix);
        msix.set_control(space.get(msix_capability + 2, 2) as u16);
        let notify = |base, queue| (base + NOTIFY * PAGE + queue as u64 * NOTIFY_STRIDE, None);
        Ok(Self {
            core: Mutex::new(Core::new(inputs, interrupt.clone(), notify, core)?),
            config_space: Mutex::new(space),
            msix: Mutex::new(msix),
            interrupt,
            released: false.into(),
            msix_capability,
            window_capability,
        })
    }

    pub(super) fn core(&self) -> MutexGuard<'_, Core> {
        lock(&self.core)
    }

    fn configure_interrupts(&self, space: &ConfigSpace) {
        let mut msix = lock(&self.msix);
        msix.set_control(space.get(self.msix_capability + 2, 2) as u16);
        self.interrupt
            .configure(msix.is_enabled(), space.is_intx_disabled());
    }

    fn read_common(&self, offset: u64) -> u32 {
        let core = self.core();
        let queue = core.read(Register::QueueSelect);
        match offset {
            CONFIG_VECTOR => self.interrupt.vector(0).into(),
            QUEUE_COUNT => core.capabilities.queue_sizes.len() as u32,
            QUEUE_VECTOR => self.interrupt.vector(queue as usize + 1).into(),
            QUEUE_NOTIFY_OFFSET => queue,
            _ => core_register(offset).map_or(0, |register| core.read(register)),
        }
    }

    fn write_common(&self, offset: u64, value: u32) {
        let mut core = self.core();
        let queue = core.read(Register::QueueSelect) as usize;
        match (offset, core_register(offset)) {
            (CONFIG_VECTOR, _) => self.interrupt.set_vector(0, value as u16),
            (QUEUE_VECTOR, _) => self.interrupt.set_vector(queue + 1, value as u16),
            (_, Some(Register::Status)) if value == 0 => self.reset_device(&mut core),
            (_, Some(register)) => core.write(register, value),
            _ => {}
        }
    }

    fn reset_device(&self, core: &mut Core) {
        core.write(Register::Status, 0);
        self.interrupt.reset();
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
        VIRTIO_ID_SCSI => 0x01_0000,
        VIRTIO_ID_CONSOLE => 0x07_8000,
        VIRTIO_ID_INPUT => 0x09_8000,
        _ => 0xff_0000,
    };
    let device = 0x1040 + device_id as u16;
    Identity {
        vendor: RED_HAT,
        device,
        revision: 1,
        class,
        subsystem: Some((RED_HAT, 0x1100)),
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

impl Device for PciTransport {
    fn pause(&self) {
        self.core().pause();
    }

    /// INTx is first raised here, because a restore sets the interrupt controller after the devices.
    fn resume(&self) {
        self.configure_interrupts(&lock(&self.config_space));
        self.core().resume();
    }

    fn flush(&self) -> io::Result<()> {
        self.core().flush()
    }

    fn set_locked(&self, is_locked: bool) -> io::Result<()> {
        self.core().set_locked(is_locked)
    }

    fn is_released(&self) -> bool {
        self.released.load(Ordering::SeqCst)
    }

    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        let core = self.core().save(id, state)?;
        let sources = 0..self.interrupt.notifiers.len();
        let saved = PciState {
            core,
            config_space: lock(&self.config_space).save(),
            msix: lock(&self.msix).save(),
            vectors: sources
                .map(|source| self.interrupt.vector(source))
                .collect(),
            has_intx: self.interrupt.has_intx(),
            isr: self.interrupt.isr(),
        };
        state.put(&component_id(id), &saved);
        Ok(())
    }
}

impl PciFunction for PciTransport {
    fn read_bar(&self, _: usize, offset: u64, data: &mut [u8]) {
        let (page, offset) = (offset / PAGE, offset % PAGE);
        match page {
            // Some drivers move a 64-bit field in one access.
            COMMON => (offset..)
                .step_by(4)
                .zip(data.chunks_mut(4))
                .for_each(|(offset, word)| {
                    read_bytes(&self.read_common(offset).to_le_bytes(), 0, word);
                }),
            ISR => read_bytes(&[self.interrupt.take_isr()], offset, data),
            DEVICE => self.core().read_config(offset, data),
            MSIX_TABLE => lock(&self.msix).read_table(offset, data),
            MSIX_PENDING => lock(&self.msix).read_pending(offset as usize, data),
            _ => {}
        }
    }

    fn write_bar(&self, _: usize, offset: u64, data: &[u8]) {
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

    fn read_config(&self, offset: usize, data: &mut [u8]) {
        if let Some((target, len)) = self.windowed(offset, data.len()) {
            return self.read_bar(0, target, &mut data[..len]);
        }
        let mut space = lock(&self.config_space);
        space.set_interrupt_status(self.interrupt.is_intx_pending());
        space.read(offset, data);
        // The bit follows the ISR register, and is not to be saved beside it.
        space.set_interrupt_status(false);
    }

    fn write_config(&self, offset: usize, data: &[u8]) {
        if let Some((target, len)) = self.windowed(offset, data.len()) {
            return self.write_bar(0, target, &data[..len]);
        }
        let mut space = lock(&self.config_space);
        let was_bus_master = space.is_bus_master();
        space.write(offset, data);
        self.configure_interrupts(&space);
        // This is how Linux stops a device before kexec gives its buffers to the next kernel.
        if was_bus_master && !space.is_bus_master() {
            self.reset_device(&mut self.core());
        }
        if was_bus_master != space.is_bus_master() {
            self.released.store(was_bus_master, Ordering::SeqCst);
        }
    }

    fn bars(&self) -> Vec<Bar> {
        lock(&self.config_space).bars()
    }

    fn bar_mapped(&self, _: usize, address: Option<u64>) {
        self.core().set_base(address);
    }
}

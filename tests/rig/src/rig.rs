//! A device on a bus, and the driver that talks to it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Arc, MutexGuard};

use arbitrary::Arbitrary;
use devices::GuestRam;
use devices::bus::{BusDevice, Buses};
use devices::device::Device;
use devices::irq::{EventNotifier, SharedLine};
use devices::pci::{Ecam, PciAddress, PciFunction, PciRoot, Windows};
use devices::state::{State, restored};
use devices::virtio::transport::{
    self, Core, MmioTransport, PciResources, PciTransport, TransportInputs,
};
use devices::virtio::{DeviceContext, PollWindow, VirtioDevice};
use rustix::fs::{MemfdFlags, memfd_create};
use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestRegionMmap};

use crate::platform::TestPlatform;
use crate::registers::{self, Registers};
use crate::ring::{self, Part, Ring};

/// The guest memory that a virtio-mem device has charge of.
pub(crate) const HOTPLUG: Range<u64> = 64 << 20..80 << 20;
const PCI_WINDOW: Range<u64> = 0xc000_0000..0xd000_0000;
/// Where slot 1 is in the configuration window.
const SLOT: u64 = 1 << 15;

/// The id under which the device is saved.
pub(crate) const ID: &str = "device";

/// Makes a device, new or from its saved state.
pub type Recipe =
    Box<dyn Fn(Arc<DeviceContext>, &mut Option<State>) -> io::Result<Box<dyn VirtioDevice>>>;

/// Guest memory that no hypervisor knows of.
pub fn ram(regions: &[Range<u64>]) -> GuestRam {
    let map = |region: &Range<u64>| {
        let mapping = MmapRegionBuilder::new((region.end - region.start) as usize)
            .with_mmap_prot(libc::PROT_READ | libc::PROT_WRITE)
            .with_mmap_flags(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        GuestRegionMmap::new(mapping.build().unwrap(), GuestAddress(region.start)).unwrap()
    };
    GuestRam::from_regions(regions.iter().map(map).collect()).unwrap()
}

/// The transport that the device is behind.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Wiring {
    Mmio,
    Pci,
}

enum Plugged {
    Mmio(Arc<MmioTransport>),
    Pci {
        transport: Arc<PciTransport>,
        ecam: Ecam,
        /// Kept so that BARs have somewhere to go.
        _buses: Buses,
    },
}

/// One real virtio device, with guest memory and a driver for it.
pub struct Rig {
    recipe: Recipe,
    wiring: Wiring,
    plugged: Option<Plugged>,
    platform: Arc<TestPlatform>,
    pub(crate) ram: Arc<GuestRam>,
    pub(crate) rings: Vec<Ring>,
    /// The driver has kept to the rules since the last reset, so the device must too.
    pub is_honest: bool,
}

impl Rig {
    /// The device comes out running, with every feature that it offers.
    pub fn new(wiring: Wiring, recipe: Recipe) -> Self {
        Self::on(ram(&[0..ring::RAM_LEN, HOTPLUG]), wiring, recipe)
    }

    /// The same, on memory that a vhost-user back end can map.
    pub fn with_shared_memory(wiring: Wiring, recipe: Recipe) -> Self {
        let file = File::from(memfd_create(c"guest", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(ring::RAM_LEN).unwrap();
        let mapping = MmapRegionBuilder::new(ring::RAM_LEN as usize)
            .with_file_offset(FileOffset::new(file, 0))
            .with_mmap_prot(libc::PROT_READ | libc::PROT_WRITE)
            .with_mmap_flags(libc::MAP_SHARED);
        let region = GuestRegionMmap::new(mapping.build().unwrap(), GuestAddress(0)).unwrap();
        Self::on(
            GuestRam::from_regions(vec![region]).unwrap(),
            wiring,
            recipe,
        )
    }

    fn on(ram: GuestRam, wiring: Wiring, recipe: Recipe) -> Self {
        let mut rig = Self {
            recipe,
            wiring,
            plugged: None,
            platform: Arc::default(),
            ram: Arc::new(ram),
            rings: Vec::new(),
            is_honest: true,
        };
        rig.plugged = Some(rig.plug(None).unwrap());
        rig.resume();
        rig.initialise(u64::MAX);
        rig
    }

    fn plug(&self, mut saved: Option<State>) -> io::Result<Plugged> {
        let (platform, id) = (&self.platform, transport::component_id(ID));
        let (context, threads) =
            DeviceContext::new(ID.into(), platform.clone(), PollWindow::default());
        let inputs = TransportInputs {
            device: (self.recipe)(context.clone(), &mut saved)?,
            context,
            ram: self.ram.clone(),
            io_events: platform.clone(),
        };
        platform.start_threads(&threads);
        if let Wiring::Mmio = self.wiring {
            let transport =
                MmioTransport::new(inputs, 0, EventNotifier::new()?, restored(&mut saved, &id)?)?;
            return Ok(Plugged::Mmio(Arc::new(transport)));
        }
        let resources = PciResources {
            bar_address: Some(PCI_WINDOW.start),
            msi: platform.clone(),
            intx: SharedLine::new(|_| ()).connect(),
        };
        let transport = Arc::new(PciTransport::new(
            inputs,
            resources,
            restored(&mut saved, &id)?,
        )?);
        let (buses, windows) = (
            Buses::default(),
            Windows {
                io: 0..0,
                memory32: PCI_WINDOW,
                memory64: 0..0,
            },
        );
        let root = PciRoot::new(&buses, windows);
        root.add(PciAddress::on_root_bus(1, 0), transport.clone())?;
        Ok(Plugged::Pci {
            transport,
            ecam: Ecam(Arc::new(root)),
            _buses: buses,
        })
    }

    fn device(&self) -> &dyn Device {
        match self.plugged() {
            Plugged::Mmio(transport) => &**transport,
            Plugged::Pci { transport, .. } => &**transport,
        }
    }

    fn core(&self) -> MutexGuard<'_, Core> {
        transport::core_of(self.device()).expect("it is a virtio device")
    }

    fn plugged(&self) -> &Plugged {
        self.plugged.as_ref().expect("the device is plugged in")
    }

    fn layout(&self) -> &'static Registers {
        match self.wiring {
            Wiring::Mmio => &registers::MMIO,
            Wiring::Pci => &registers::PCI,
        }
    }

    /// Resets the device, and sets it up with those of its features that are in `wanted`.
    pub fn initialise(&mut self, wanted: u64) {
        self.reset();
        self.set_up(wanted);
    }

    pub fn reset(&self) {
        self.set(self.layout().status, 0);
    }

    /// The first thing that a driver does after its reset.
    pub fn acknowledge(&self) {
        self.set(self.layout().status, VIRTIO_CONFIG_S_ACKNOWLEDGE);
    }

    /// What a driver does after its reset.
    pub fn set_up(&mut self, wanted: u64) {
        let at = self.layout();
        let mut features = 0;
        for half in 0..2 {
            self.set(at.device_features_select, half);
            let wanted = ((wanted | 1 << VIRTIO_F_VERSION_1) >> (32 * half)) as u32;
            let accepted = self.get(at.device_features) & wanted;
            self.set(at.driver_features_select, half);
            self.set(at.driver_features, accepted);
            features |= u64::from(accepted) << (32 * half);
        }
        let known = VIRTIO_CONFIG_S_ACKNOWLEDGE | VIRTIO_CONFIG_S_DRIVER;
        self.set(at.status, known | VIRTIO_CONFIG_S_FEATURES_OK);
        let has_event_index = features & 1 << VIRTIO_RING_F_EVENT_IDX != 0;
        let queues = self.core().counters().len() as u64;
        assert!(queues <= ring::MAX_QUEUES);
        self.rings = (0..queues)
            .map(|queue| Ring::new(self.ram.clone(), queue, has_event_index))
            .collect();
        for (queue, ring) in (0..).zip(&self.rings) {
            self.set(at.queue_select, queue);
            self.set(at.queue_size, ring::SIZE.into());
            for (register, address) in at.queue_addresses.into_iter().zip(ring.addresses()) {
                self.set(register, address as u32);
            }
            self.set(at.queue_ready, 1);
        }
        self.set(at.status, VIRTIO_CONFIG_S_DRIVER_OK);
        self.is_honest = true;
    }

    pub fn needs_reset(&self) -> bool {
        self.get(self.layout().status) & VIRTIO_CONFIG_S_NEEDS_RESET != 0
    }

    /// Why the device has interrupted: 1 for a queue, and 2 for its configuration. On PCI, reading
    /// this clears it.
    pub fn interrupt_status(&self) -> u8 {
        self.get(self.layout().interrupt_status) as u8
    }

    fn get(&self, register: u64) -> u32 {
        let mut word = [0; 4];
        self.read(register, &mut word);
        u32::from_le_bytes(word)
    }

    fn set(&self, register: u64, value: u32) {
        self.write(register, &value.to_le_bytes());
    }

    pub(crate) fn read(&self, offset: u64, data: &mut [u8]) {
        match self.plugged() {
            Plugged::Mmio(transport) => transport.read(offset, data),
            Plugged::Pci { transport, .. } => transport.read_bar(0, offset, data),
        }
    }

    pub(crate) fn write(&self, offset: u64, data: &[u8]) {
        match self.plugged() {
            Plugged::Mmio(transport) => transport.write(offset, data),
            Plugged::Pci { transport, .. } => transport.write_bar(0, offset, data),
        }
    }

    /// Reads into `data`, or writes it. An MMIO device has no such space.
    pub fn access_pci_config(&self, offset: u8, data: &mut [u8], is_write: bool) {
        match self.plugged() {
            Plugged::Pci { ecam, .. } if is_write => ecam.write(SLOT + u64::from(offset), data),
            Plugged::Pci { ecam, .. } => ecam.read(SLOT + u64::from(offset), data),
            Plugged::Mmio(_) => {}
        }
    }

    /// Gives the device a request, if the queue has room for it.
    pub fn offer(&mut self, queue: usize, parts: &[Part<'_>]) -> bool {
        let head = self.rings[queue].chain(parts);
        head.inspect(|head| self.announce(queue, *head)).is_some()
    }

    pub(crate) fn announce(&mut self, queue: usize, head: u16) {
        if self.rings[queue].announce(head) {
            let at = self.layout();
            self.set(at.notify + queue as u64 * at.notify_stride, queue as u32);
        }
    }

    /// The answer to the next request that the device has finished.
    pub fn take(&mut self, queue: usize) -> Option<Vec<u8>> {
        match self.rings[queue].take()? {
            Err(offence) if self.is_honest => panic!("the device broke queue {queue}: {offence}"),
            answer => answer.ok(),
        }
    }

    /// Returns once the device has done all that it can.
    pub fn settle(&self) {
        self.pause();
        self.resume();
    }

    pub fn pause(&self) {
        self.device().pause();
    }

    pub fn resume(&self) {
        self.device().resume();
    }

    pub fn with_device<D: VirtioDevice, R>(&self, job: impl FnOnce(&mut D) -> R) -> R {
        let mut core = self.core();
        job(core.device().expect("the device is of that kind"))
    }

    /// Pauses the device, and encodes its state as a snapshot does.
    pub fn save(&self) -> Vec<u8> {
        self.pause();
        let (mut state, mut bytes) = (State::default(), Vec::new());
        self.device().save(ID, &mut state).unwrap();
        ciborium::into_writer(&state, &mut bytes).unwrap();
        bytes
    }

    /// Replaces the device by a paused one in the state `saved`, or else by a new one.
    pub fn restore(&mut self, saved: &[u8]) -> io::Result<()> {
        self.unplug();
        let restored = ciborium::from_reader(saved)
            .map_err(io::Error::other)
            .and_then(|state| self.plug(Some(state)));
        let (plugged, outcome) = match restored {
            Ok(plugged) => (plugged, Ok(())),
            Err(error) => {
                self.unplug();
                (self.plug(None).unwrap(), Err(error))
            }
        };
        self.plugged = Some(plugged);
        outcome
    }

    fn unplug(&mut self) {
        self.plugged = None;
        self.platform.join_threads();
    }

    /// All that the driver can see of the device: its registers, and the rings.
    pub fn appearance(&self) -> Vec<u8> {
        let mut seen = vec![0; ring::RINGS_END as usize];
        self.ram.read_slice(&mut seen, GuestAddress(0)).unwrap();
        for offset in self.layout().steady.iter().cloned().flatten() {
            let mut byte = [0];
            self.read(offset, &mut byte);
            seen.extend(byte);
        }
        for offset in (0..=u8::MAX).step_by(4) {
            let mut word = [0; 4];
            self.access_pci_config(offset, &mut word, false);
            seen.extend(word);
        }
        seen
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.unplug();
        }
    }
}

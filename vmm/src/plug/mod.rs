//! Turns the configuration into virtio devices on a bus. Each file here knows one kind.

mod console;
mod drive;
mod memory;
mod net;
mod vsock;

use std::sync::Arc;

use devices::bus::Bus;
use devices::disk::BootRecord;
use devices::pci::PciRoot;
use devices::virtio::rng::Rng;
use devices::virtio::transport::{
    Attachment, MmioTransport, PciTransport, Transport, TransportState,
};
use devices::virtio::{DeviceState, Link, PollWindow, VirtioDevice};
use serde::{Deserialize, Serialize};
use spec::VmConfig;

pub use drive::open_image;

use crate::arch::{self, Layout};
use crate::error::{Context, Error, Result, ensure};
use crate::host::{Access, Host};
use crate::irq::Interrupts;
use crate::machine::Parts;
use crate::memory::Memory;

pub const BALLOON: &str = "balloon";
pub const CONSOLE: &str = "console";
pub const MEMORY_HOTPLUG: &str = "mem";
pub const VSOCK: &str = "vsock";

pub fn drive_name(id: &str) -> String {
    format!("block:{id}")
}

pub fn net_name(id: &str) -> String {
    format!("net:{id}")
}

pub fn pmem_name(id: &str) -> String {
    format!("pmem:{id}")
}

/// The parts of a machine that devices are plugged into.
pub struct Site<'a> {
    pub layout: &'a Layout,
    pub memory: &'a Arc<Memory>,
    pub bus: &'a Bus,
    pub pci: Option<Arc<PciRoot>>,
    pub interrupts: &'a Arc<Interrupts>,
    pub poll_window: &'a PollWindow,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Place {
    Mmio { base: u64, pin: u32 },
    Pci { slot: u8 },
}

pub struct Device {
    pub name: String,
    pub place: Place,
    pub transport: Arc<dyn Transport>,
    /// Of a drive that firmware is to boot from.
    pub boot_record: Option<BootRecord>,
}

#[derive(Serialize, Deserialize)]
pub struct SavedDevice {
    name: String,
    place: Place,
    transport: TransportState,
    device: DeviceState,
}

impl Device {
    pub fn save(&self) -> Result<SavedDevice> {
        let device = self
            .transport
            .core()
            .save_device()
            .context(format_args!("cannot save {}", self.name))?;
        Ok(SavedDevice {
            name: self.name.clone(),
            place: self.place,
            transport: self.transport.save(),
            device,
        })
    }
}

#[derive(Default)]
pub struct Devices(Vec<Device>);

impl Devices {
    pub fn iter(&self) -> std::slice::Iter<'_, Device> {
        self.0.iter()
    }

    pub fn get(&self, name: &str) -> Result<&Device> {
        self.iter()
            .find(|device| device.name == name)
            .context(format_args!("the VM has no device {name}"))
    }

    pub fn with<D: VirtioDevice, R>(&self, name: &str, job: impl FnOnce(&mut D) -> R) -> Result<R> {
        let mut core = self.get(name)?.transport.core();
        core.device()
            .map(job)
            .context(format_args!("{name} is not of a kind that can do this"))
    }
}

/// The saved state of a device, which must be of the given kind.
macro_rules! saved_as {
    ($kind:ident, $saved:expr) => {
        match $saved {
            None => None,
            Some(devices::virtio::DeviceState::$kind(state)) => Some(state),
            Some(_) => return Err($crate::Error::new("its saved state is of another kind")),
        }
    };
}
use saved_as;

struct Plugboard<'a, 'p> {
    parts: &'a mut Parts<'p>,
    site: Site<'a>,
    saved: Option<std::vec::IntoIter<SavedDevice>>,
    devices: Devices,
}

/// The order decides the guest's names for its devices, and is part of the snapshot format.
pub fn all(
    parts: &mut Parts<'_>,
    site: Site<'_>,
    saved: Option<Vec<SavedDevice>>,
) -> Result<Devices> {
    let config = parts.config;
    let mut board = Plugboard {
        parts,
        site,
        saved: saved.map(Vec::into_iter),
        devices: Devices::default(),
    };
    drive::plug(&mut board)?;
    net::plug(&mut board)?;
    vsock::plug(&mut board)?;
    console::plug(&mut board)?;
    if let Some(entropy) = &config.entropy {
        board.add("rng".into(), |_, link, _| Ok(Rng::new(link, entropy)?))?;
    }
    memory::plug(&mut board)?;
    Ok(board.devices)
}

/// Opens whatever `new` names and `old` did not, so that a mistake shows at once.
pub fn check(host: &mut Host, old: &VmConfig, new: &VmConfig) -> Result<()> {
    fn added<'a, T: PartialEq>(old: &'a [T], new: &'a [T]) -> impl Iterator<Item = &'a T> {
        new.iter().filter(|item| !old.contains(item))
    }
    for boot in added(old.boot_source.as_slice(), new.boot_source.as_slice()) {
        for path in [
            &boot.kernel_image_path,
            &boot.initrd_path,
            &boot.firmware_path,
        ]
        .into_iter()
        .flatten()
        {
            host.open(path, Access::Read).context("boot-source")?;
        }
    }
    for drive in added(&old.drives, &new.drives).filter(|drive| drive.socket.is_none()) {
        open_image(host, drive).context(drive_name(&drive.drive_id))?;
    }
    for pmem in added(&old.pmem, &new.pmem) {
        memory::open_pmem(host, pmem).context(pmem_name(&pmem.id))?;
    }
    for interface in added(&old.network_interfaces, &new.network_interfaces) {
        net::open_taps(host, interface).context(net_name(&interface.iface_id))?;
    }
    for vsock in added(old.vsock.as_slice(), new.vsock.as_slice()) {
        host.listen(&vsock.uds_path).context(VSOCK)?;
    }
    for ports in added(old.console.as_slice(), new.console.as_slice()) {
        console::open_ports(host, ports).context(CONSOLE)?;
    }
    for path in added(old.serial.as_slice(), new.serial.as_slice())
        .flat_map(|serial| &serial.serial_out_path)
    {
        host.open_output(path).context("serial")?;
    }
    Ok(())
}

impl Plugboard<'_, '_> {
    fn add<D: VirtioDevice>(
        &mut self,
        name: String,
        make: impl FnOnce(&mut Self, Arc<Link>, Option<DeviceState>) -> Result<D>,
    ) -> Result<&mut Device> {
        let (saved, state) = match &mut self.saved {
            Some(saved) => {
                let saved = saved.next().filter(|saved| saved.name == name);
                let saved = saved.context(format_args!("the snapshot has no state for {name}"))?;
                (Some((saved.place, saved.transport)), Some(saved.device))
            }
            None => (None, None),
        };
        let link = Link::new(
            name.clone(),
            self.parts.reporter.clone(),
            self.site.poll_window.clone(),
        );
        let attachment = Attachment {
            device: Box::new(make(self, link.clone(), state).context(&name)?),
            link,
            ram: self.site.memory.ram.clone(),
            doorbells: self.site.interrupts.clone(),
        };
        let (place, transport) = match self.site.pci.clone() {
            Some(root) => self.attach_pci(&root, attachment, saved),
            None => self.attach_mmio(attachment, saved),
        }
        .context(&name)?;
        Ok(self.devices.0.push_mut(Device {
            name,
            place,
            transport,
            boot_record: None,
        }))
    }

    fn attach_pci(
        &self,
        root: &PciRoot,
        attachment: Attachment,
        saved: Option<(Place, TransportState)>,
    ) -> Result<(Place, Arc<dyn Transport>)> {
        let (saved_place, state) = match saved {
            Some((place, TransportState::Pci(state))) => (Some(place), Some(state)),
            Some(_) => return Err(Error::new("its saved state is not for PCI")),
            None => (None, None),
        };
        let bar = self
            .site
            .layout
            .firmware
            .is_none()
            .then(|| arch::pci_bar(self.devices.0.len()));
        let transport = Arc::new(PciTransport::new(
            attachment,
            bar,
            self.site.interrupts.clone(),
            state,
        )?);
        let place = Place::Pci {
            slot: root.add(transport.clone())?,
        };
        ensure!(
            saved_place.is_none_or(|saved| saved == place),
            "it was saved in another PCI slot"
        );
        Ok((place, transport))
    }

    fn attach_mmio(
        &self,
        attachment: Attachment,
        saved: Option<(Place, TransportState)>,
    ) -> Result<(Place, Arc<dyn Transport>)> {
        let ((base, pin), state) = match saved {
            Some((Place::Mmio { base, pin }, TransportState::Mmio(state))) => {
                ((base, pin), Some(state))
            }
            Some(_) => return Err(Error::new("its saved state is not for MMIO")),
            None => (arch::mmio_place(self.devices.0.len())?, None),
        };
        let transport = Arc::new(MmioTransport::new(
            attachment,
            base,
            self.site.interrupts.line(pin)?,
            state,
        )?);
        self.site.bus.insert(
            base..base.saturating_add(MmioTransport::LEN),
            transport.clone(),
        )?;
        Ok((Place::Mmio { base, pin }, transport))
    }
}

//! What the VMM has given the guest: its command line, memory and devices.

use alloc::string::String;
use alloc::vec::Vec;
use core::ops::Range;

use virtio_drivers::transport::pci::bus::{Command, DeviceFunction, HeaderType, MmioCam, PciRoot};
use virtio_drivers::transport::pci::{PciTransport, virtio_device_type};
use virtio_drivers::transport::{DeviceType, SomeTransport};

use crate::sys::{self, Physical, peek};

pub const PCI_CONFIGURATION: u64 = 0xe000_0000;
const MMIO_DEVICE_ID: u64 = 8;

/// Offsets in PVH's `hvm_start_info`.
const COMMAND_LINE: u64 = 24;
const MEMORY_MAP: u64 = 40;
const MEMORY_MAP_LEN: u64 = 48;
const MEMORY_MAP_ENTRY_LEN: u64 = 24;
const RAM: u32 = 1;

/// A device on either PCI or MMIO.
pub type Transport = SomeTransport<'static>;

/// Where a virtio device is.
#[derive(Clone, Copy)]
pub enum Place {
    Mmio(u64),
    Pci(DeviceFunction),
}

/// What the VMM has told the guest at boot.
pub struct Machine {
    pub command_line: String,
    start_info: u64,
}

impl Machine {
    pub fn new(start_info: u64) -> Self {
        let bytes = (peek::<u64>(start_info + COMMAND_LINE)..).map(peek::<u8>);
        Self {
            command_line: bytes
                .take_while(|&byte| byte != 0)
                .map(char::from)
                .collect(),
            start_info,
        }
    }

    pub fn ram(&self) -> impl Iterator<Item = Range<u64>> {
        let map = peek::<u64>(self.start_info + MEMORY_MAP);
        let entries = (0..peek::<u32>(self.start_info + MEMORY_MAP_LEN))
            .map(move |index| map + u64::from(index) * MEMORY_MAP_ENTRY_LEN);
        entries
            .filter(|entry| peek::<u32>(entry + 16) == RAM)
            .map(|entry| peek(entry)..peek::<u64>(entry) + peek::<u64>(entry + 8))
    }

    /// The MMIO devices on the command line; if there are none, those on the PCI buses.
    pub fn devices(&self) -> Vec<(DeviceType, Place)> {
        let announced = self.command_line.split_whitespace().filter_map(|word| {
            let (_, rest) = word
                .strip_prefix("virtio_mmio.device=")?
                .split_once("@0x")?;
            let address = u64::from_str_radix(rest.split(':').next()?, 16).ok()?;
            Some((
                peek::<u32>(address + MMIO_DEVICE_ID).try_into().ok()?,
                Place::Mmio(address),
            ))
        });
        let mut devices: Vec<_> = announced.collect();
        if devices.is_empty() {
            let root = self.pci();
            let root_ports = root
                .enumerate_bus(0)
                .filter(|(_, info)| info.header_type == HeaderType::PciPciBridge);
            let buses = 0..=root_ports.count() as u8;
            let functions = buses.flat_map(|bus| root.enumerate_bus(bus));
            devices.extend(functions.filter_map(|(function, info)| {
                Some((virtio_device_type(&info)?, Place::Pci(function)))
            }));
        }
        devices
    }

    /// Where the device with this index among those of its kind is.
    pub fn find(&self, kind: DeviceType, index: usize) -> Place {
        let found = self
            .devices()
            .into_iter()
            .filter(|(found, _)| *found == kind)
            .nth(index);
        found
            .unwrap_or_else(|| panic!("there is no {kind:?} device {index}"))
            .1
    }

    /// A transport to that device. Dropping it resets the device.
    pub fn open(&self, kind: DeviceType, index: usize) -> Transport {
        match self.find(kind, index) {
            Place::Mmio(address) => sys::mmio_transport(address)
                .expect("a virtio-mmio header")
                .into(),
            Place::Pci(function) => {
                let mut bus = self.pci();
                bus.set_command(function, Command::MEMORY_SPACE | Command::BUS_MASTER);
                PciTransport::new::<Physical, _>(&mut bus, function)
                    .expect("virtio-pci capabilities")
                    .into()
            }
        }
    }

    /// A configuration window that is elsewhere, as with root ports or another VMM, can be named
    /// with `ecam=0xADDRESS`.
    pub fn pci(&self) -> PciRoot<MmioCam<'static>> {
        let named = self
            .command_line
            .split_whitespace()
            .find_map(|word| u64::from_str_radix(word.strip_prefix("ecam=0x")?, 16).ok());
        PciRoot::new(sys::pci_configuration(named.unwrap_or(PCI_CONFIGURATION)))
    }
}

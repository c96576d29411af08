//! Where each device is plugged in. It outlasts a reboot and is saved, so a device keeps its
//! address, and with it its name in the guest.

use std::collections::BTreeMap;
use std::ops::Range;

use devices::pci::PciAddress;
use devices::q35::LpcBridge;
use devices::state::Versioned;
use serde::{Deserialize, Serialize};
use spec::{PciLayout, VmConfig};

use crate::arch;
use crate::error::{Context, ErrorKind, Result};

/// libvirt starts its root ports here.
const FIRST_ROOT_PORT_SLOT: u8 = 2;

/// The room for hotplug that a VM has unless it asks for more. The guest must be told of each place
/// when it boots, and each costs it a little time.
const SPARE_SLOTS: usize = 4;

/// Where the guest finds a device.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum DeviceAddress {
    Mmio {
        base: u64,
        pin: u32,
    },
    /// Its INTx pin follows from the slot.
    Pci(PciAddress),
}

/// The bus that a VM's devices are on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Bus {
    Mmio {
        only_pic: bool,
    },
    Pci {
        capacity: u8,
        #[serde(default)]
        layout: PciLayout,
        /// Under UEFI, the last slot is taken.
        #[serde(default)]
        has_lpc_bridge: bool,
    },
}

/// The slots of the root bus that devices can have. The host bridge has slot 0.
fn root_bus_slots(has_lpc_bridge: bool) -> Range<u8> {
    match has_lpc_bridge {
        true => 1..LpcBridge::ADDRESS.slot,
        false => 1..PciAddress::SLOTS,
    }
}

/// The address of each device by its id, and the allocator of new ones.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Topology {
    bus: Bus,
    devices: BTreeMap<String, DeviceAddress>,
}

impl Versioned for Topology {}

impl Topology {
    /// An empty bus, with room for the devices of `config`.
    pub fn new(config: &VmConfig, pci: bool) -> Self {
        let bus = if pci {
            let (count, has_lpc_bridge) = (config.device_count(), config.uefi().is_some());
            let (layout, direct) = (
                config.machine.pci_layout,
                root_bus_slots(has_lpc_bridge).len(),
            );
            // Root ports are not worth having just for the spare slots.
            let most = if count <= direct && layout == PciLayout::RootBus {
                direct
            } else {
                spec::limits::DEVICES
            };
            let default = (count + SPARE_SLOTS).min(most) as u8;
            Bus::Pci {
                capacity: config.machine.max_device_count.unwrap_or(default),
                layout,
                has_lpc_bridge,
            }
        } else {
            Bus::Mmio {
                only_pic: arch::disables_io_apic(config),
            }
        };
        Self {
            bus,
            devices: BTreeMap::new(),
        }
    }

    pub fn is_pci(&self) -> bool {
        matches!(self.bus, Bus::Pci { .. })
    }

    /// The address that the device has, or else the first that is free.
    pub fn allocate(&mut self, id: &str) -> Result<DeviceAddress> {
        if let Some(address) = self.devices.get(id) {
            return Ok(*address);
        }
        let all = self.addresses();
        let full = match self.bus {
            Bus::Mmio { .. } => "MMIO devices; --enable-pci allows more",
            Bus::Pci { .. } => "devices; start it with a higher max_device_count",
        };
        let is_free = |address: &&DeviceAddress| self.devices.values().all(|used| used != *address);
        let address = all.iter().find(is_free).context_as(
            ErrorKind::Unsupported,
            format_args!("this VM has at most {} {full}", all.len()),
        )?;
        Ok(*self.devices.entry(id.into()).or_insert(*address))
    }

    /// Records an address that was chosen before there was a topology to save.
    pub fn assign(&mut self, id: &str, address: DeviceAddress) {
        self.devices.insert(id.into(), address);
    }

    pub fn release(&mut self, id: &str) {
        self.devices.remove(id);
    }

    /// Every place for a PCI device, in the order of use.
    ///
    /// Devices go on the root bus while it has room for all. Beyond that, its last slots each hold
    /// eight root ports, with a place behind each. The other layout has only root ports.
    pub fn pci_slots(&self) -> Vec<PciAddress> {
        let Bus::Pci {
            capacity,
            layout,
            has_lpc_bridge,
        } = self.bus
        else {
            return Vec::new();
        };
        let capacity = usize::from(capacity).min(spec::limits::DEVICES);
        let gained_per_slot = usize::from(PciAddress::FUNCTIONS) - 1;
        let slots = root_bus_slots(has_lpc_bridge);
        let port_slots = (capacity.saturating_sub(slots.len())).div_ceil(gained_per_slot);
        let first_port_slot = slots.end - port_slots as u8;
        let (direct, with_ports) = match layout {
            PciLayout::RootBus => (slots.start..first_port_slot, first_port_slot..slots.end),
            PciLayout::RootPorts => (0..0, FIRST_ROOT_PORT_SLOT..slots.end),
        };
        let direct = direct.map(|slot| PciAddress::on_root_bus(slot, 0));
        let behind_ports = with_ports.flat_map(|slot| {
            let port = move |function| PciAddress::on_root_bus(slot, function);
            (0..PciAddress::FUNCTIONS)
                .map(port)
                .map(PciAddress::downstream)
        });
        direct.chain(behind_ports).take(capacity).collect()
    }

    pub fn root_ports(&self) -> Vec<PciAddress> {
        let slots = self.pci_slots().into_iter();
        slots
            .filter(|slot| slot.behind_root_port)
            .map(PciAddress::upstream)
            .collect()
    }

    fn addresses(&self) -> Vec<DeviceAddress> {
        match self.bus {
            Bus::Mmio { only_pic } => (arch::mmio_slots(only_pic).into_iter())
                .map(|(base, pin)| DeviceAddress::Mmio { base, pin })
                .collect(),
            Bus::Pci { .. } => self
                .pci_slots()
                .into_iter()
                .map(DeviceAddress::Pci)
                .collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn pci(capacity: u8) -> Topology {
        Topology {
            bus: Bus::Pci {
                capacity,
                layout: PciLayout::RootBus,
                has_lpc_bridge: false,
            },
            devices: BTreeMap::new(),
        }
    }

    #[test]
    fn a_device_keeps_its_address_and_a_freed_one_is_used_again() {
        let (mut topology, slot) = (pci(3), |slot| {
            DeviceAddress::Pci(PciAddress::on_root_bus(slot, 0))
        });
        assert_eq!(
            ["a", "b"].map(|id| topology.allocate(id).unwrap()),
            [1, 2].map(slot)
        );
        topology.release("a");
        assert_eq!(
            ["b", "c", "d"].map(|id| topology.allocate(id).unwrap()),
            [2, 1, 3].map(slot)
        );
        assert_eq!(
            topology.allocate("e").unwrap_err().kind(),
            ErrorKind::Unsupported
        );
    }

    #[test]
    fn every_capacity_has_that_many_places_and_no_port_shares_one() {
        for capacity in 0..=spec::limits::DEVICES {
            let topology = pci(capacity as u8);
            let places =
                BTreeSet::from_iter(topology.pci_slots().into_iter().map(PciAddress::upstream));
            assert_eq!(places.len(), capacity);
            assert_eq!(topology.root_ports().is_empty(), capacity <= 31);
        }
    }
}

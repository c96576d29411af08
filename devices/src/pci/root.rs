//! The root complex: it carries configuration accesses, and keeps BARs mapped where the guest wants.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use super::config::HEADER_TYPE;
use super::{Bar, BarKind, ConfigSpace, Identity, PciAddress};
use crate::bus::{Bus, BusDevice, Buses};
use crate::lock;

const MULTIFUNCTION: u8 = 0x80;

/// A device on a PCI bus.
pub trait PciFunction: Send + Sync {
    fn read_config(&self, offset: usize, data: &mut [u8]);
    fn write_config(&self, offset: usize, data: &[u8]);

    /// Where the guest wants the BARs.
    fn bars(&self) -> Vec<Bar> {
        Vec::new()
    }

    /// `offset` is inside the BAR, and `data` arrives zeroed.
    fn read_bar(&self, _index: usize, _offset: u64, _data: &mut [u8]) {}

    fn write_bar(&self, _index: usize, _offset: u64, _data: &[u8]) {}

    /// Hears where a BAR really is, so that it can move ioeventfds or memory slots with it.
    fn bar_mapped(&self, _index: usize, _address: Option<u64>) {}

    /// If it is a bridge, the number that the guest has given to the bus behind it.
    fn secondary_bus(&self) -> Option<u8> {
        None
    }
}

/// The addresses at which BARs answer. Anywhere else, a BAR could hide another device.
pub struct Windows {
    pub io: Range<u64>,
    pub memory32: Range<u64>,
    pub memory64: Range<u64>,
}

impl Windows {
    fn hold(&self, bar: &Bar) -> bool {
        let inside = |window: &Range<u64>| {
            window.start <= bar.addresses.start && bar.addresses.end <= window.end
        };
        match bar.kind {
            BarKind::Io => inside(&self.io),
            _ => inside(&self.memory32) || inside(&self.memory64),
        }
    }
}

/// One BAR of a function, as a device on a bus.
struct BarRegion(Arc<dyn PciFunction>, usize);

impl BusDevice for BarRegion {
    fn read(&self, offset: u64, data: &mut [u8]) {
        self.0.read_bar(self.1, offset, data);
    }

    fn write(&self, offset: u64, data: &[u8]) {
        self.0.write_bar(self.1, offset, data);
    }
}

struct Plugged {
    function: Arc<dyn PciFunction>,
    /// The BARs as the function last gave them.
    wanted: Vec<Bar>,
    mapped: Vec<Bar>,
}

/// The root complex, which holds every function of the VM.
pub struct PciRoot {
    functions: Mutex<BTreeMap<PciAddress, Plugged>>,
    windows: Windows,
    /// Weak, because the buses hold the configuration mechanisms, and those hold this.
    ports: Weak<Bus>,
    memory: Weak<Bus>,
}

impl PciRoot {
    /// It is empty. A guest expects a host bridge in slot 0.
    pub fn new(buses: &Buses, windows: Windows) -> Self {
        Self {
            functions: Mutex::default(),
            windows,
            ports: Arc::downgrade(&buses.ports),
            memory: Arc::downgrade(&buses.memory),
        }
    }

    pub fn add(&self, address: PciAddress, function: Arc<dyn PciFunction>) -> io::Result<()> {
        let mut functions = lock(&self.functions);
        let has_port = || {
            let port = functions.get(&address.upstream());
            port.is_some_and(|port| port.function.secondary_bus().is_some())
        };
        let exists = address.slot < PciAddress::SLOTS
            && address.function < PciAddress::FUNCTIONS
            && (!address.behind_root_port || has_port());
        if !exists || functions.contains_key(&address) {
            let message = format!("there is no free place at the PCI address {address}");
            return Err(io::Error::other(message));
        }
        let plugged = Plugged {
            wanted: function.bars(),
            mapped: Vec::new(),
            function,
        };
        functions.insert(address, plugged);
        self.map_bars(&mut functions);
        Ok(())
    }

    /// A vCPU that is in the middle of an access still has the function until it is done.
    pub fn remove(&self, address: PciAddress) {
        let mut functions = lock(&self.functions);
        if let Some(plugged) = functions.get_mut(&address) {
            plugged.wanted.clear();
            self.map_bars(&mut functions);
            functions.remove(&address);
        }
    }

    /// `target` holds the bus, slot and function numbers.
    pub(super) fn read(&self, target: u16, offset: usize, data: &mut [u8]) {
        let Some((address, function)) = self.find(target) else {
            return data.fill(0xff);
        };
        function.read_config(offset, data);
        // The guest looks for functions 1 to 7 only if function 0 says that there are some.
        if let Some(header_type) = HEADER_TYPE
            .checked_sub(offset)
            .and_then(|at| data.get_mut(at))
            && self.shares_its_slot(address)
        {
            *header_type |= MULTIFUNCTION;
        }
    }

    pub(super) fn write(&self, target: u16, offset: usize, data: &[u8]) {
        let Some((address, function)) = self.find(target) else {
            return;
        };
        function.write_config(offset, data);
        let mut functions = lock(&self.functions);
        if let Some(plugged) = functions.get_mut(&address) {
            let bars = plugged.function.bars();
            if bars != plugged.wanted {
                plugged.wanted = bars;
                self.map_bars(&mut functions);
            }
        }
    }

    fn find(&self, target: u16) -> Option<(PciAddress, Arc<dyn PciFunction>)> {
        let functions = lock(&self.functions);
        let address = match target.to_be_bytes() {
            [0, devfn] => PciAddress::on_root_bus(devfn >> 3, devfn & 7),
            // A PCI Express link leads to one device.
            [bus, 0] => functions
                .iter()
                .find(|(_, port)| port.function.secondary_bus() == Some(bus))
                .map(|(port, _)| port.downstream())?,
            _ => return None,
        };
        Some((address, functions.get(&address)?.function.clone()))
    }

    fn shares_its_slot(&self, address: PciAddress) -> bool {
        let [second, last] = [1, 7].map(|function| PciAddress {
            function,
            ..address
        });
        !address.behind_root_port && lock(&self.functions).range(second..=last).next().is_some()
    }

    /// Looks at every function, since a BAR that moves away may make room for another.
    fn map_bars(&self, functions: &mut BTreeMap<PciAddress, Plugged>) {
        let Some((ports, memory)) = self.ports.upgrade().zip(self.memory.upgrade()) else {
            return;
        };
        let bus = |bar: &Bar| {
            if bar.kind == BarKind::Io {
                &ports
            } else {
                &memory
            }
        };
        for Plugged {
            function,
            wanted,
            mapped,
        } in functions.values_mut()
        {
            for old in mapped.extract_if(.., |bar| !wanted.contains(bar)) {
                bus(&old).remove(old.addresses.start);
                function.bar_mapped(old.index, None);
            }
        }
        for Plugged {
            function,
            wanted,
            mapped,
        } in functions.values_mut()
        {
            for bar in wanted.iter().filter(|bar| self.windows.hold(bar)) {
                let region = || Arc::new(BarRegion(function.clone(), bar.index));
                if !mapped.contains(bar) && bus(bar).insert(bar.addresses.clone(), region()).is_ok()
                {
                    mapped.push(bar.clone());
                    function.bar_mapped(bar.index, Some(bar.addresses.start));
                }
            }
        }
    }
}

/// The function in slot 0 of a machine without UEFI. It is read-only, so it has no state.
pub struct HostBridge(ConfigSpace);

impl HostBridge {
    pub const ADDRESS: PciAddress = PciAddress::on_root_bus(0, 0);
}

impl Default for HostBridge {
    fn default() -> Self {
        // SeaBIOS knows its way around an i440FX with QEMU's subsystem id.
        let mut space = ConfigSpace::new(&Identity {
            vendor: 0x8086,
            device: 0x1237,
            revision: 2,
            class: 0x06_0000,
            subsystem: Some((0x1af4, 0x1100)),
        });
        // PAM0 says that the firmware's copy below 1 MiB is RAM already.
        space.set(0x59, &[0x30]);
        Self(space)
    }
}

impl PciFunction for HostBridge {
    fn read_config(&self, offset: usize, data: &mut [u8]) {
        self.0.read(offset, data);
    }

    fn write_config(&self, _: usize, _: &[u8]) {}
}

//! The host bridge: it carries configuration accesses, and keeps BARs mapped where the guest wants.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::{ConfigSpace, Identity};
use crate::bus::{Bus, BusDevice, read_bytes, value_of};
use crate::lock;
use crate::platform::{Platform, Report};

/// As a bus device, a function answers for its BAR.
pub trait PciFunction: BusDevice {
    fn read_config(&self, offset: usize, data: &mut [u8]);
    fn write_config(&self, offset: usize, data: &[u8]);
    /// Where the guest wants the BAR.
    fn bar(&self) -> Option<Range<u64>>;
    /// Where the BAR really is.
    fn set_mapped(&self, address: Option<u64>);
}

struct Slot {
    function: Arc<dyn PciFunction>,
    mapped: Option<u64>,
}

pub struct PciRoot {
    bridge: ConfigSpace,
    /// From slot 1 up.
    slots: Mutex<Vec<Slot>>,
    window: Range<u64>,
    /// Weak, as the bus holds the configuration windows, and they hold this.
    bus: Weak<Bus>,
}

impl PciRoot {
    pub const FUNCTIONS: usize = spec::limits::DEVICES;

    /// A BAR answers only while it is inside `window` and clear of the others.
    pub fn new(bus: &Arc<Bus>, window: Range<u64>) -> Self {
        // SeaBIOS knows its way around an i440FX with this subsystem id.
        let mut bridge = ConfigSpace::new(&Identity {
            vendor: 0x8086,
            device: 0x1237,
            revision: 2,
            class: 0x06_0000,
            subsystem: 0x1100,
        });
        // PAM0 says that the firmware's copy below 1 MiB is RAM already.
        bridge.set(0x59, &[0x30]);
        Self {
            bridge,
            slots: Mutex::default(),
            window,
            bus: Arc::downgrade(bus),
        }
    }

    /// Returns the slot that the function is in.
    pub fn add(&self, function: Arc<dyn PciFunction>) -> io::Result<u8> {
        let mut slots = lock(&self.slots);
        if slots.len() == Self::FUNCTIONS {
            let full = format!("the PCI bus holds at most {} devices", Self::FUNCTIONS);
            return Err(io::Error::other(full));
        }
        slots.push(Slot {
            function,
            mapped: None,
        });
        let slot = slots.len() as u8;
        drop(slots);
        self.map_bars();
        Ok(slot)
    }

    /// `target` holds the bus, slot and function numbers.
    fn function(&self, target: u32) -> Option<Arc<dyn PciFunction>> {
        let index = (target as usize >> 3)
            .checked_sub(1)
            .filter(|_| target & 7 == 0)?;
        lock(&self.slots)
            .get(index)
            .map(|slot| slot.function.clone())
    }

    fn read(&self, target: u32, offset: usize, data: &mut [u8]) {
        match self.function(target) {
            Some(function) => function.read_config(offset, data),
            None if target == 0 => self.bridge.read(offset, data),
            None => data.fill(0xff),
        }
    }

    fn write(&self, target: u32, offset: usize, data: &[u8]) {
        if let Some(function) = self.function(target) {
            function.write_config(offset, data);
            self.map_bars();
        }
    }

    /// Looks at every function, since one that moves away may make room for another.
    fn map_bars(&self) {
        let Some(bus) = self.bus.upgrade() else {
            return;
        };
        let mut slots = lock(&self.slots);
        for slot in slots.iter_mut() {
            let wanted = slot.function.bar().map(|bar| bar.start);
            if let Some(old) = slot.mapped.take_if(|old| Some(*old) != wanted) {
                bus.remove(old);
                slot.function.set_mapped(None);
            }
        }
        let inside =
            |bar: &Range<u64>| self.window.start <= bar.start && bar.end <= self.window.end;
        for slot in slots.iter_mut().filter(|slot| slot.mapped.is_none()) {
            if let Some(bar) = slot.function.bar().filter(inside)
                && bus.insert(bar.clone(), slot.function.clone()).is_ok()
            {
                slot.mapped = Some(bar.start);
                slot.function.set_mapped(slot.mapped);
            }
        }
    }
}

/// Configuration space as memory.
pub struct Ecam(pub Arc<PciRoot>);

impl BusDevice for Ecam {
    fn read(&self, offset: u64, data: &mut [u8]) {
        self.0
            .read(offset as u32 >> 12, offset as usize & 0xfff, data);
    }

    fn write(&self, offset: u64, data: &[u8]) {
        self.0
            .write(offset as u32 >> 12, offset as usize & 0xfff, data);
    }
}

/// Configuration space behind an address port and a data port, with the reset register between.
pub struct ConfigPorts {
    root: Arc<PciRoot>,
    address: AtomicU32,
    platform: Arc<dyn Platform>,
}

impl ConfigPorts {
    const RESET_CPU: u8 = 0x04;
    const ENABLE: u32 = 1 << 31;

    pub fn new(root: Arc<PciRoot>, platform: Arc<dyn Platform>, saved: Option<u32>) -> Self {
        Self {
            root,
            address: saved.unwrap_or(0).into(),
            platform,
        }
    }

    pub fn save(&self) -> u32 {
        self.address.load(Ordering::Relaxed)
    }

    fn selected(&self, port: u64) -> Option<(u32, usize)> {
        let address = self.save();
        let offset = (address & 0xfc) as usize + port.checked_sub(4)? as usize;
        (address & Self::ENABLE != 0).then_some((address >> 8 & 0xffff, offset))
    }
}

impl BusDevice for ConfigPorts {
    fn read(&self, port: u64, data: &mut [u8]) {
        match self.selected(port) {
            Some((target, offset)) => self.root.read(target, offset, data),
            None if port == 0 => read_bytes(&self.save().to_le_bytes(), 0, data),
            None => {}
        }
    }

    fn write(&self, port: u64, data: &[u8]) {
        match (port, data, self.selected(port)) {
            (0, [_, _, _, _], _) => self.address.store(value_of(data) as u32, Ordering::Relaxed),
            (1, [value], _) if value & Self::RESET_CPU != 0 => self.platform.report(Report::Reset),
            (_, _, Some((target, offset))) => self.root.write(target, offset, data),
            _ => {}
        }
    }
}

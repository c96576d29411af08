//! A PCI Express root port: a bridge from the root bus to a bus that holds one device.
//!
//! Hotplug behind it is announced by ACPI, as on the root bus, so it never interrupts. Its window
//! is there for the guest's bookkeeping: the root complex maps the device's BARs by itself.

use std::io;
use std::ops::Range;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::config::HEADER_TYPE;
use super::{ConfigSpace, Identity, PciFunction};
use crate::device::Device;
use crate::lock;
use crate::state::{State, Versioned};

const BRIDGE_HEADER: u8 = 1;
/// The primary, secondary and subordinate bus numbers.
const BUS_NUMBERS: usize = 0x18;
/// Bits 20 to 31 of the window's first address, then of its last.
const MEMORY_WINDOW: usize = 0x20;
const BRIDGE_CONTROL: usize = 0x3e;

const EXPRESS_CAPABILITY: u8 = 0x10;
const EXPRESS_LEN: usize = 0x3c;
// The registers of that capability.
const FLAGS: usize = 0x02;
const DEVICE_CONTROL: usize = 0x08;
const LINK_CAPABILITIES: usize = 0x0c;
const LINK_CONTROL: usize = 0x10;
const LINK_STATUS: usize = 0x12;
const SLOT_STATUS: usize = 0x1a;

const VERSION_2_ROOT_PORT_WITH_SLOT: u16 = 2 | 4 << 4 | 1 << 8;
const ONE_LANE_AT_FIRST_SPEED: u16 = 1 | 1 << 4;
const LINK_ACTIVE: u16 = 1 << 13;
const CARD_PRESENT: u16 = 1 << 6;

/// The saved state of a [`RootPort`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct RootPortState {
    config_space: Vec<u8>,
}

impl Versioned for RootPortState {}

/// A root port. It has the ids of QEMU's, which guests know.
pub struct RootPort(Mutex<ConfigSpace>);

impl RootPort {
    /// The smallest window that a bridge can have.
    pub const WINDOW_LEN: u64 = 1 << 20;

    pub fn new(saved: Option<RootPortState>) -> Self {
        let mut space = ConfigSpace::new(&Identity {
            vendor: 0x1b36,
            device: 0x000c,
            revision: 0,
            class: 0x06_0400,
            subsystem: None,
        });
        space.set(HEADER_TYPE, &[BRIDGE_HEADER]);
        space.allow(BUS_NUMBERS, &[0xff; 3]);
        space.allow(MEMORY_WINDOW, &[0xf0, 0xff, 0xf0, 0xff]);
        space.allow(BRIDGE_CONTROL, &[0x03]);

        let express = space.add_capability(EXPRESS_CAPABILITY, &[0; EXPRESS_LEN - 2]);
        for (register, value) in [
            (FLAGS, VERSION_2_ROOT_PORT_WITH_SLOT),
            (LINK_CAPABILITIES, ONE_LANE_AT_FIRST_SPEED),
            (LINK_STATUS, ONE_LANE_AT_FIRST_SPEED | LINK_ACTIVE),
            (SLOT_STATUS, CARD_PRESENT),
        ] {
            space.set(express + register, &value.to_le_bytes());
        }
        space.allow(express + DEVICE_CONTROL, &[0xff, 0x7f]);
        space.allow(express + LINK_CONTROL, &[0xc3]);
        if let Some(saved) = saved {
            space.write(0, &saved.config_space);
        }
        Self(Mutex::new(space))
    }

    /// Gives the port its bus number and its window, as firmware would.
    pub fn assign(&self, bus: u8, window: Range<u64>) {
        let mut space = lock(&self.0);
        space.write(BUS_NUMBERS, &[0, bus, bus]);
        let bounds = [window.start, window.end - 1].map(|at| ((at >> 16) as u16).to_le_bytes());
        space.write(MEMORY_WINDOW, bounds.as_flattened());
        space.enable();
    }
}

impl PciFunction for RootPort {
    fn read_config(&self, offset: usize, data: &mut [u8]) {
        lock(&self.0).read(offset, data);
    }

    fn write_config(&self, offset: usize, data: &[u8]) {
        lock(&self.0).write(offset, data);
    }

    fn secondary_bus(&self) -> Option<u8> {
        Some(lock(&self.0).get(BUS_NUMBERS + 1, 1) as u8)
    }
}

impl Device for RootPort {
    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        let config_space = lock(&self.0).save();
        state.put(id, &RootPortState { config_space });
        Ok(())
    }
}

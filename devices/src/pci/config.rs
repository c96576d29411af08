//! The configuration space of one function.

use std::ops::Range;

use crate::bus::{read_bytes, value_of};

const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const BAR0: usize = 0x10;
const CAPABILITIES: usize = 0x34;
const INTERRUPT_LINE: usize = 0x3c;

const COMMAND_MEMORY: u8 = 0x02;
const COMMAND_BUS_MASTER: u8 = 0x04;
const STATUS_HAS_CAPABILITIES: u8 = 0x10;

pub struct Identity {
    pub vendor: u16,
    pub device: u16,
    pub revision: u8,
    /// Class, subclass and programming interface.
    pub class: u32,
    pub subsystem: u16,
}

pub struct ConfigSpace {
    bytes: [u8; 256],
    /// The bits that the guest may change.
    writable: [u8; 256],
    bar_size: u32,
    /// Where the pointer to the next capability goes, and where that capability will.
    link: usize,
    free: usize,
}

impl ConfigSpace {
    pub const RED_HAT: u16 = 0x1af4;

    pub fn new(identity: &Identity) -> Self {
        let mut space = Self {
            bytes: [0; 256],
            writable: [0; 256],
            bar_size: 0,
            link: CAPABILITIES,
            free: 0x40,
        };
        space.set(0x00, &identity.vendor.to_le_bytes());
        space.set(0x02, &identity.device.to_le_bytes());
        space.set(
            0x08,
            &(identity.class << 8 | u32::from(identity.revision)).to_le_bytes(),
        );
        space.set(0x2c, &Self::RED_HAT.to_le_bytes());
        space.set(0x2e, &identity.subsystem.to_le_bytes());
        space.allow(COMMAND, &[COMMAND_MEMORY | COMMAND_BUS_MASTER, 0x04]);
        space.allow(INTERRUPT_LINE, &[0xff]);
        space
    }

    /// Adds the 32-bit BAR. With an address it is left as firmware would leave it: switched on.
    pub fn add_bar(&mut self, size: u32, address: Option<u32>) {
        self.bar_size = size;
        self.allow(BAR0, &(!(size - 1)).to_le_bytes());
        if let Some(address) = address {
            self.set(BAR0, &address.to_le_bytes());
            self.bytes[COMMAND] = COMMAND_MEMORY | COMMAND_BUS_MASTER;
        }
    }

    /// Returns the capability's offset. Its body starts two bytes further on.
    pub fn add_capability(&mut self, id: u8, body: &[u8]) -> usize {
        let start = self.free;
        self.bytes[STATUS] |= STATUS_HAS_CAPABILITIES;
        self.bytes[self.link] = start as u8;
        self.bytes[start] = id;
        self.set(start + 2, body);
        (self.link, self.free) = (start + 1, (start + 2 + body.len()).next_multiple_of(4));
        start
    }

    pub fn set(&mut self, offset: usize, bytes: &[u8]) {
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    pub fn allow(&mut self, offset: usize, mask: &[u8]) {
        self.writable[offset..][..mask.len()].copy_from_slice(mask);
    }

    pub fn get(&self, offset: usize, len: usize) -> u64 {
        value_of(&self.bytes[offset..][..len])
    }

    pub fn read(&self, offset: usize, data: &mut [u8]) {
        read_bytes(&self.bytes, offset as u64, data);
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) {
        let targets = self.bytes.iter_mut().zip(self.writable).skip(offset);
        for ((byte, mask), value) in targets.zip(data) {
            *byte = *byte & !mask | value & mask;
        }
    }

    /// The addresses that the function answers to.
    pub fn bar(&self) -> Option<Range<u64>> {
        let start = self.get(BAR0, 4);
        (self.bytes[COMMAND] & COMMAND_MEMORY != 0).then(|| start..start + u64::from(self.bar_size))
    }

    /// Whether the guest lets the function reach its memory.
    pub fn is_bus_master(&self) -> bool {
        self.bytes[COMMAND] & COMMAND_BUS_MASTER != 0
    }

    /// Writing this at offset 0 restores the space.
    pub fn save(&self) -> Vec<u8> {
        self.bytes.to_vec()
    }
}

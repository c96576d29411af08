//! The configuration space of one function.

use std::ops::Range;

use crate::bus::{read_bytes, value_of};

const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
pub(super) const HEADER_TYPE: usize = 0x0e;
const BARS: usize = 0x10;
const SUBSYSTEM: usize = 0x2c;
const EXPANSION_ROM: usize = 0x30;
const EXPANSION_ROM_ENABLED: u8 = 1;
const CAPABILITIES: usize = 0x34;
const INTERRUPT_LINE: usize = 0x3c;
const INTERRUPT_PIN: usize = 0x3d;

const COMMAND_IO: u16 = 0x001;
const COMMAND_MEMORY: u16 = 0x002;
const COMMAND_BUS_MASTER: u16 = 0x004;
const COMMAND_NO_INTX: u16 = 0x400;
const STATUS_INTERRUPT: u8 = 0x08;
const STATUS_HAS_CAPABILITIES: u8 = 0x10;
const INTA: u8 = 1;

/// What tells the guest which driver a function needs.
pub struct Identity {
    pub vendor: u16,
    pub device: u16,
    pub revision: u8,
    /// Class, subclass and programming interface.
    pub class: u32,
    /// Its vendor and its id. A bridge has none.
    pub subsystem: Option<(u16, u16)>,
}

/// The address space of a base address register, with the bits that tell it to the guest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BarKind {
    Io = 0x1,
    Memory32 = 0x0,
    Prefetchable32 = 0x8,
    /// It is prefetchable, and takes the next register too.
    Memory64 = 0xc,
}

/// A base address register that the guest has switched on.
#[derive(Clone, Debug, PartialEq)]
pub struct Bar {
    /// Which of the six registers it is, or [`Bar::ROM`].
    pub index: usize,
    pub kind: BarKind,
    pub addresses: Range<u64>,
}

impl Bar {
    /// The index that stands for the register of the expansion ROM.
    pub const ROM: usize = 6;
}

/// The 256 bytes through which the guest finds a function and sets it up.
pub struct ConfigSpace {
    bytes: [u8; 256],
    /// The bits that the guest may change.
    writable: [u8; 256],
    /// The kind and size of each BAR.
    bars: [Option<(BarKind, u64)>; 7],
    /// Where the pointer to the next capability goes, and where that capability will.
    last_pointer: usize,
    free: usize,
}

impl ConfigSpace {
    pub fn new(identity: &Identity) -> Self {
        let mut space = Self {
            bytes: [0; 256],
            writable: [0; 256],
            bars: [None; 7],
            last_pointer: CAPABILITIES,
            free: 0x40,
        };
        let pair = |low: u16, high: u16| (u32::from(high) << 16 | u32::from(low)).to_le_bytes();
        space.set(0x00, &pair(identity.vendor, identity.device));
        space.set(
            0x08,
            &(identity.class << 8 | u32::from(identity.revision)).to_le_bytes(),
        );
        if let Some((vendor, id)) = identity.subsystem {
            space.set(SUBSYSTEM, &pair(vendor, id));
        }
        let commands = COMMAND_MEMORY | COMMAND_BUS_MASTER | COMMAND_NO_INTX;
        space.allow(COMMAND, &commands.to_le_bytes());
        space.allow(INTERRUPT_LINE, &[0xff]);
        space
    }

    /// Adds a BAR whose size is a power of two. The guest finds the size from the bits that it
    /// cannot write.
    pub fn add_bar(&mut self, index: usize, kind: BarKind, size: u64) {
        self.bars[index] = Some((kind, size));
        self.bytes[BARS + 4 * index] = kind as u8;
        self.allow(
            BARS + 4 * index,
            &(!(size - 1)).to_le_bytes()[..kind.width()],
        );
        if kind == BarKind::Io {
            self.writable[COMMAND] |= COMMAND_IO as u8;
        }
    }

    /// Adds an expansion ROM, from which a BIOS takes its driver for the function.
    pub fn add_rom(&mut self, size: u32) {
        self.bars[Bar::ROM] = Some((BarKind::Memory32, size.into()));
        let writable = !(size - 1) | u32::from(EXPANSION_ROM_ENABLED);
        self.allow(EXPANSION_ROM, &writable.to_le_bytes());
    }

    /// Gives a BAR an address, and switches the function on, as firmware would.
    pub fn assign_bar(&mut self, index: usize, address: u64) {
        if let Some((kind, _)) = self.bars[index] {
            self.write(BARS + 4 * index, &address.to_le_bytes()[..kind.width()]);
            self.enable();
        }
    }

    /// Lets the function answer to its addresses, and reach guest memory.
    pub fn enable(&mut self) {
        let on = COMMAND_IO | COMMAND_MEMORY | COMMAND_BUS_MASTER;
        self.write(COMMAND, &[on as u8]);
    }

    /// Says that the function can interrupt on INTA.
    pub fn add_interrupt_pin(&mut self) {
        self.bytes[INTERRUPT_PIN] = INTA;
    }

    /// Shows whether the function wants an INTx interrupt. A driver on a shared line looks here.
    pub fn set_interrupt_status(&mut self, pending: bool) {
        self.bytes[STATUS] &= !STATUS_INTERRUPT;
        self.bytes[STATUS] |= if pending { STATUS_INTERRUPT } else { 0 };
    }

    /// Returns the capability's offset. Its body starts two bytes further on.
    pub fn add_capability(&mut self, id: u8, body: &[u8]) -> usize {
        let start = self.free;
        self.bytes[STATUS] |= STATUS_HAS_CAPABILITIES;
        self.bytes[self.last_pointer] = start as u8;
        self.bytes[start] = id;
        self.set(start + 2, body);
        self.last_pointer = start + 1;
        self.free = (start + 2 + body.len()).next_multiple_of(4);
        start
    }

    /// Sets bytes, whether or not the guest could.
    pub fn set(&mut self, offset: usize, bytes: &[u8]) {
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Lets the guest change these bits.
    pub fn allow(&mut self, offset: usize, mask: &[u8]) {
        self.writable[offset..][..mask.len()].copy_from_slice(mask);
    }

    pub fn get(&self, offset: usize, len: usize) -> u64 {
        value_of(&self.bytes[offset..][..len])
    }

    pub fn read(&self, offset: usize, data: &mut [u8]) {
        read_bytes(&self.bytes, offset as u64, data);
    }

    /// A write by the guest.
    pub fn write(&mut self, offset: usize, data: &[u8]) {
        let targets = self.bytes.iter_mut().zip(self.writable).skip(offset);
        for ((byte, mask), value) in targets.zip(data) {
            *byte = *byte & !mask | value & mask;
        }
    }

    /// The BARs that the function answers to.
    pub fn bars(&self) -> Vec<Bar> {
        let decoded = |index: usize| {
            let (kind, size) = self.bars[index]?;
            let register = match index {
                Bar::ROM if self.bytes[EXPANSION_ROM] & EXPANSION_ROM_ENABLED == 0 => return None,
                Bar::ROM => EXPANSION_ROM,
                _ => BARS + 4 * index,
            };
            let start = self.get(register, kind.width()) & !(size - 1);
            let addresses = start..start.checked_add(size)?;
            let switch = match kind {
                BarKind::Io => COMMAND_IO,
                _ => COMMAND_MEMORY,
            };
            self.has_command(switch).then_some(Bar {
                index,
                kind,
                addresses,
            })
        };
        (0..self.bars.len()).filter_map(decoded).collect()
    }

    /// Whether the guest lets the function reach its memory.
    pub fn is_bus_master(&self) -> bool {
        self.has_command(COMMAND_BUS_MASTER)
    }

    pub fn is_intx_disabled(&self) -> bool {
        self.has_command(COMMAND_NO_INTX)
    }

    /// Writing this at offset 0 restores the space.
    pub fn save(&self) -> Vec<u8> {
        self.bytes.to_vec()
    }

    fn has_command(&self, bit: u16) -> bool {
        self.get(COMMAND, 2) as u16 & bit != 0
    }
}

impl BarKind {
    /// The bytes that the register takes.
    fn width(self) -> usize {
        if self == Self::Memory64 { 8 } else { 4 }
    }
}

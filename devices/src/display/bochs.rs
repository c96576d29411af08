//! QEMU's `bochs-display`: a frame buffer on PCI, with none of VGA's legacy.
//!
//! OVMF, SeaVGABIOS and Linux all have a driver for it. The guest draws straight into memory, so
//! drawing never reaches the VMM, and nothing is done until somebody asks for a picture.

use std::io;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use vm_memory::{Bytes, GuestAddress};
use zerocopy::IntoBytes;

use super::Frame;
use crate::bus::{read_bytes, value_of};
use crate::device::Device;
use crate::pci::{Bar, BarKind, ConfigSpace, Identity, PciFunction};
use crate::state::{State, Versioned};
use crate::{GuestRam, lock};

const FRAME_BUFFER_BAR: usize = 0;
const REGISTERS_BAR: usize = 2;

/// In the second BAR, 16 bits each. Bochs calls this interface DISPI.
const REGISTERS: u64 = 0x500;
const ID: usize = 0;
const WIDTH: usize = 1;
const HEIGHT: usize = 2;
const BITS_PER_PIXEL: usize = 3;
const ENABLE: usize = 4;
const VIRTUAL_WIDTH: usize = 6;
const X_OFFSET: usize = 8;
const Y_OFFSET: usize = 9;
const MEMORY_64K: usize = 10;
const REGISTER_COUNT: usize = 11;

const VERSION: u16 = 0xb0c5;
const ENABLED: u16 = 1;

/// The saved state of a [`BochsDisplay`]. The frame buffer is saved as guest memory.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct DisplayState {
    config_space: Vec<u8>,
    registers: [u16; REGISTER_COUNT],
    #[serde(with = "serde_bytes")]
    video_bios: Vec<u8>,
}

impl Versioned for DisplayState {}

/// What a [`BochsDisplay`] is built from.
pub struct DisplayInputs {
    pub ram: Arc<GuestRam>,
    /// Where in `ram` the frame buffer is.
    pub frame_buffer: u64,
    /// Shows the frame buffer to the guest at an address, or nowhere.
    pub move_slot: Box<dyn Fn(Option<u64>) + Send + Sync>,
    /// Where there is no firmware to place them, the BARs go from here on.
    pub bar_address: Option<u64>,
    /// The expansion ROM, which is empty unless a BIOS is to boot. A saved state has its own.
    pub video_bios: Vec<u8>,
}

/// The display adapter.
pub struct BochsDisplay {
    inputs: DisplayInputs,
    space: Mutex<ConfigSpace>,
    registers: Mutex<[u16; REGISTER_COUNT]>,
}

impl BochsDisplay {
    /// Enough for 2560 by 1600 pixels.
    pub const MEMORY_LEN: u64 = 16 << 20;

    pub const ROM_LEN: u32 = 64 << 10;

    pub fn new(mut inputs: DisplayInputs, saved: Option<DisplayState>) -> Self {
        if let Some(saved) = &saved {
            inputs.video_bios.clone_from(&saved.video_bios);
        }
        let mut space = ConfigSpace::new(&Identity {
            vendor: 0x1234,
            device: 0x1111,
            revision: 2,
            class: 0x03_8000,
            subsystem: Some((0x1af4, 0x1100)),
        });
        space.add_bar(FRAME_BUFFER_BAR, BarKind::Prefetchable32, Self::MEMORY_LEN);
        space.add_bar(REGISTERS_BAR, BarKind::Memory32, 0x1000);
        if !inputs.video_bios.is_empty() {
            space.add_rom(Self::ROM_LEN);
        }
        if let Some(address) = inputs.bar_address {
            space.assign_bar(FRAME_BUFFER_BAR, address);
            space.assign_bar(REGISTERS_BAR, address + Self::MEMORY_LEN);
        }
        let registers = saved.map_or([0; REGISTER_COUNT], |saved| {
            space.write(0, &saved.config_space);
            saved.registers
        });
        Self {
            inputs,
            space: Mutex::new(space),
            registers: Mutex::new(registers),
        }
    }

    /// What the screen shows now.
    pub fn frame(&self) -> Frame {
        self.scan_out().unwrap_or_else(Frame::switched_off)
    }

    /// Gives nothing if the registers describe no picture that fits the frame buffer.
    fn scan_out(&self) -> Option<Frame> {
        let registers = *lock(&self.registers);
        let [width, height, virtual_width, x, y] =
            [WIDTH, HEIGHT, VIRTUAL_WIDTH, X_OFFSET, Y_OFFSET].map(|at| u64::from(registers[at]));
        let depth = match registers[BITS_PER_PIXEL] {
            bits @ (16 | 32) => u64::from(bits / 8),
            _ => return None,
        };
        let stride = virtual_width.max(width) * depth;
        let start = y * stride + x * depth;
        let fits = width * height != 0 && start + height * stride <= Self::MEMORY_LEN;
        if registers[ENABLE] & ENABLED == 0 || !fits {
            return None;
        }

        let mut frame = Frame::black(registers[WIDTH], registers[HEIGHT]);
        let mut narrow = vec![0u16; width as usize];
        for (row, number) in frame.pixels.chunks_exact_mut(width as usize).zip(0..) {
            let address = GuestAddress(self.inputs.frame_buffer + start + number * stride);
            let read = |bytes| self.inputs.ram.read_slice(bytes, address).ok();
            if depth == 4 {
                read(row.as_mut_bytes())?;
                row.iter_mut().for_each(|pixel| *pixel &= 0xff_ffff);
            } else {
                read(narrow.as_mut_bytes())?;
                for (pixel, narrow) in row.iter_mut().zip(&narrow) {
                    *pixel = from_rgb565(*narrow);
                }
            }
        }
        Some(frame)
    }
}

fn from_rgb565(pixel: u16) -> u32 {
    let channel = |shift: u32, max: u32| (u32::from(pixel) >> shift & max) * 255 / max;
    channel(11, 31) << 16 | channel(5, 63) << 8 | channel(0, 31)
}

fn register_at(bar: usize, offset: u64) -> Option<usize> {
    let index = offset.checked_sub(REGISTERS)? as usize / 2;
    (bar == REGISTERS_BAR && index < REGISTER_COUNT).then_some(index)
}

impl PciFunction for BochsDisplay {
    fn read_config(&self, offset: usize, data: &mut [u8]) {
        lock(&self.space).read(offset, data);
    }

    fn write_config(&self, offset: usize, data: &[u8]) {
        lock(&self.space).write(offset, data);
    }

    fn bars(&self) -> Vec<Bar> {
        lock(&self.space).bars()
    }

    fn read_bar(&self, bar: usize, offset: u64, data: &mut [u8]) {
        let value = match register_at(bar, offset) {
            _ if bar == Bar::ROM => return read_bytes(&self.inputs.video_bios, offset, data),
            Some(ID) => VERSION,
            Some(MEMORY_64K) => (Self::MEMORY_LEN >> 16) as u16,
            Some(index) => lock(&self.registers)[index],
            None => return,
        };
        read_bytes(&value.to_le_bytes(), 0, data);
    }

    fn write_bar(&self, bar: usize, offset: u64, data: &[u8]) {
        if let Some(index) = register_at(bar, offset) {
            lock(&self.registers)[index] = value_of(data) as u16;
        }
    }

    fn bar_mapped(&self, index: usize, address: Option<u64>) {
        if index == FRAME_BUFFER_BAR {
            (self.inputs.move_slot)(address);
        }
    }
}

impl Device for BochsDisplay {
    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        let saved = DisplayState {
            config_space: lock(&self.space).save(),
            registers: *lock(&self.registers),
            video_bios: self.inputs.video_bios.clone(),
        };
        state.put(id, &saved);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_picture_is_read_where_the_registers_say_and_never_beyond_the_frame_buffer() {
        let len = BochsDisplay::MEMORY_LEN as usize;
        let ram = crate::test_ram(2 * len);
        // The second pixel of the second row of four, in 16 bits: pure green.
        ram.write_obj(0x07e0u16, GuestAddress(10)).unwrap();
        let inputs = DisplayInputs {
            ram,
            frame_buffer: 0,
            move_slot: Box::new(|_| ()),
            bar_address: None,
            video_bios: Vec::new(),
        };
        let display = BochsDisplay::new(inputs, None);
        let set = |values: &[(usize, u16)]| {
            for (index, value) in values {
                let offset = REGISTERS + 2 * *index as u64;
                display.write_bar(REGISTERS_BAR, offset, &value.to_le_bytes());
            }
        };
        set(&[(WIDTH, 2), (HEIGHT, 1), (BITS_PER_PIXEL, 16)]);
        set(&[(VIRTUAL_WIDTH, 4), (Y_OFFSET, 1), (ENABLE, 0x41)]);
        assert_eq!(display.frame().pixels, [0, 0x00ff00]);
        set(&[(VIRTUAL_WIDTH, 4096), (Y_OFFSET, 2048)]);
        assert_eq!(display.frame(), Frame::switched_off());
    }
}

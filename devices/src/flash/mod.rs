//! The flash chip that holds UEFI firmware and its variables.
//!
//! The guest reads it as memory, through a read-only slot, so only writes come here. They are
//! commands of Intel's set, of which this has those that OVMF uses.

mod file;

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use vm_memory::{Bytes, GuestAddress};

pub use file::VariableFile;

use crate::bus::BusDevice;
use crate::device::Device;
use crate::event::{EventSink, MachineEvent};
use crate::state::{State, Versioned};
use crate::{GuestRam, SetVisible, lock};

const PROGRAM: u8 = 0x10;
const PROGRAM_ALTERNATE: u8 = 0x40;
const ERASE: u8 = 0x20;
const CONFIRM_ERASE: u8 = 0xd0;
const CLEAR_STATUS: u8 = 0x50;
const READ_STATUS: u8 = 0x70;

const STATUS_READY: u8 = 0x80;
const STATUS_PROGRAM_FAILED: u8 = 0x10;
const STATUS_ERASE_FAILED: u8 = 0x20;

/// What one command erases.
const BLOCK_LEN: u64 = 4096;

/// What the chip makes of the next access.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Mode {
    ReadArray,
    ReadStatus,
    Program,
    Erase,
}

/// The saved state of a [`Flash`]. Its contents are saved as guest memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FlashState {
    /// The variables come first. The code after them cannot be changed.
    variables_len: u64,
    mode: Mode,
    status: u8,
}

impl Versioned for FlashState {}

impl FlashState {
    pub fn new(variables_len: u64) -> Self {
        Self {
            variables_len,
            mode: Mode::ReadArray,
            status: STATUS_READY,
        }
    }
}

/// What a [`Flash`] is built from.
pub struct FlashInputs {
    pub ram: Arc<GuestRam>,
    /// Where in `ram` the contents are.
    pub addresses: Range<u64>,
    /// Takes the slot away while reads are to give the status.
    pub set_visible: SetVisible,
    pub events: Arc<dyn EventSink>,
}

struct Chip {
    state: FlashState,
    file: Option<VariableFile>,
    /// What has changed since the file was last written.
    unsaved: Option<Range<u64>>,
}

/// A flash chip, which passes each change of its variables on to a file if it has one.
pub struct Flash {
    inputs: FlashInputs,
    chip: Mutex<Chip>,
}

impl Flash {
    pub fn new(inputs: FlashInputs, state: FlashState) -> io::Result<Self> {
        let len = inputs.addresses.end - inputs.addresses.start;
        if state.variables_len > len || !state.variables_len.is_multiple_of(BLOCK_LEN) {
            return Err(io::Error::other("the variables do not fit the flash"));
        }
        if state.mode == Mode::ReadStatus {
            (inputs.set_visible)(false);
        }
        let (file, unsaved) = (None, None);
        let chip = Mutex::new(Chip {
            state,
            file,
            unsaved,
        });
        Ok(Self { inputs, chip })
    }

    /// Passes changes on to `file`, which must hold the same variables when the guest starts.
    pub fn keep_in(&self, file: VariableFile) {
        lock(&self.chip).file = Some(file);
    }

    /// The variable store, as it is now.
    pub fn variables(&self) -> io::Result<Vec<u8>> {
        let len = lock(&self.chip).state.variables_len;
        self.contents(0..len)
    }

    fn address(&self, offset: u64) -> GuestAddress {
        GuestAddress(self.inputs.addresses.start + offset)
    }

    fn contents(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        (self.inputs.ram)
            .read_slice(&mut bytes, self.address(range.start))
            .map_err(io::Error::other)?;
        Ok(bytes)
    }

    /// Returns whether these bytes may be changed.
    fn change(&self, chip: &mut Chip, offset: u64, bytes: &[u8]) -> bool {
        let (ram, end) = (&self.inputs.ram, offset + bytes.len() as u64);
        if end > chip.state.variables_len || ram.write_slice(bytes, self.address(offset)).is_err() {
            return false;
        }
        let earlier = chip.unsaved.take().unwrap_or(offset..end);
        chip.unsaved = Some(earlier.start.min(offset)..earlier.end.max(end));
        true
    }

    fn store(&self, chip: &mut Chip) -> io::Result<()> {
        if let (Some(file), Some(range)) = (&chip.file, chip.unsaved.clone()) {
            file.write(range.start, &self.contents(range)?)?;
        }
        chip.unsaved = None;
        Ok(())
    }

    /// The firmware orders its writes so that its store survives a power cut between any two. The
    /// file keeps that order, because each is durable before the next begins.
    fn store_or_pause(&self, chip: &mut Chip) {
        if let Err(error) = self.store(chip) {
            self.inputs.events.report(MachineEvent::DiskError {
                drive_id: "uefi-vars".into(),
                error: error.to_string(),
                pause: true,
            });
        }
    }

    fn command(&self, chip: &mut Chip, offset: u64, value: u8) -> Mode {
        match (chip.state.mode, value) {
            (Mode::Program, _) => {
                let done = self.change(chip, offset, &[value]);
                chip.state.status |= if done { 0 } else { STATUS_PROGRAM_FAILED };
            }
            (Mode::Erase, CONFIRM_ERASE) => {
                let block = offset - offset % BLOCK_LEN;
                let done = self.change(chip, block, &[0xff; BLOCK_LEN as usize]);
                chip.state.status |= if done { 0 } else { STATUS_ERASE_FAILED };
                self.store_or_pause(chip);
            }
            (_, PROGRAM | PROGRAM_ALTERNATE) => return Mode::Program,
            (_, ERASE) => return Mode::Erase,
            (_, READ_STATUS) => return Mode::ReadStatus,
            // A real chip stays ready, but OVMF knows QEMU's flash by the zero.
            (_, CLEAR_STATUS) => chip.state.status = 0,
            // A write ends with the command to read the array again.
            _ => self.store_or_pause(chip),
        }
        Mode::ReadArray
    }
}

impl BusDevice for Flash {
    fn read(&self, _: u64, data: &mut [u8]) {
        data.fill(lock(&self.chip).state.status);
    }

    fn write(&self, offset: u64, data: &[u8]) {
        let (chip, &[value]) = (&mut *lock(&self.chip), data) else {
            return;
        };
        let was_readable = chip.state.mode != Mode::ReadStatus;
        chip.state.mode = self.command(chip, offset, value);
        let is_readable = chip.state.mode != Mode::ReadStatus;
        if is_readable != was_readable {
            (self.inputs.set_visible)(is_readable);
        }
    }
}

impl Device for Flash {
    fn resume(&self) {
        self.store_or_pause(&mut lock(&self.chip));
    }

    fn flush(&self) -> io::Result<()> {
        self.store(&mut lock(&self.chip))
    }

    fn set_locked(&self, is_locked: bool) -> io::Result<()> {
        let file = &mut lock(&self.chip).file;
        (file.as_mut()).map_or(Ok(()), |file| file.locks.set_held(is_locked))
    }

    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        self.flush()?;
        state.put(id, &lock(&self.chip).state);
        Ok(())
    }
}

#[cfg(test)]
mod tests;

//! The commands that read and write blocks, from SBC-3.

use super::command::{Action, Cdb, DONE, Outcome, Sense, big_endian, opcode::*};
use crate::Buffers;
use crate::disk::SECTOR;
use crate::disk::engine::Operation;

/// The most blocks that one read or write moves.
pub const MAX_TRANSFER_BLOCKS: u32 = 0xffff;
/// The most blocks that one discard or zeroing covers: 1 GiB.
pub(super) const MAX_RANGE_BLOCKS: u32 = 1 << 21;

const READ_CAPACITY_16: u8 = 0x10;
const FORCE_UNIT_ACCESS: u8 = 0x08;
const PROTECTION: u8 = 0xe0;

/// A medium that is in its drive, and has at least one block.
#[derive(Clone, Copy)]
pub(super) struct Medium {
    pub block_len: u64,
    pub blocks: u64,
    pub read_only: bool,
}

impl Medium {
    pub fn execute(self, cdb: Cdb, data_out: &Buffers<'_>) -> Outcome {
        match cdb.opcode() {
            TEST_UNIT_READY => DONE,
            READ_CAPACITY_10 => {
                let last = u32::try_from(self.blocks - 1).unwrap_or(u32::MAX);
                let fields = [last, self.block_len as u32].map(u32::to_be_bytes);
                Ok(Action::Data(fields.concat()))
            }
            SERVICE_ACTION_IN_16 if cdb.0[1] & 0x1f == READ_CAPACITY_16 => {
                cdb.answer(self.capacity())
            }
            READ_6 | READ_10 | READ_12 | READ_16 => self.transfer(cdb, Operation::Read),
            // The host checks its own media, so there is only the range to check.
            VERIFY_10 | VERIFY_16 if !cdb.has_flag(1, 0x06) => self.locate(cdb.extent()).and(DONE),
            SYNCHRONIZE_CACHE_10 | SYNCHRONIZE_CACHE_16 if self.read_only => DONE,
            SYNCHRONIZE_CACHE_10 | SYNCHRONIZE_CACHE_16 => io(Operation::Flush, 0),
            WRITE_6 | WRITE_10 | WRITE_12 | WRITE_16 | WRITE_SAME_10 | WRITE_SAME_16 | UNMAP
                if self.read_only =>
            {
                Err(Sense::WRITE_PROTECTED)
            }
            WRITE_6 | WRITE_10 | WRITE_12 | WRITE_16 => self.transfer(cdb, Operation::Write),
            WRITE_SAME_10 | WRITE_SAME_16 => self.write_same(cdb, data_out),
            UNMAP => self.unmap(cdb, data_out),
            SERVICE_ACTION_IN_16 | VERIFY_10 | VERIFY_16 => Err(Sense::INVALID_FIELD),
            _ => Err(Sense::INVALID_OPCODE),
        }
    }

    fn capacity(self) -> Vec<u8> {
        const THINLY_PROVISIONED: u8 = 0x80;
        let mut data = vec![0; 32];
        data[..8].copy_from_slice(&(self.blocks - 1).to_be_bytes());
        data[8..12].copy_from_slice(&(self.block_len as u32).to_be_bytes());
        if !self.read_only {
            data[14] = THINLY_PROVISIONED;
        }
        data
    }

    /// The offset and the length, in bytes, of `count` blocks from `first` on.
    fn locate(self, (first, count): (u64, u64)) -> Result<(u64, u64), Sense> {
        match first.checked_add(count) {
            Some(end) if end <= self.blocks => Ok((first * self.block_len, count * self.block_len)),
            _ => Err(Sense::OUT_OF_RANGE),
        }
    }

    fn transfer(self, cdb: Cdb, operation: fn(u64) -> Operation) -> Outcome {
        // The shortest commands have part of their address where the others have flags.
        let flags = match cdb.opcode() {
            READ_6 | WRITE_6 => 0,
            _ => cdb.0[1],
        };
        if flags & PROTECTION != 0 || cdb.extent().1 > MAX_TRANSFER_BLOCKS.into() {
            return Err(Sense::INVALID_FIELD);
        }
        match self.locate(cdb.extent())? {
            (_, 0) => DONE,
            (offset, len) => Ok(Action::Io {
                operation: operation(offset),
                len: len as usize,
                write_through: flags & FORCE_UNIT_ACCESS != 0,
            }),
        }
    }

    /// Drivers use this to write zeroes, and no other block is accepted.
    fn write_same(self, cdb: Cdb, data_out: &Buffers<'_>) -> Outcome {
        const MAY_UNMAP: u8 = 0x08;
        let is_bounded = (1..=MAX_RANGE_BLOCKS.into()).contains(&cdb.extent().1);
        if cdb.has_flag(1, !MAY_UNMAP) || !is_bounded {
            return Err(Sense::INVALID_FIELD);
        }
        let (offset, len) = self.locate(cdb.extent())?;
        if data_out.to_vec(SECTOR as usize) != [0; SECTOR as usize] {
            return Err(Sense::INVALID_PARAMETER);
        }
        let operation = Operation::WriteZeroes {
            offset,
            len,
            may_free: cdb.has_flag(1, MAY_UNMAP),
        };
        io(operation, SECTOR as usize)
    }

    /// The list has a header, and at most the one range that the page of block limits allows.
    fn unmap(self, cdb: Cdb, data_out: &Buffers<'_>) -> Outcome {
        const HEADER_LEN: usize = 8;
        const RANGE_LEN: usize = 16;
        const ANCHOR: u8 = 0x01;
        let list_len = cdb.number(7..9) as usize;
        if cdb.has_flag(1, ANCHOR) {
            return Err(Sense::INVALID_FIELD);
        }
        if list_len == 0 {
            return DONE;
        }
        if !(HEADER_LEN..=data_out.len()).contains(&list_len) {
            return Err(Sense::PARAMETER_LIST_LENGTH);
        }
        let list = data_out.to_vec(HEADER_LEN + RANGE_LEN);
        let ranges_len = (big_endian(&list[2..4]) as usize).min(list_len - HEADER_LEN);
        let (first, count) = match ranges_len / RANGE_LEN {
            0 => return DONE,
            1 => (big_endian(&list[8..16]), big_endian(&list[16..20])),
            _ => return Err(Sense::INVALID_PARAMETER),
        };
        if count > MAX_RANGE_BLOCKS.into() {
            return Err(Sense::INVALID_PARAMETER);
        }
        match self.locate((first, count))? {
            (_, 0) => DONE,
            (offset, len) => io(Operation::Discard { offset, len }, list_len),
        }
    }
}

fn io(operation: Operation, len: usize) -> Outcome {
    Ok(Action::Io {
        operation,
        len,
        write_through: false,
    })
}

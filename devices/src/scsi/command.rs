//! Commands, and the ways that they end.

use serde::{Deserialize, Serialize};

use crate::disk::engine::Operation;

/// The longest command that any unit here knows.
pub const CDB_LEN: usize = 16;

/// The first byte of each command.
pub(super) mod opcode {
    pub const TEST_UNIT_READY: u8 = 0x00;
    pub const REQUEST_SENSE: u8 = 0x03;
    pub const READ_6: u8 = 0x08;
    pub const WRITE_6: u8 = 0x0a;
    pub const INQUIRY: u8 = 0x12;
    pub const MODE_SENSE_6: u8 = 0x1a;
    pub const START_STOP_UNIT: u8 = 0x1b;
    pub const PREVENT_ALLOW_MEDIUM_REMOVAL: u8 = 0x1e;
    pub const READ_CAPACITY_10: u8 = 0x25;
    pub const READ_10: u8 = 0x28;
    pub const WRITE_10: u8 = 0x2a;
    pub const VERIFY_10: u8 = 0x2f;
    pub const SYNCHRONIZE_CACHE_10: u8 = 0x35;
    pub const WRITE_SAME_10: u8 = 0x41;
    pub const UNMAP: u8 = 0x42;
    pub const READ_TOC: u8 = 0x43;
    pub const GET_CONFIGURATION: u8 = 0x46;
    pub const GET_EVENT_STATUS_NOTIFICATION: u8 = 0x4a;
    pub const READ_DISC_INFORMATION: u8 = 0x51;
    pub const MODE_SENSE_10: u8 = 0x5a;
    pub const READ_16: u8 = 0x88;
    pub const WRITE_16: u8 = 0x8a;
    pub const VERIFY_16: u8 = 0x8f;
    pub const SYNCHRONIZE_CACHE_16: u8 = 0x91;
    pub const WRITE_SAME_16: u8 = 0x93;
    pub const SERVICE_ACTION_IN_16: u8 = 0x9e;
    pub const REPORT_LUNS: u8 = 0xa0;
    pub const READ_12: u8 = 0xa8;
    pub const WRITE_12: u8 = 0xaa;
}

/// A command descriptor block. Its numbers are big-endian.
#[derive(Clone, Copy)]
pub struct Cdb(pub [u8; CDB_LEN]);

impl Cdb {
    pub(super) fn opcode(self) -> u8 {
        self.0[0]
    }

    pub(super) fn has_flag(self, byte: usize, mask: u8) -> bool {
        self.0[byte] & mask != 0
    }

    pub(super) fn number(self, bytes: std::ops::Range<usize>) -> u64 {
        big_endian(&self.0[bytes])
    }

    /// The first block, and how many. The opcode's top bits tell where a command has them.
    pub(super) fn extent(self) -> (u64, u64) {
        match self.opcode() >> 5 {
            0 if self.0[4] == 0 => (self.number(1..4) & 0x1f_ffff, 256),
            0 => (self.number(1..4) & 0x1f_ffff, self.number(4..5)),
            1 | 2 => (self.number(2..6), self.number(7..9)),
            4 => (self.number(2..10), self.number(10..14)),
            _ => (self.number(2..6), self.number(6..10)),
        }
    }

    /// Answers with as much of `data` as the command has made room for.
    pub(super) fn answer(self, mut data: Vec<u8>) -> Outcome {
        let allocation_length = match self.opcode() {
            opcode::INQUIRY => self.number(3..5),
            0..0x20 => self.number(4..5),
            _ => self.extent().1,
        };
        data.truncate(allocation_length as usize);
        Ok(Action::Data(data))
    }
}

pub(super) fn big_endian(bytes: &[u8]) -> u64 {
    let append = |number: u64, byte: &u8| number << 8 | u64::from(*byte);
    bytes.iter().fold(0, append)
}

/// Puts the length of `body` before it, in `width` bytes.
pub(super) fn with_length(width: usize, body: &[u8]) -> Vec<u8> {
    [&(body.len() as u64).to_be_bytes()[8 - width..], body].concat()
}

/// What is left to do for a command that the unit has accepted.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// It is done, and this is its data for the guest.
    Data(Vec<u8>),
    Io {
        operation: Operation,
        /// How many of the guest's bytes the command reads or fills.
        len: usize,
        write_through: bool,
    },
}

/// What comes of a command.
pub type Outcome = Result<Action, Sense>;

pub(super) const DONE: Outcome = Ok(Action::Data(Vec::new()));

/// Why a command failed, or what has happened to the unit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sense {
    key: u8,
    /// The additional sense code, and its qualifier.
    pub code: [u8; 2],
}

const NOT_READY: u8 = 2;
const MEDIUM_ERROR: u8 = 3;
const ILLEGAL_REQUEST: u8 = 5;
const UNIT_ATTENTION: u8 = 6;
const DATA_PROTECT: u8 = 7;

impl Sense {
    pub const NONE: Self = Self::new(0, 0, 0);
    pub const NO_MEDIUM: Self = Self::new(NOT_READY, 0x3a, 0);
    pub const TRAY_OPEN: Self = Self::new(NOT_READY, 0x3a, 2);
    pub const WRITE_ERROR: Self = Self::new(MEDIUM_ERROR, 0x0c, 0);
    pub const READ_ERROR: Self = Self::new(MEDIUM_ERROR, 0x11, 0);
    pub const PARAMETER_LIST_LENGTH: Self = Self::new(ILLEGAL_REQUEST, 0x1a, 0);
    pub const INVALID_OPCODE: Self = Self::new(ILLEGAL_REQUEST, 0x20, 0);
    pub const OUT_OF_RANGE: Self = Self::new(ILLEGAL_REQUEST, 0x21, 0);
    pub const INVALID_FIELD: Self = Self::new(ILLEGAL_REQUEST, 0x24, 0);
    pub const INVALID_PARAMETER: Self = Self::new(ILLEGAL_REQUEST, 0x26, 0);
    pub const SAVING_NOT_SUPPORTED: Self = Self::new(ILLEGAL_REQUEST, 0x39, 0);
    pub const REMOVAL_PREVENTED: Self = Self::new(ILLEGAL_REQUEST, 0x53, 2);
    pub const MEDIUM_CHANGED: Self = Self::new(UNIT_ATTENTION, 0x28, 0);
    pub const RESET: Self = Self::new(UNIT_ATTENTION, 0x29, 3);
    pub const CAPACITY_CHANGED: Self = Self::new(UNIT_ATTENTION, 0x2a, 9);
    pub const WRITE_PROTECTED: Self = Self::new(DATA_PROTECT, 0x27, 0);

    const fn new(key: u8, code: u8, qualifier: u8) -> Self {
        Self {
            key,
            code: [code, qualifier],
        }
    }

    /// As sense data of the fixed format.
    pub fn to_bytes(self) -> [u8; 18] {
        const CURRENT_ERROR: u8 = 0x70;
        let mut bytes = [0; 18];
        (bytes[0], bytes[2], bytes[7]) = (CURRENT_ERROR, self.key, 10);
        bytes[12..14].copy_from_slice(&self.code);
        bytes
    }
}

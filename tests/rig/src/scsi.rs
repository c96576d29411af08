//! The driver's side of virtio-scsi.

use crate::{Part, Rig};

pub const CONTROL: usize = 0;
pub const EVENTS: usize = 1;
pub const REQUESTS: usize = 2;

/// Unit 0 of target 0, as Linux writes it.
pub const DRIVE: [u8; 8] = [1, 0, 0x40, 0, 0, 0, 0, 0];

const RESPONSE_LEN: usize = 108;

/// How a command failed.
#[derive(Debug, PartialEq)]
pub enum Failure {
    /// The response code of the controller.
    Transport(u8),
    /// The sense key, the additional code and its qualifier.
    Sense([u8; 3]),
}

/// A command of 10 bytes for `count` blocks from `first` on.
pub fn cdb(opcode: u8, first: u32, count: u16) -> Vec<u8> {
    let (first, count) = (first.to_be_bytes(), count.to_be_bytes());
    [&[opcode, 0], &first[..], &[0], &count, &[0]].concat()
}

impl Rig {
    /// Sends the drive a command with `data`, and with `room` for the data of its answer.
    pub fn offer_command(&mut self, cdb: &[u8], data: &[u8], room: usize) -> bool {
        let mut header = [&DRIVE[..], &[0; 11], cdb].concat();
        header.resize(51, 0);
        let mut parts = vec![Part::Readable(&header)];
        parts.extend((!data.is_empty()).then_some(Part::Readable(data)));
        parts.push(Part::Writable(RESPONSE_LEN));
        parts.extend((room > 0).then_some(Part::Writable(room)));
        self.offer(REQUESTS, &parts)
    }

    /// The data of the next command that has finished.
    pub fn take_answer(&mut self) -> Option<Result<Vec<u8>, Failure>> {
        let mut header = self.take(REQUESTS)?;
        let data = header.split_off(RESPONSE_LEN);
        let (status, response, sense) = (header[10], header[11], &header[12..]);
        Some(match (response, status) {
            (0, 0) => Ok(data),
            (0, _) => Err(Failure::Sense([sense[2], sense[12], sense[13]])),
            _ => Err(Failure::Transport(response)),
        })
    }

    /// Sends a command, and gives its answer.
    pub fn command(&mut self, cdb: &[u8], data: &[u8], room: usize) -> Result<Vec<u8>, Failure> {
        assert!(self.offer_command(cdb, data, room));
        self.settle();
        self.take_answer().expect("an answer")
    }
}

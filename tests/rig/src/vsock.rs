//! The guest's side of vsock packets, written from virtio 1.2, section 5.10.6.

use arbitrary::Arbitrary;

pub const GUEST_CID: u32 = 3;
pub const HEADER_LEN: usize = 44;
pub const RX: usize = 0;
pub const TX: usize = 1;

/// The operation of a vsock packet.
#[derive(Arbitrary, Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Request = 1,
    Response,
    Reset,
    Shutdown,
    Data,
    CreditUpdate,
    CreditRequest,
}

/// A vsock packet, as the driver sends or receives it.
#[derive(Clone, Debug)]
pub struct Packet {
    pub guest_port: u32,
    pub host_port: u32,
    pub op: Op,
    pub flags: u32,
    pub buffer_len: u32,
    pub forwarded: u32,
    pub data: Vec<u8>,
}

impl Packet {
    /// For the host.
    pub fn encode(&self) -> Vec<u8> {
        let words = [
            GUEST_CID,
            0,
            2,
            0,
            self.guest_port,
            self.host_port,
            self.data.len() as u32,
            1 | (self.op as u32) << 16,
            self.flags,
            self.buffer_len,
            self.forwarded,
        ];
        [words.map(u32::to_le_bytes).as_flattened(), &self.data].concat()
    }

    /// From the host, if it is well-formed.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        use Op::*;
        let (header, data) = bytes.split_at_checked(HEADER_LEN)?;
        let word = |index: usize| u32::from_le_bytes(header.as_chunks().0[index]);
        let ops = [
            Request,
            Response,
            Reset,
            Shutdown,
            Data,
            CreditUpdate,
            CreditRequest,
        ];
        let is_sound = [0, 1, 2, 3, 6].map(word) == [2, 0, GUEST_CID, 0, data.len() as u32];
        is_sound.then_some(Self {
            host_port: word(4),
            guest_port: word(5),
            op: ops
                .into_iter()
                .find(|op| word(7) == 1 | (*op as u32) << 16)?,
            flags: word(8),
            buffer_len: word(9),
            forwarded: word(10),
            data: data.into(),
        })
    }
}

//! The header of a vsock packet (virtio 1.2, section 5.10.6).

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const HEADER_LEN: usize = size_of::<Header>();
pub const HOST_CID: u64 = 2;
pub const STREAM: u16 = 1;

pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RESET: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const DATA: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;

/// The flags of `SHUTDOWN`: what the sender will do no more.
pub const NO_RECEIVE: u32 = 1;
pub const NO_SEND: u32 = 2;
pub const CLOSED: u32 = NO_RECEIVE | NO_SEND;

/// What stands in front of every packet.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Header {
    pub source_cid: u64,
    pub target_cid: u64,
    pub source_port: u32,
    pub target_port: u32,
    pub len: u32,
    pub kind: u16,
    pub op: u16,
    pub flags: u32,
    /// The size of the sender's receive buffer.
    pub buffer_len: u32,
    /// How much the sender has taken out of that buffer, ever.
    pub forwarded: u32,
}

/// The host's port and the guest's, which together name a connection.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortPair {
    pub host: u32,
    pub guest: u32,
}

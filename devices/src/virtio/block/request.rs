//! Reads a request off the queue, and carries it out on a disk.

use std::io;

use virtio_bindings::virtio_blk::*;
use zerocopy::{FromBytes, IntoBytes};

use crate::Buffers;
use crate::disk::{Disk, SECTOR};
use crate::virtio::queue::Chain;
use crate::virtio::{Fault, Virtqueue};

/// The most that one discard or zeroing covers: 1 GiB.
pub const MAX_RANGE_SECTORS: u32 = 1 << 21;
pub const MAX_SEGMENT_LEN: u32 = 256 << 10;
const MAX_DATA_LEN: usize = MAX_SEGMENT_LEN as usize * super::QUEUE_SIZE as usize;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    kind: u32,
    _reserved: u32,
    sector: u64,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct SectorRange {
    sector: u64,
    sectors: u32,
    flags: u32,
}

/// Offsets and lengths are in bytes, and lie within the disk.
#[derive(Clone, Copy)]
pub enum Operation {
    Read(u64),
    Write(u64),
    Flush,
    Discard {
        offset: u64,
        len: u64,
    },
    WriteZeroes {
        offset: u64,
        len: u64,
        may_free: bool,
    },
    Identify,
    /// Answered with this status, and nothing else.
    Refuse(u32),
}

/// A request apart from its data.
pub struct Ticket {
    pub operation: Operation,
    /// The driver knows of no cache, so a change must be durable before it completes.
    pub write_through: bool,
    head: u16,
    status: Buffers<'static>,
}

pub struct Request {
    pub ticket: Ticket,
    pub data: Buffers<'static>,
}

impl Request {
    pub fn parse(chain: Chain, disk_size: u64, read_only: bool) -> Result<Self, Fault> {
        let Chain {
            head,
            readable,
            mut writable,
        } = chain;
        let header: Header = readable
            .read_value(0)
            .ok_or(Fault::guest("a block request has no header"))?;
        let status = writable
            .split_last_byte()
            .ok_or(Fault::guest("a block request has no status byte"))?;
        let data = match header.kind {
            VIRTIO_BLK_T_IN | VIRTIO_BLK_T_GET_ID => writable,
            _ => readable.narrow(size_of::<Header>()..usize::MAX),
        };

        let locate = |sector: u64, len: u64| {
            let offset = sector.checked_mul(SECTOR)?;
            (len.is_multiple_of(SECTOR) && offset.checked_add(len)? <= disk_size).then_some(offset)
        };
        let ranged = || {
            let range: SectorRange = data.read_value(0)?;
            let single =
                data.len() == size_of::<SectorRange>() && range.sectors <= MAX_RANGE_SECTORS;
            let len = u64::from(range.sectors) * SECTOR;
            let offset = locate(range.sector, len).filter(|_| single)?;
            Some(match (header.kind, range.flags) {
                (VIRTIO_BLK_T_DISCARD, 0) => Operation::Discard { offset, len },
                (VIRTIO_BLK_T_WRITE_ZEROES, 0 | VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP) => {
                    Operation::WriteZeroes {
                        offset,
                        len,
                        may_free: range.flags != 0,
                    }
                }
                _ => Operation::Refuse(VIRTIO_BLK_S_UNSUPP),
            })
        };
        let operation = match header.kind {
            _ if data.len() > MAX_DATA_LEN => None,
            VIRTIO_BLK_T_IN => locate(header.sector, data.len() as u64).map(Operation::Read),
            VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES if read_only => {
                None
            }
            VIRTIO_BLK_T_OUT => locate(header.sector, data.len() as u64).map(Operation::Write),
            VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES => ranged(),
            VIRTIO_BLK_T_FLUSH if read_only => Some(Operation::Refuse(VIRTIO_BLK_S_OK)),
            VIRTIO_BLK_T_FLUSH => Some(Operation::Flush),
            VIRTIO_BLK_T_GET_ID => Some(Operation::Identify),
            _ => Some(Operation::Refuse(VIRTIO_BLK_S_UNSUPP)),
        };
        let operation = operation.unwrap_or(Operation::Refuse(VIRTIO_BLK_S_IOERR));
        Ok(Self {
            ticket: Ticket {
                operation,
                write_through: false,
                head,
                status,
            },
            data,
        })
    }

    /// Blocks for as long as the disk takes.
    pub fn execute(&self, disk: &dyn Disk) -> io::Result<()> {
        match self.ticket.operation {
            Operation::Read(offset) => return disk.read(offset, &self.data),
            Operation::Flush => return disk.flush(),
            Operation::Identify | Operation::Refuse(_) => return Ok(()),
            Operation::Write(offset) => disk.write(offset, &self.data)?,
            Operation::Discard { offset, len } => disk.discard(offset, len)?,
            Operation::WriteZeroes {
                offset,
                len,
                may_free,
            } => disk.write_zeroes(offset, len, may_free)?,
        }
        if self.ticket.write_through {
            disk.flush()
        } else {
            Ok(())
        }
    }

    pub fn complete(self, status: u32, queue: &mut Virtqueue) -> Result<(), Fault> {
        let filled = match self.ticket.operation {
            Operation::Read(_) | Operation::Identify if status == VIRTIO_BLK_S_OK => {
                self.data.len()
            }
            _ => 0,
        };
        self.ticket.status.write(0, &[status as u8]);
        queue.complete(self.ticket.head, filled + 1)
    }
}

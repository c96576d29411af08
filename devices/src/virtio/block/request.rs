//! Reads a request off the queue, and writes its status.

use virtio_bindings::virtio_blk::*;
use zerocopy::{FromBytes, IntoBytes};

use crate::Buffers;
use crate::disk::SECTOR;
use crate::disk::engine::{Operation, Request};
use crate::virtio::drive::Reply;
use crate::virtio::queue::Chain;
use crate::virtio::{DeviceError, Virtqueue};

/// The most that one discard or zeroing covers: 1 GiB.
pub const MAX_RANGE_SECTORS: u32 = 1 << 21;
/// FreeBSD refuses a disk that takes less than its `MAXPHYS` in one segment.
pub const MAX_SEGMENT_LEN: u32 = 1 << 20;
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

/// What a request turns out to need.
pub enum Action {
    Io(Operation),
    Identify,
    /// This status, and nothing else.
    Answer(u32),
}

/// The status byte of a request, and the chain that it ends.
pub struct Status {
    head: u16,
    byte: Buffers<'static>,
}

impl Status {
    /// `filled` is how much of the request's data the device has written.
    pub fn send(
        self,
        status: u32,
        filled: usize,
        queue: &mut Virtqueue,
    ) -> Result<(), DeviceError> {
        self.byte.write(0, &[status as u8]);
        queue.complete(self.head, filled + 1)
    }
}

impl Reply for Status {
    fn complete(
        Request { info, data }: Request<Self>,
        succeeded: bool,
        queue: &mut Virtqueue,
    ) -> Result<(), DeviceError> {
        let (status, filled) = match (succeeded, info.operation) {
            (false, _) => (VIRTIO_BLK_S_IOERR, 0),
            (true, Operation::Read(_)) => (VIRTIO_BLK_S_OK, data.len()),
            (true, _) => (VIRTIO_BLK_S_OK, 0),
        };
        info.reply.send(status, filled, queue)
    }
}

/// Checks a request against the disk, and returns it with its data.
pub fn parse(
    chain: Chain,
    disk_size: u64,
    read_only: bool,
) -> Result<(Action, Buffers<'static>, Status), DeviceError> {
    let Chain {
        head,
        readable,
        mut writable,
    } = chain;
    let header: Header = readable
        .read_value(0)
        .ok_or(DeviceError::guest("a block request has no header"))?;
    let byte = writable
        .split_last_byte()
        .ok_or(DeviceError::guest("a block request has no status byte"))?;
    let data = match header.kind {
        VIRTIO_BLK_T_IN | VIRTIO_BLK_T_GET_ID => writable,
        _ => readable.narrow(size_of::<Header>()..usize::MAX),
    };

    let locate = |sector: u64, len: u64| {
        let offset = sector.checked_mul(SECTOR)?;
        (len.is_multiple_of(SECTOR) && offset.checked_add(len)? <= disk_size).then_some(offset)
    };
    let transfer = |operation: fn(u64) -> Operation| {
        locate(header.sector, data.len() as u64).map(|offset| Action::Io(operation(offset)))
    };
    let ranged = || {
        let range: SectorRange = data.read_value(0)?;
        let single = data.len() == size_of::<SectorRange>() && range.sectors <= MAX_RANGE_SECTORS;
        let len = u64::from(range.sectors) * SECTOR;
        let offset = locate(range.sector, len).filter(|_| single)?;
        Some(match (header.kind, range.flags) {
            (VIRTIO_BLK_T_DISCARD, 0) => Action::Io(Operation::Discard { offset, len }),
            (VIRTIO_BLK_T_WRITE_ZEROES, 0 | VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP) => {
                Action::Io(Operation::WriteZeroes {
                    offset,
                    len,
                    may_free: range.flags != 0,
                })
            }
            _ => Action::Answer(VIRTIO_BLK_S_UNSUPP),
        })
    };
    let action = match header.kind {
        _ if data.len() > MAX_DATA_LEN => None,
        VIRTIO_BLK_T_IN => transfer(Operation::Read),
        VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES if read_only => None,
        VIRTIO_BLK_T_OUT => transfer(Operation::Write),
        VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES => ranged(),
        VIRTIO_BLK_T_FLUSH if read_only => Some(Action::Answer(VIRTIO_BLK_S_OK)),
        VIRTIO_BLK_T_FLUSH => Some(Action::Io(Operation::Flush)),
        VIRTIO_BLK_T_GET_ID => Some(Action::Identify),
        _ => Some(Action::Answer(VIRTIO_BLK_S_UNSUPP)),
    };
    let action = action.unwrap_or(Action::Answer(VIRTIO_BLK_S_IOERR));
    Ok((action, data, Status { head, byte }))
}

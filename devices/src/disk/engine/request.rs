//! What a device asks of a disk, whatever protocol its guest speaks.

use std::io;

use crate::Buffers;
use crate::disk::Disk;

/// What a request asks for. Offsets and lengths are in bytes, and lie within the disk.
#[derive(Clone, Copy, Debug, PartialEq)]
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
}

/// A request apart from its data.
pub struct RequestInfo<T> {
    /// When the request was taken from its queue.
    pub started: std::time::Instant,
    pub operation: Operation,
    /// A change must be durable before it completes.
    pub write_through: bool,
    /// What the device needs to answer the guest.
    pub reply: T,
}

/// A request that has been checked, with the guest memory that holds its data.
pub struct Request<T> {
    pub info: RequestInfo<T>,
    pub data: Buffers<'static>,
}

/// A finished request, and how it went.
pub type Outcome<T> = (Request<T>, io::Result<()>);

impl<T> Request<T> {
    /// Blocks for as long as the disk takes.
    pub(super) fn execute(&self, disk: &dyn Disk) -> io::Result<()> {
        match self.info.operation {
            Operation::Read(offset) => return disk.read(offset, &self.data),
            Operation::Flush => return disk.flush(),
            Operation::Write(offset) => disk.write(offset, &self.data)?,
            Operation::Discard { offset, len } => disk.discard(offset, len)?,
            Operation::WriteZeroes {
                offset,
                len,
                may_free,
            } => disk.write_zeroes(offset, len, may_free)?,
        }
        if self.info.write_through {
            disk.flush()
        } else {
            Ok(())
        }
    }
}

//! One read path serves both the threads that may wait and the worker, which may not.

use std::io::{self, ErrorKind};
use std::sync::{Mutex, MutexGuard};

use crate::disk::Disk;
use crate::{Buffers, lock};

/// Whether a read may wait for the host's disk or for a lock. If not, it fails with `WouldBlock`.
#[derive(Clone, Copy, PartialEq)]
pub enum Wait {
    Yes,
    No,
}

impl Wait {
    pub fn read(self, disk: &dyn Disk, offset: u64, target: &Buffers<'_>) -> io::Result<()> {
        match self {
            Self::Yes => disk.read(offset, target),
            Self::No if disk.read_cached(offset, target) => Ok(()),
            Self::No => Err(ErrorKind::WouldBlock.into()),
        }
    }

    pub fn lock<T>(self, mutex: &Mutex<T>) -> io::Result<MutexGuard<'_, T>> {
        match self {
            Self::Yes => Ok(lock(mutex)),
            Self::No => mutex.try_lock().map_err(|_| ErrorKind::WouldBlock.into()),
        }
    }
}

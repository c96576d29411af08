//! Holds each slot to one VM at a time.
//!
//! A slot is in use while its file is locked. The VMM inherits the lock and the kernel drops it when
//! the VMM ends, so the count stays right when `husk-node` restarts.

use std::fs::{File, TryLockError};
use std::io;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use crate::files::{at, remove};

/// How long a VMM that has just been told to end may take to let go of its slot.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_PERIOD: Duration = Duration::from_millis(50);

/// The folder of the slots' lock files, which are empty.
pub struct SlotLocks(pub PathBuf);

impl SlotLocks {
    /// Locks the first of `slots` that is free. Returns `None` if each one has a VM.
    pub fn acquire(&self, slots: &[u16]) -> io::Result<Option<(u16, File)>> {
        let deadline = Instant::now() + RELEASE_TIMEOUT;
        while Instant::now() < deadline {
            for &slot in slots {
                if let Some(lock) = self.try_lock(slot)? {
                    return Ok(Some((slot, lock)));
                }
            }
            thread::sleep(POLL_PERIOD);
        }
        Ok(None)
    }

    fn try_lock(&self, slot: u16) -> io::Result<Option<File>> {
        let path = self.0.join(slot.to_string());
        // The VMM gets this descriptor, so it must not allow writing to the node's disk.
        let file = File::create(&path)
            .and_then(|_| File::open(&path))
            .map_err(at(&path))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(at(&path)(error)),
        }
    }

    /// Frees a slot that the kubelet has given to another pod, whoever may still hold its lock.
    pub fn reset(&self, slot: u16) -> io::Result<()> {
        remove(&self.0.join(slot.to_string()))
    }
}

//! Image locks that QEMU and `qemu-img` take and honour too.
//!
//! A shared lock on byte 100 + N says "I use permission N", and one on byte 200 + N says "nobody
//! else may". The kernel drops them when the file is closed, however the process ends.

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use crate::sys::{is_byte_locked_by_another, set_byte_lock};

const USES: i64 = 100;
const FORBIDS: i64 = 200;
const READ: i64 = 0;
const WRITE: i64 = 1;
const RESIZE: i64 = 3;

const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(2);

/// Whether another VM or program has locked the image. Another host's locks show only on a file
/// system that shares them, and never on a block device.
pub fn is_in_use(file: &File) -> io::Result<bool> {
    is_byte_locked_by_another(file, USES + READ)
}

/// One file of a chain, and whether it is locked for writing or only for reading.
struct FileLock {
    name: String,
    file: File,
    writable: bool,
    is_shareable: bool,
}

impl FileLock {
    /// Pairs of a byte to lock, and the byte that would contradict it.
    fn bytes(&self) -> impl Iterator<Item = (i64, i64)> {
        let used: &[i64] = if self.writable {
            &[READ, WRITE, RESIZE]
        } else {
            &[READ]
        };
        let uses = used.iter().map(|right| (USES + right, FORBIDS + right));
        let forbidden: &[i64] = if self.is_shareable {
            &[]
        } else {
            &[WRITE, RESIZE]
        };
        uses.chain(
            forbidden
                .iter()
                .map(|right| (FORBIDS + right, USES + right)),
        )
    }

    /// It locks first and checks afterwards. So of two programs that start at once, at least one
    /// sees the other.
    fn take(&self) -> io::Result<()> {
        self.bytes()
            .try_for_each(|(own, _)| set_byte_lock(&self.file, own, true))?;
        for (_, conflicting) in self.bytes() {
            if is_byte_locked_by_another(&self.file, conflicting)? {
                let how = if self.writable { "using" } else { "writing" };
                return Err(io::Error::new(
                    io::ErrorKind::ResourceBusy,
                    format!("another VM, drive or program is {how} it"),
                ));
            }
        }
        Ok(())
    }
}

/// The locks of all files of one backing chain. They are taken and released together.
#[derive(Default)]
pub struct Locks {
    files: Vec<FileLock>,
    held: bool,
}

impl Locks {
    pub(crate) fn add(&mut self, name: &str, file: File, writable: bool) {
        self.files.push(FileLock {
            name: name.into(),
            file,
            writable,
            is_shareable: false,
        });
    }

    pub(super) fn allow_other_writers(&mut self) {
        for lock in &mut self.files {
            lock.is_shareable = true;
        }
    }

    /// Acquires these in place of `old`, which may be on the same files. If that fails, `old` is
    /// held as before.
    pub fn take_over_from(&mut self, old: &mut Self) -> io::Result<()> {
        old.release();
        self.acquire()
            .or_else(|error| old.acquire().and(Err(error)))
    }

    /// Waits a little for a holder to go: the io_uring of a killed VMM keeps its file, and so its
    /// locks, until the last write has landed.
    pub fn acquire(&mut self) -> io::Result<()> {
        let began = Instant::now();
        loop {
            match self.try_acquire() {
                Err(_) if began.elapsed() < ACQUIRE_TIMEOUT => {
                    std::thread::sleep(ACQUIRE_TIMEOUT / 1000)
                }
                result => return result,
            }
        }
    }

    /// Acquires or releases them.
    pub fn set_held(&mut self, is_held: bool) -> io::Result<()> {
        if is_held {
            return self.acquire();
        }
        self.release();
        Ok(())
    }

    fn try_acquire(&mut self) -> io::Result<()> {
        self.held = true;
        let taken = self.files.iter().try_for_each(|lock| {
            let named = |error: io::Error| {
                io::Error::new(
                    error.kind(),
                    format!("cannot lock {:?}: {error}", lock.name),
                )
            };
            lock.take().map_err(named)
        });
        taken.inspect_err(|_| self.release())
    }

    /// Closing is not enough, since the launcher that passed a descriptor may hold a copy.
    pub fn release(&mut self) {
        if std::mem::take(&mut self.held) {
            for lock in &self.files {
                lock.bytes()
                    .for_each(|(own, _)| drop(set_byte_lock(&lock.file, own, false)));
            }
        }
    }
}

impl Drop for Locks {
    fn drop(&mut self) {
        self.release();
    }
}

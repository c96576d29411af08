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

const PATIENCE: Duration = Duration::from_secs(2);

struct Claim {
    name: String,
    file: File,
    writable: bool,
}

impl Claim {
    /// Pairs of a byte to lock, and the byte that would contradict it.
    fn bytes(&self) -> impl Iterator<Item = (i64, i64)> {
        let used: &[i64] = if self.writable {
            &[READ, WRITE, RESIZE]
        } else {
            &[READ]
        };
        let uses = used.iter().map(|right| (USES + right, FORBIDS + right));
        uses.chain([WRITE, RESIZE].map(|right| (FORBIDS + right, USES + right)))
    }

    /// Locking before looking means that of two rivals, at least one sees the other.
    fn take(&self) -> io::Result<()> {
        self.bytes()
            .try_for_each(|(own, _)| set_byte_lock(&self.file, own, true))?;
        for (_, contrary) in self.bytes() {
            if is_byte_locked_by_another(&self.file, contrary)? {
                let how = if self.writable { "using" } else { "writing" };
                return Err(io::Error::other(format!(
                    "another VM, drive or program is {how} it"
                )));
            }
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Locks {
    claims: Vec<Claim>,
    held: bool,
}

impl Locks {
    pub(super) fn add(&mut self, name: &str, file: File, writable: bool) {
        self.claims.push(Claim {
            name: name.into(),
            file,
            writable,
        });
    }

    /// Waits a little for a holder to go: the io_uring of a killed VMM keeps its file, and so its
    /// locks, until the last write has landed.
    pub fn acquire(&mut self) -> io::Result<()> {
        let began = Instant::now();
        loop {
            match self.try_acquire() {
                Err(_) if began.elapsed() < PATIENCE => std::thread::sleep(PATIENCE / 1000),
                result => return result,
            }
        }
    }

    fn try_acquire(&mut self) -> io::Result<()> {
        self.held = true;
        let taken = self.claims.iter().try_for_each(|claim| {
            let named = |error| io::Error::other(format!("cannot lock {:?}: {error}", claim.name));
            claim.take().map_err(named)
        });
        taken.inspect_err(|_| self.release())
    }

    /// Closing is not enough, since a lent descriptor has copies.
    pub fn release(&mut self) {
        if std::mem::take(&mut self.held) {
            for claim in &self.claims {
                claim
                    .bytes()
                    .for_each(|(own, _)| drop(set_byte_lock(&claim.file, own, false)));
            }
        }
    }
}

impl Drop for Locks {
    fn drop(&mut self) {
        self.release();
    }
}

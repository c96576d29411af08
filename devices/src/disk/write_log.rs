//! Which parts of a file have been written, so that it can be copied while it is in use.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::dirty::append;
use crate::lock;

/// The blocks of a file that have changed since they were last taken. It is off at first.
///
/// It is a set and not a bitmap, because an image file grows.
#[derive(Default)]
pub struct WriteLog {
    is_on: AtomicBool,
    blocks: Mutex<BTreeSet<u64>>,
}

impl WriteLog {
    /// The size of a block, which is that of a qcow2 cluster by default.
    pub const BLOCK: u64 = 64 << 10;

    /// Starts or stops logging. Either way the log is empty afterwards.
    pub fn set_on(&self, is_on: bool) {
        let mut blocks = lock(&self.blocks);
        blocks.clear();
        self.is_on.store(is_on, Ordering::SeqCst);
    }

    /// This must follow the write, for the reason that [`crate::dirty`] gives.
    pub(super) fn record(&self, offset: u64, len: u64) {
        if self.is_on.load(Ordering::SeqCst) {
            lock(&self.blocks).extend(offset / Self::BLOCK..(offset + len).div_ceil(Self::BLOCK));
        }
    }

    pub fn logged_bytes(&self) -> u64 {
        lock(&self.blocks).len() as u64 * Self::BLOCK
    }

    /// Empties the log, and gives its ranges of bytes in order. The last may pass the file's end.
    pub fn take(&self) -> Vec<Range<u64>> {
        let (blocks, mut ranges) = (std::mem::take(&mut *lock(&self.blocks)), Vec::new());
        for block in blocks {
            append(&mut ranges, block * Self::BLOCK..(block + 1) * Self::BLOCK);
        }
        ranges
    }
}

//! Reads the log of the pages that vCPUs and devices have written.

use std::ops::Range;
use std::sync::Arc;

use devices::dirty::DirtyBitmap;

use super::Memory;
use crate::error::Result;

/// Takes pages out of the log, for a snapshot or a migration.
///
/// The next diff snapshot needs every page that was written since the last snapshot. So what was
/// taken goes back into the log when this is dropped, unless a snapshot now has it.
pub struct DirtyPages {
    memory: Arc<Memory>,
    taken: DirtyBitmap,
}

impl DirtyPages {
    pub fn new(memory: Arc<Memory>) -> Self {
        let taken = DirtyBitmap::new(memory.end());
        taken.set_on(memory.tracks_dirty_pages);
        Self { memory, taken }
    }

    /// How many bytes `take` would give.
    pub fn bytes(&self) -> Result<u64> {
        self.memory.collect_dirty_pages()?;
        Ok(self.memory.dirty.marked_bytes())
    }

    /// The addresses that have been written since the last call.
    pub fn take(&self) -> Result<Vec<Range<u64>>> {
        self.memory.collect_dirty_pages()?;
        Ok(self.take_counted())
    }

    /// As `take`, but of the vCPUs' writes only those that `bytes` has seen.
    pub fn take_counted(&self) -> Vec<Range<u64>> {
        let ranges = self.memory.dirty.take();
        for range in &ranges {
            self.taken.mark(range.clone());
        }
        ranges
    }

    /// A snapshot has all that was taken.
    pub fn mark_saved(&self) {
        self.taken.take();
    }
}

impl Drop for DirtyPages {
    fn drop(&mut self) {
        for range in self.taken.take() {
            self.memory.dirty.mark(range);
        }
    }
}

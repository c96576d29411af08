//! Raises the size of an image that is in use.
//!
//! The size in the header changes last, so a crash leaves the old disk or the new one.

use std::io;
use std::mem::offset_of;
use std::sync::atomic::Ordering;

use qcow2::{Header, MAX_L1_LEN, l1_len};

use super::Qcow2;
use crate::disk::{Disk, check_growth};
use crate::lock;

impl Qcow2 {
    pub(super) fn grow_to(&self, size: u64) -> io::Result<()> {
        let _one_at_a_time = lock(&self.growing);
        let old_size = self.size();
        if size == old_size {
            return Ok(());
        }
        check_growth(old_size, size, self.store.file.is_writable())?;
        let needed = l1_len(size, self.layout.cluster_len);
        if needed > MAX_L1_LEN {
            return Err(io::Error::other(format!(
                "a qcow2 image with clusters of {} bytes cannot hold {size} bytes",
                self.layout.cluster_len
            )));
        }
        self.autoclear()?;

        // The new part must read as zeroes, but these may have old data there.
        let last_cluster_end = old_size.next_multiple_of(self.layout.cluster_len);
        let backing_end = self.backing.as_ref().map_or(0, |backing| backing.size());
        let raw_end = self.raw_data_file().map_or(0, Disk::size);
        let stale_end = last_cluster_end.max(backing_end).max(raw_end).min(size);

        if let Some(file) = self.data_file.as_ref().filter(|file| file.size() < size) {
            file.grow(Some(size))?;
        }
        self.grow_l1_table(needed)?;
        if stale_end > old_size {
            self.write_zeroes(old_size, stale_end - old_size, true)?;
        }
        self.flush()?;
        self.store
            .set_header_fields(offset_of!(Header, size), &[&size.to_be_bytes()])?;
        self.size.store(size, Ordering::Release);
        Ok(())
    }

    /// Makes the L1 table at least `len` bytes long. It moves if its clusters cannot hold that.
    fn grow_l1_table(&self, len: u64) -> io::Result<()> {
        let metadata = &mut *self.write_lock()?;
        let old = metadata.l1_table.clone();
        let (old_len, cluster_len) = (old.end - old.start, self.layout.cluster_len);
        if len <= old_len {
            return Ok(());
        }
        // Pending entries are known by their offsets in the old table.
        self.commit(metadata)?;
        let moves = len > old_len.next_multiple_of(cluster_len);
        let start = if moves {
            let start = metadata.refcounts.allocate(&self.store, len)?;
            self.store.copy(old.clone(), start)?;
            start
        } else {
            old.start
        };
        self.store.clear(start + old_len, len - old_len)?;
        self.store.file.flush()?;

        let entries = (len / 8) as u32;
        let fields: [&[u8]; 2] = [&entries.to_be_bytes(), &start.to_be_bytes()];
        self.store
            .set_header_fields(offset_of!(Header, l1_size), &fields)?;
        metadata.l1_table = start..start + len;
        if moves {
            for cluster in old.step_by(cluster_len as usize) {
                metadata.refcounts.release(&self.store, cluster)?;
            }
        }
        Ok(())
    }
}

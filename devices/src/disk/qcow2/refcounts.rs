//! Which clusters of the image file are in use.

use std::io;

use super::header::{Header, REFCOUNT_TABLE_FIELDS};
use super::store::Store;
use super::{OFFSET_MASK, corrupt};
use crate::disk::Disk;

/// Clusters are named by their offset in the file.
pub struct Refcounts {
    table_offset: u64,
    table_len: u64,
    cluster_len: u64,
    bits: u64,
    /// No cluster below this one is free.
    first_free: u64,
}

impl Refcounts {
    pub fn new(header: &Header) -> Self {
        Self {
            table_offset: header.refcount_table_offset,
            table_len: header.refcount_table_len,
            cluster_len: header.cluster_len,
            bits: header.refcount_bits,
            first_free: header.cluster_len,
        }
    }

    pub fn is_table(&self, cluster: u64) -> bool {
        (self.table_offset..self.table_offset + self.table_len).contains(&cluster)
    }

    /// A free cluster. It stays free until `claim`, so a failure before then leaks nothing.
    pub fn find_free(&mut self, store: &Store) -> io::Result<u64> {
        loop {
            let cluster = self.first_free;
            match self.block(store, cluster)? {
                Some(block) if self.count(store, block, cluster)? == 0 => return Ok(cluster),
                Some(_) => self.first_free += self.cluster_len,
                None => self.add_block(store, cluster)?,
            }
        }
    }

    pub fn claim(&mut self, store: &Store, cluster: u64) -> io::Result<()> {
        let block = self
            .block(store, cluster)?
            .ok_or_else(|| corrupt("a refcount block is gone"))?;
        self.set_count(store, block, cluster, 1)
    }

    /// Drops one reference, and gives the space back to the host with the last.
    pub fn release(&mut self, store: &Store, cluster: u64) -> io::Result<()> {
        let unowned = || corrupt("a cluster in use has no refcount");
        let block = self.block(store, cluster)?.ok_or_else(unowned)?;
        let left = self
            .count(store, block, cluster)?
            .checked_sub(1)
            .ok_or_else(unowned)?;
        self.set_count(store, block, cluster, left)?;
        if left == 0 {
            self.first_free = self.first_free.min(cluster);
            store.file.discard(cluster, self.cluster_len)?;
        }
        Ok(())
    }

    /// How much of the file one refcount block covers.
    fn block_span(&self) -> u64 {
        self.cluster_len * 8 / self.bits * self.cluster_len
    }

    fn block(&self, store: &Store, cluster: u64) -> io::Result<Option<u64>> {
        let slot = cluster / self.block_span() * 8;
        if slot >= self.table_len {
            return Ok(None);
        }
        match store.word(self.table_offset + slot)? {
            0 => Ok(None),
            block if block & !OFFSET_MASK == 0 && block.is_multiple_of(self.cluster_len) => {
                Ok(Some(block))
            }
            _ => Err(corrupt("a refcount block is misplaced")),
        }
    }

    /// The word that holds a cluster's count, and the count's shift in it.
    fn locate(&self, block: u64, cluster: u64) -> (u64, u64) {
        let bit = cluster % self.block_span() / self.cluster_len * self.bits;
        let shift = match self.bits {
            // Bytes run from the word's top, but narrow counts from their byte's bottom.
            ..8 => 56 - bit % 64 / 8 * 8 + bit % 8,
            _ => 64 - self.bits - bit % 64,
        };
        (block + bit / 64 * 8, shift)
    }

    fn mask(&self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }

    fn count(&self, store: &Store, block: u64, cluster: u64) -> io::Result<u64> {
        let (word, shift) = self.locate(block, cluster);
        Ok(store.word(word)? >> shift & self.mask())
    }

    fn set_count(&self, store: &Store, block: u64, cluster: u64, count: u64) -> io::Result<()> {
        let (word, shift) = self.locate(block, cluster);
        store.set_word(
            word,
            store.word(word)? & !(self.mask() << shift) | count << shift,
        )
    }

    /// Makes `block`, which no refcount block covers, the one that covers it.
    fn add_block(&mut self, store: &Store, block: u64) -> io::Result<()> {
        let slot = block / self.block_span() * 8;
        store.clear(block, self.cluster_len)?;
        self.set_count(store, block, block, 1)?;
        if slot >= self.table_len {
            return self.grow_table(store, block, slot);
        }
        store.file.flush()?;
        store.set_word(self.table_offset + slot, block)
    }

    /// Puts a larger table right behind the new `block`, which then covers it too.
    fn grow_table(&mut self, store: &Store, block: u64, slot: u64) -> io::Result<()> {
        let (offset, len) = (block + self.cluster_len, self.table_len + self.cluster_len);
        if self.cluster_len + len > self.block_span() {
            let cause = "the refcount table cannot grow; convert the image to larger clusters";
            return Err(io::Error::new(io::ErrorKind::StorageFull, cause));
        }
        let step = self.cluster_len as usize;
        store.clear(offset, len)?;
        for cluster in (offset..offset + len).step_by(step) {
            self.set_count(store, block, cluster, 1)?;
        }
        for old_slot in (0..self.table_len).step_by(8) {
            store.set_word(offset + old_slot, store.word(self.table_offset + old_slot)?)?;
        }
        store.set_word(offset + slot, block)?;
        store.file.flush()?;

        // Both fields lie in one sector, so they change together.
        let clusters = (len / self.cluster_len) as u32;
        let mut fields = [&offset.to_be_bytes()[..], &clusters.to_be_bytes()].concat();
        store
            .file
            .write(REFCOUNT_TABLE_FIELDS, &fields.as_mut_slice().into())?;
        let old = self.table_offset..self.table_offset + self.table_len;
        (self.table_offset, self.table_len) = (offset, len);
        store.file.flush()?;
        old.step_by(step)
            .try_for_each(|cluster| self.release(store, cluster))
    }
}

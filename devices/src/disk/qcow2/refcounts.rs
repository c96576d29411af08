//! Which clusters of the image file are in use.

use std::io;
use std::mem::offset_of;

use qcow2::{Header, MAX_REFCOUNT_TABLE_LEN, corrupt};

use super::layout::Layout;
use super::store::{OFFSET_MASK, Store};
use crate::disk::Disk;

/// The allocator of an image's clusters, which it names by their offsets in the file.
pub struct Refcounts {
    table_offset: u64,
    table_len: u64,
    cluster_len: u64,
    bits: u64,
    /// No cluster below this one is free.
    first_free: u64,
}

impl Refcounts {
    pub fn new(layout: &Layout) -> Self {
        Self {
            table_offset: layout.refcount_table.start,
            table_len: layout.refcount_table.end - layout.refcount_table.start,
            cluster_len: layout.cluster_len,
            bits: layout.refcount_bits,
            first_free: layout.cluster_len,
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
                None => drop(self.add_blocks(store, cluster, 0)?),
            }
        }
    }

    /// Claims adjacent clusters that hold `len` bytes, and returns the first.
    pub fn allocate(&mut self, store: &Store, len: u64) -> io::Result<u64> {
        let (len, step) = (
            len.next_multiple_of(self.cluster_len),
            self.cluster_len as usize,
        );
        let covered_end = self.covered_end(store)?;
        let mut start = self.first_free;
        for cluster in (self.first_free..covered_end).step_by(step) {
            match self.block(store, cluster)? {
                Some(block) if self.count(store, block, cluster)? == 0 => {}
                _ => start = cluster + self.cluster_len,
            }
            if cluster + self.cluster_len - start == len {
                (start..start + len)
                    .step_by(step)
                    .try_for_each(|cluster| self.claim(store, cluster))?;
                return Ok(start);
            }
        }
        self.add_blocks(store, covered_end, len)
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
            // The word is big-endian, but counts under 8 bits start at their byte's lowest bit.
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

    /// The end of the part of the file that the last refcount block covers.
    fn covered_end(&self, store: &Store) -> io::Result<u64> {
        for index in (0..self.table_len / 8).rev() {
            if store.word(self.table_offset + index * 8)? != 0 {
                return (index + 1)
                    .checked_mul(self.block_span())
                    .filter(|end| *end <= OFFSET_MASK)
                    .ok_or_else(|| corrupt("a refcount block is misplaced"));
            }
        }
        Err(corrupt("its refcount table is empty"))
    }

    /// Starts to use the file at `start`, which no refcount block covers yet.
    ///
    /// It puts three things there: new refcount blocks, a larger refcount table if the old one has
    /// no room for them, and `extra` bytes for the caller, whose offset it returns. The blocks
    /// cover all three, so nothing else has to be allocated on the way.
    fn add_blocks(&mut self, store: &Store, start: u64, extra: u64) -> io::Result<u64> {
        let (span, cluster_len) = (self.block_span(), self.cluster_len);
        let (blocks, new_table_len) = self.plan_blocks(start, extra)?;
        let new_table = start + blocks * cluster_len;
        let end = new_table + new_table_len + extra;
        store.clear(start, new_table + new_table_len - start)?;
        for cluster in (start..end).step_by(cluster_len as usize) {
            let block = start + (cluster / span - start / span) * cluster_len;
            self.set_count(store, block, cluster, 1)?;
        }
        let link_blocks = |table: u64| {
            (0..blocks).try_for_each(|index| {
                store.set_word(
                    table + (start / span + index) * 8,
                    start + index * cluster_len,
                )
            })
        };
        if new_table_len == 0 {
            // No entry may point to a block that a crash could still lose.
            store.file.flush()?;
            link_blocks(self.table_offset)?;
            return Ok(end - extra);
        }

        let old_table = self.table_offset..self.table_offset + self.table_len;
        store.copy(old_table.clone(), new_table)?;
        link_blocks(new_table)?;
        store.file.flush()?;
        let clusters = (new_table_len / cluster_len) as u32;
        let fields: [&[u8]; 2] = [&new_table.to_be_bytes(), &clusters.to_be_bytes()];
        store.set_header_fields(offset_of!(Header, refcount_table_offset), &fields)?;
        (self.table_offset, self.table_len) = (new_table, new_table_len);
        for cluster in old_table.step_by(cluster_len as usize) {
            self.release(store, cluster)?;
        }
        Ok(end - extra)
    }

    /// How many blocks [`Self::add_blocks`] needs, and the length of its new table, or 0 for none.
    fn plan_blocks(&self, start: u64, extra: u64) -> io::Result<(u64, u64)> {
        let span = self.block_span();
        let mut blocks = 1;
        loop {
            let needed = (start / span + blocks) * 8;
            if needed > MAX_REFCOUNT_TABLE_LEN {
                return Err(io::Error::other(
                    "the image is as large as its clusters allow; `qemu-img convert` can give it larger ones",
                ));
            }
            // Doubling keeps the copying in proportion to the image.
            let table_len = if needed <= self.table_len {
                0
            } else {
                needed
                    .max(2 * self.table_len)
                    .next_multiple_of(self.cluster_len)
                    .min(MAX_REFCOUNT_TABLE_LEN)
            };
            let len = blocks * self.cluster_len + table_len + extra;
            match (start % span + len).div_ceil(span) {
                enough if enough <= blocks => return Ok((blocks, table_len)),
                more => blocks = more,
            }
        }
    }
}

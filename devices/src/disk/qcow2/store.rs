//! The image file, with a bounded cache of its tables.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::wait::Wait;
use crate::disk::{Disk, HostFile, fill_with_zeroes};
use crate::lock;

/// The bits of a table entry that hold an offset in the file.
pub const OFFSET_MASK: u64 = 0x00ff_ffff_ffff_fe00;

/// The smallest cluster, so a block never holds anything but table.
const BLOCK: usize = 512;
/// Each image can keep this many blocks, which with 64 KiB clusters map 8 GiB.
const OWN_BLOCKS: usize = 2048;
/// How many more all images can take together, enough for another 72 GiB. A pod's memory limit
/// leaves no room for each of its disks to keep that much.
static SPARE_BLOCKS: AtomicUsize = AtomicUsize::new(18 << 10);

/// Blocks of the file, by their offsets. When it is full, the oldest goes.
#[derive(Default)]
struct BlockCache {
    blocks: HashMap<u64, Box<[u8; BLOCK]>>,
    arrivals: VecDeque<u64>,
}

impl BlockCache {
    fn insert(&mut self, start: u64, block: Box<[u8; BLOCK]>) {
        let take_spare = || SPARE_BLOCKS.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        if self.arrivals.len() >= OWN_BLOCKS
            && take_spare().is_err()
            && let Some(oldest) = self.arrivals.pop_front()
        {
            self.blocks.remove(&oldest);
        }
        self.arrivals.push_back(start);
        self.blocks.insert(start, block);
    }
}

impl Drop for BlockCache {
    fn drop(&mut self) {
        SPARE_BLOCKS.fetch_add(self.arrivals.len().saturating_sub(OWN_BLOCKS), Relaxed);
    }
}

/// Reads and writes the 64-bit words of an image's tables. Writes go straight to the file.
pub struct Store {
    pub file: HostFile,
    cache: Mutex<BlockCache>,
}

impl Store {
    pub fn new(file: HostFile) -> Self {
        Self {
            file,
            cache: Mutex::default(),
        }
    }

    /// The big-endian word at `offset`, which is a multiple of 8.
    pub fn word(&self, offset: u64) -> io::Result<u64> {
        self.read_word(offset, Wait::Yes)
    }

    pub fn read_word(&self, offset: u64, wait: Wait) -> io::Result<u64> {
        let (start, within) = split(offset);
        let word = |block: &[u8; BLOCK]| u64::from_be_bytes(block.as_chunks().0[within / 8]);
        if let Some(block) = lock(&self.cache).blocks.get(&start) {
            return Ok(word(block));
        }
        // Tables change only while no request reads them, so the cache need not stay locked.
        let mut block = Box::new([0; BLOCK]);
        wait.read(&self.file, start, &block.as_mut_slice().into())?;
        let word = word(&block);
        lock(&self.cache).insert(start, block);
        Ok(word)
    }

    pub fn set_word(&self, offset: u64, value: u64) -> io::Result<()> {
        let (start, within) = split(offset);
        let mut bytes = value.to_be_bytes();
        self.file.write(offset, &bytes.as_mut_slice().into())?;
        if let Some(block) = lock(&self.cache).blocks.get_mut(&start) {
            block.as_chunks_mut().0[within / 8] = bytes;
        }
        Ok(())
    }

    /// Changes neighbouring fields of the header, durably. They lie in one sector, so a crash
    /// leaves all of them changed or none.
    pub fn set_header_fields(&self, offset: usize, fields: &[&[u8]]) -> io::Result<()> {
        self.file
            .write(offset as u64, &fields.concat().as_mut_slice().into())?;
        self.file.flush()
    }

    /// Makes an empty table.
    pub fn clear(&self, offset: u64, len: u64) -> io::Result<()> {
        self.invalidate(offset, len);
        fill_with_zeroes(&self.file, offset, len)
    }

    /// Copies a table to `target`.
    pub fn copy(&self, table: Range<u64>, target: u64) -> io::Result<()> {
        let mut bytes = vec![0; (table.end - table.start) as usize];
        self.invalidate(target, bytes.len() as u64);
        self.file.read(table.start, &bytes.as_mut_slice().into())?;
        self.file.write(target, &bytes.as_mut_slice().into())
    }

    fn invalidate(&self, offset: u64, len: u64) {
        let mut cache = lock(&self.cache);
        for start in (split(offset).0..offset + len).step_by(BLOCK) {
            cache.blocks.remove(&start);
        }
    }
}

fn split(offset: u64) -> (u64, usize) {
    (offset - offset % BLOCK as u64, offset as usize % BLOCK)
}

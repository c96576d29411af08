//! The image file, with a bounded cache of its tables.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::sync::Mutex;

use crate::disk::{Disk, HostFile, fill_with_zeroes};
use crate::lock;

/// The smallest cluster, so a block never holds anything but table.
const BLOCK: usize = 512;
/// With 64 KiB clusters, this many blocks map 8 GiB.
const CACHED_BLOCKS: usize = 2048;

pub struct Store {
    pub file: HostFile,
    blocks: Mutex<HashMap<u64, Box<[u8; BLOCK]>>>,
}

impl Store {
    pub fn new(file: HostFile) -> Self {
        Self {
            file,
            blocks: Mutex::default(),
        }
    }

    /// The big-endian word at `offset`, which is a multiple of 8.
    pub fn word(&self, offset: u64) -> io::Result<u64> {
        let (start, within) = split(offset);
        let mut blocks = lock(&self.blocks);
        if blocks.len() > CACHED_BLOCKS {
            blocks.clear();
        }
        let block = match blocks.entry(start) {
            Entry::Occupied(cached) => cached.into_mut(),
            Entry::Vacant(slot) => {
                let mut block = Box::new([0; BLOCK]);
                self.file.read(start, &block.as_mut_slice().into())?;
                slot.insert(block)
            }
        };
        Ok(u64::from_be_bytes(block.as_chunks().0[within / 8]))
    }

    pub fn set_word(&self, offset: u64, value: u64) -> io::Result<()> {
        let (start, within) = split(offset);
        let mut bytes = value.to_be_bytes();
        self.file.write(offset, &bytes.as_mut_slice().into())?;
        if let Some(block) = lock(&self.blocks).get_mut(&start) {
            block.as_chunks_mut().0[within / 8] = bytes;
        }
        Ok(())
    }

    /// Makes an empty table.
    pub fn clear(&self, offset: u64, len: u64) -> io::Result<()> {
        lock(&self.blocks).retain(|start, _| !(offset..offset + len).contains(start));
        fill_with_zeroes(&self.file, offset, len)
    }
}

fn split(offset: u64) -> (u64, usize) {
    (offset - offset % BLOCK as u64, offset as usize % BLOCK)
}

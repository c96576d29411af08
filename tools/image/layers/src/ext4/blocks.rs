//! Hands out the disk's blocks, in order, and writes them.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};

use crate::tree::Span;

pub const BLOCK_LEN: usize = 4096;
/// The blocks before it have room for the descriptors of the largest file system.
const FIRST_DATA_BLOCK: u32 = 32;
/// A file of this size still fits an extent tree of two levels.
const MAX_DATA_LEN: u64 = 128 << 30;
const CHUNK_LEN: usize = 64 * BLOCK_LEN;

/// The output file, and which of its blocks are in use.
pub struct BlockWriter {
    file: File,
    /// The first block that has not been handed out.
    pub next: u32,
    /// Those of a file that a later layer has removed never get here, and so are free.
    pub in_use: Vec<Range<u32>>,
    chunk: Vec<u8>,
}

impl Span {
    pub fn blocks(self) -> Range<u32> {
        self.first_block..self.first_block + self.size.div_ceil(BLOCK_LEN as u64) as u32
    }
}

impl BlockWriter {
    pub fn new(file: File) -> Self {
        Self {
            file,
            next: FIRST_DATA_BLOCK,
            in_use: Vec::new(),
            chunk: vec![0; CHUNK_LEN],
        }
    }

    /// Copies `size` bytes to new blocks.
    pub fn append(&mut self, mut source: impl Read, size: u64) -> Result<Span> {
        let (first_block, start) = (self.next, offset_of(self.next));
        ensure!(
            size <= MAX_DATA_LEN.saturating_sub(start),
            "the image is over 128 GiB"
        );
        for done in (0..size).step_by(CHUNK_LEN) {
            let chunk = &mut self.chunk[..CHUNK_LEN.min((size - done) as usize)];
            source.read_exact(chunk).context("cannot read all of it")?;
            write_unless_zero(&self.file, chunk, start + done)?;
        }
        let span = Span { first_block, size };
        self.next = span.blocks().end;
        Ok(span)
    }

    /// Puts `bytes` in new blocks, which are in use from now on.
    pub fn store(&mut self, bytes: &[u8]) -> Result<Span> {
        let span = self.append(bytes, bytes.len() as u64)?;
        self.in_use.push(span.blocks());
        Ok(span)
    }

    /// Writes to blocks that were set aside, and are still empty.
    pub fn write_at(&self, block: u32, bytes: &[u8]) -> Result<()> {
        let offsets = (offset_of(block)..).step_by(BLOCK_LEN);
        (bytes.chunks(BLOCK_LEN).zip(offsets))
            .try_for_each(|(bytes, offset)| write_unless_zero(&self.file, bytes, offset))
    }

    /// Ends the file before `block`.
    pub fn end_at(self, block: u32) -> io::Result<()> {
        self.file.set_len(offset_of(block))
    }

    /// Makes `output` a copy of one file.
    pub fn copy_out(&self, span: Span, output: &File) -> Result<()> {
        self.file.set_len(offset_of(self.next))?;
        let mut chunk = vec![0; CHUNK_LEN];
        for done in (0..span.size).step_by(CHUNK_LEN) {
            let chunk = &mut chunk[..CHUNK_LEN.min((span.size - done) as usize)];
            (self.file).read_exact_at(chunk, offset_of(span.first_block) + done)?;
            write_unless_zero(output, chunk, done)?;
        }
        Ok(output.set_len(span.size)?)
    }
}

fn offset_of(block: u32) -> u64 {
    u64::from(block) * BLOCK_LEN as u64
}

/// Zeroes are left as a hole.
fn write_unless_zero(file: &File, bytes: &[u8], offset: u64) -> Result<()> {
    static ZEROES: [u8; CHUNK_LEN] = [0; CHUNK_LEN];
    if *bytes != ZEROES[..bytes.len()] {
        (file.write_all_at(bytes, offset)).context("cannot write the disk")?;
    }
    Ok(())
}

/// Sets the little-endian fields of a structure, by the offsets that ext4's documentation gives.
pub trait Fields {
    fn set_u16(&mut self, offset: usize, value: u16);
    fn set_u32(&mut self, offset: usize, value: u32);
    fn set_bytes(&mut self, offset: usize, bytes: &[u8]);
}

impl Fields for [u8] {
    fn set_u16(&mut self, offset: usize, value: u16) {
        self.set_bytes(offset, &value.to_le_bytes());
    }

    fn set_u32(&mut self, offset: usize, value: u32) {
        self.set_bytes(offset, &value.to_le_bytes());
    }

    fn set_bytes(&mut self, offset: usize, bytes: &[u8]) {
        self[offset..][..bytes.len()].copy_from_slice(bytes);
    }
}

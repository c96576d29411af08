//! One inode, and the blocks that belong to it.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::blocks::{BLOCK_LEN, BlockWriter, Fields};
use super::xattr;
use crate::tree::{Contents, Inode};

pub const INODE_LEN: usize = 256;
/// How much of an inode is used beyond the first 128 bytes.
pub const EXTRA_INODE_LEN: u16 = 32;
/// The length of `i_block`, which holds extents, a short link's target, or a device's number.
const MAP_LEN: usize = 60;
const MAX_LINKS: u32 = 65_000;
const EXTENTS_FLAG: u32 = 0x8_0000;
const EXTENT_MAGIC: u16 = 0xf30a;
/// The header of a node of the extent tree is as long as each of its entries.
const EXTENT_LEN: usize = 12;
const MAX_EXTENT_BLOCKS: u32 = 32_768;

/// A name in a folder.
pub struct FolderEntry<'a> {
    pub name: &'a [u8],
    pub number: u32,
    pub contents: &'a Contents,
}

/// What an inode says about its blocks, once they have been written.
pub struct Placed {
    size: u64,
    map: [u8; MAP_LEN],
    flags: u32,
    block_count: u32,
    xattr_block: u32,
}

impl Placed {
    /// Writes what blocks `inode` still lacks. `entries` is used if it is a folder.
    pub fn new<'a>(
        inode: &Inode,
        entries: impl Iterator<Item = FolderEntry<'a>>,
        blocks: &mut BlockWriter,
    ) -> Result<Self> {
        let mut placed = Self {
            size: 0,
            map: [0; MAP_LEN],
            flags: 0,
            block_count: 0,
            xattr_block: 0,
        };
        let span = match &inode.contents {
            Contents::File(span) => {
                blocks.in_use.push(span.blocks());
                Some(*span)
            }
            Contents::Folder(_) => Some(blocks.store(&encode_folder(entries))?),
            Contents::Symlink(target) if target.len() >= MAP_LEN => Some(blocks.store(target)?),
            Contents::Symlink(target) => {
                placed.size = target.len() as u64;
                placed.map.set_bytes(0, target);
                None
            }
            &Contents::Device { major, minor, .. } => {
                let is_valid = major < 1 << 12 && minor < 1 << 20;
                ensure!(is_valid, "Linux has no device {major}:{minor}");
                (placed.map).set_u32(4, minor & 0xff | major << 8 | (minor & !0xff) << 12);
                None
            }
            Contents::Fifo => None,
        };
        if let Some(span) = span {
            placed.size = span.size;
            placed.map_blocks(span.blocks(), blocks)?;
        }
        if let Some(block) = xattr::encode(&inode.metadata.xattrs)? {
            placed.xattr_block = blocks.store(&block)?.first_block;
            placed.block_count += 1;
        }
        Ok(placed)
    }

    fn map_blocks(&mut self, data: Range<u32>, blocks: &mut BlockWriter) -> Result<()> {
        let starts = data.clone().step_by(MAX_EXTENT_BLOCKS as usize);
        // The block in the file, the length, and the block on the disk.
        let extent = |at: u32| [at - data.start, MAX_EXTENT_BLOCKS.min(data.end - at), at];
        let extents: Vec<_> = starts.map(extent).collect();
        (self.flags, self.block_count) = (EXTENTS_FLAG, data.len() as u32);
        if extents.len() <= capacity(MAP_LEN) {
            encode_extent_node(&mut self.map, 0, &extents);
            return Ok(());
        }
        let mut indexes = Vec::new();
        for extents in extents.chunks(capacity(BLOCK_LEN)) {
            let mut leaf = [0; BLOCK_LEN];
            encode_extent_node(&mut leaf, 0, extents);
            indexes.push([extents[0][0], blocks.store(&leaf)?.first_block, 0]);
            self.block_count += 1;
        }
        encode_extent_node(&mut self.map, 1, &indexes);
        Ok(())
    }

    pub fn encode(&self, inode: &Inode, links: u32) -> Result<[u8; INODE_LEN]> {
        let links = match inode.contents {
            _ if links <= MAX_LINKS => links as u16,
            // With `dir_nlink`, this means too many to count.
            Contents::Folder(_) => 1,
            _ => anyhow::bail!("it has more hard links than ext4 allows"),
        };
        let metadata = &inode.metadata;
        let mut bytes = [0; INODE_LEN];
        bytes.set_u16(0x0, file_type(&inode.contents).0 | metadata.permissions);
        for (low, high, id) in [(0x2, 0x78, metadata.uid), (0x18, 0x7a, metadata.gid)] {
            bytes.set_u16(low, id as u16);
            bytes.set_u16(high, (id >> 16) as u16);
        }
        bytes.set_u32(0x4, self.size as u32);
        bytes.set_u32(0x6c, (self.size >> 32) as u32);
        // The seconds are signed, and two more bits count the times that they have wrapped.
        let time = (metadata.modified).clamp(i32::MIN.into(), (3 << 32) + i64::from(i32::MAX));
        for (seconds, extra) in [(0x8, 0x8c), (0xc, 0x84), (0x10, 0x88), (0x90, 0x94)] {
            bytes.set_u32(seconds, time as u32);
            bytes.set_u32(extra, ((time + (1 << 31)) >> 32) as u32);
        }
        bytes.set_u16(0x1a, links);
        bytes.set_u32(0x1c, self.block_count * (BLOCK_LEN / 512) as u32);
        bytes.set_u32(0x20, self.flags);
        bytes.set_bytes(0x28, &self.map);
        bytes.set_u32(0x68, self.xattr_block);
        bytes.set_u16(0x80, EXTRA_INODE_LEN);
        Ok(bytes)
    }
}

/// How a kind of file is marked in its mode, and in its folder.
fn file_type(contents: &Contents) -> (u16, u8) {
    match contents {
        Contents::File(_) => (0o100_000, 1),
        Contents::Folder(_) => (0o040_000, 2),
        Contents::Device { is_block: true, .. } => (0o060_000, 4),
        Contents::Device { .. } => (0o020_000, 3),
        Contents::Fifo => (0o010_000, 5),
        Contents::Symlink(_) => (0o120_000, 7),
    }
}

fn capacity(node_len: usize) -> usize {
    node_len / EXTENT_LEN - 1
}

fn encode_extent_node(node: &mut [u8], depth: u16, entries: &[[u32; 3]]) {
    node.set_u16(0, EXTENT_MAGIC);
    node.set_u16(2, entries.len() as u16);
    node.set_u16(4, capacity(node.len()) as u16);
    node.set_u16(6, depth);
    for (index, &word) in entries.as_flattened().iter().enumerate() {
        node.set_u32(EXTENT_LEN + 4 * index, word);
    }
}

/// A folder without an index: a list of entries, of which the last in each block fills it.
fn encode_folder<'a>(entries: impl Iterator<Item = FolderEntry<'a>>) -> Vec<u8> {
    const HEADER_LEN: usize = 8;
    let fill_block = |bytes: &mut Vec<u8>, last: usize| {
        let end = bytes.len().next_multiple_of(BLOCK_LEN);
        bytes.resize(end, 0);
        bytes.set_u16(last + 4, (end - last) as u16);
    };
    let (mut bytes, mut last) = (Vec::new(), 0);
    for entry in entries {
        let len = (HEADER_LEN + entry.name.len()).next_multiple_of(4);
        if bytes.len() % BLOCK_LEN + len > BLOCK_LEN {
            fill_block(&mut bytes, last);
        }
        last = bytes.len();
        bytes.resize(last + len, 0);
        bytes.set_u32(last, entry.number);
        bytes.set_u16(last + 4, len as u16);
        bytes.set_bytes(
            last + 6,
            &[entry.name.len() as u8, file_type(entry.contents).1],
        );
        bytes.set_bytes(last + HEADER_LEN, entry.name);
    }
    fill_block(&mut bytes, last);
    bytes
}

//! The superblock, and each block group's descriptor, bitmaps and inode table.

use std::ops::Range;

use anyhow::Result;

use super::blocks::{BLOCK_LEN, BlockWriter, Fields};
use super::inode::{EXTRA_INODE_LEN, INODE_LEN};

pub const ROOT_INODE: u32 = 2;
/// Those before it are reserved.
pub const FIRST_INODE: u32 = 11;
const BLOCKS_PER_GROUP: u32 = 8 * BLOCK_LEN as u32;
const INODES_PER_GROUP: u32 = 8192;
const TABLE_BLOCKS_PER_GROUP: u32 = INODES_PER_GROUP / (BLOCK_LEN / INODE_LEN) as u32;
/// About 64 GiB for the guest to write. Each group costs it a little time when it mounts.
const SPARE_GROUPS: u32 = 512;
const DESCRIPTOR_LEN: usize = 32;
const SUPERBLOCK_OFFSET: usize = 1024;

/// `ext_attr`, `dir_index` and `sparse_super2`.
const COMPATIBLE_FEATURES: u32 = 0x8 | 0x20 | 0x200;
/// `filetype`, `extent` and `flex_bg`.
const INCOMPATIBLE_FEATURES: u32 = 0x2 | 0x40 | 0x200;
/// `sparse_super`, `large_file`, `huge_file`, `dir_nlink` and `extra_isize`.
const READ_ONLY_FEATURES: u32 = 0x1 | 0x2 | 0x8 | 0x20 | 0x40;

/// The inodes in use. Their numbers have no gaps.
#[derive(Default)]
pub struct InodeTable {
    bytes: Vec<u8>,
    folders_per_group: Vec<u16>,
}

impl InodeTable {
    /// The numbers must come in order.
    pub fn put(&mut self, number: u32, inode: &[u8; INODE_LEN], is_folder: bool) {
        let index = number as usize - 1;
        self.bytes.resize(index * INODE_LEN, 0);
        self.bytes.extend(inode);
        let group = index / INODES_PER_GROUP as usize;
        self.folders_per_group.resize(group + 1, 0);
        self.folders_per_group[group] += u16::from(is_folder);
    }

    fn count(&self) -> u32 {
        ((self.bytes.len() / INODE_LEN) as u32).max(FIRST_INODE - 1)
    }
}

/// Completes the file system, and gives its length in blocks.
pub fn write(inodes: &InodeTable, mut blocks: BlockWriter) -> Result<u32> {
    let groups_in_use = (blocks.next / BLOCKS_PER_GROUP).max(inodes.count() / INODES_PER_GROUP);
    let groups = groups_in_use + SPARE_GROUPS;
    let block_bitmaps = blocks.next;
    let inode_bitmaps = block_bitmaps + groups;
    let tables = inode_bitmaps + groups;
    let end = tables + groups * TABLE_BLOCKS_PER_GROUP;
    let mut descriptors = vec![0; groups as usize * DESCRIPTOR_LEN];
    let header = 0..1 + descriptors.len().div_ceil(BLOCK_LEN) as u32;
    blocks.in_use.extend([header, block_bitmaps..end]);

    let mut in_use = vec![0; end.div_ceil(BLOCKS_PER_GROUP) as usize * BLOCK_LEN];
    for range in &blocks.in_use {
        set_bits(&mut in_use, range.clone());
    }
    let mut bitmaps = in_use.chunks(BLOCK_LEN);
    let mut free_blocks = 0;
    for (group, descriptor) in (0..).zip(descriptors.chunks_mut(DESCRIPTOR_LEN)) {
        let bitmap = bitmaps.next().unwrap_or_default();
        let free = BLOCKS_PER_GROUP - bitmap.iter().map(|byte| byte.count_ones()).sum::<u32>();
        free_blocks += free;
        let used_inodes =
            (inodes.count().saturating_sub(group * INODES_PER_GROUP)).min(INODES_PER_GROUP);
        // The bits beyond the group's inodes must be set.
        let mut inode_bitmap = [0xff; BLOCK_LEN];
        inode_bitmap[..INODES_PER_GROUP as usize / 8].fill(0);
        set_bits(&mut inode_bitmap, 0..used_inodes);
        blocks.write_at(inode_bitmaps + group, &inode_bitmap)?;

        let folders = inodes.folders_per_group.get(group as usize);
        descriptor.set_u32(0x0, block_bitmaps + group);
        descriptor.set_u32(0x4, inode_bitmaps + group);
        descriptor.set_u32(0x8, tables + group * TABLE_BLOCKS_PER_GROUP);
        descriptor.set_u16(0xc, free as u16);
        descriptor.set_u16(0xe, (INODES_PER_GROUP - used_inodes) as u16);
        descriptor.set_u16(0x10, folders.copied().unwrap_or(0));
    }
    blocks.write_at(0, &first_block(groups, free_blocks, inodes.count()))?;
    blocks.write_at(1, &descriptors)?;
    blocks.write_at(block_bitmaps, &in_use)?;
    blocks.write_at(tables, &inodes.bytes)?;
    blocks.end_at(tables + inodes.bytes.len().div_ceil(BLOCK_LEN) as u32)?;
    Ok(groups * BLOCKS_PER_GROUP)
}

fn set_bits(bitmap: &mut [u8], bits: Range<u32>) {
    for bit in bits {
        bitmap[bit as usize / 8] |= 1 << (bit % 8);
    }
}

/// The block that holds the superblock.
fn first_block(groups: u32, free_blocks: u32, used_inodes: u32) -> [u8; BLOCK_LEN] {
    let mut block = [0; BLOCK_LEN];
    let superblock = &mut block[SUPERBLOCK_OFFSET..];
    let log_block_len = (BLOCK_LEN / 1024).ilog2();
    for (offset, value) in [
        (0x0, groups * INODES_PER_GROUP),
        (0x4, groups * BLOCKS_PER_GROUP),
        (0xc, free_blocks),
        (0x10, groups * INODES_PER_GROUP - used_inodes),
        // Blocks, and then clusters, which are the same here.
        (0x18, log_block_len),
        (0x1c, log_block_len),
        (0x20, BLOCKS_PER_GROUP),
        (0x24, BLOCKS_PER_GROUP),
        (0x28, INODES_PER_GROUP),
        (0x4c, 1), // The revision that has features.
        (0x54, FIRST_INODE),
        (0x5c, COMPATIBLE_FEATURES),
        (0x60, INCOMPATIBLE_FEATURES),
        (0x64, READ_ONLY_FEATURES),
        (0xfc, 1),    // New folders are indexed by half MD4,
        (0x160, 0x1), // of signed bytes.
        (0x174, 4),   // 16 groups are allocated from as one.
    ] {
        superblock.set_u32(offset, value);
    }
    for (offset, value) in [
        (0x36, u16::MAX), // No count of mounts asks for a check.
        (0x38, 0xef53),   // The magic number.
        (0x3a, 1),        // It is clean,
        (0x3c, 2),        // and an error makes it read-only.
        (0x58, INODE_LEN as u16),
        (0x15c, EXTRA_INODE_LEN),
        (0x15e, EXTRA_INODE_LEN),
    ] {
        superblock.set_u16(offset, value);
    }
    // The UUID is fixed, so that the same layers give the same disk.
    superblock.set_bytes(0x68, b"husk-image-root1");
    block
}

//! Writes an ext4 file system in one pass.
//!
//! `mke2fs` takes owners and attributes only from real files, or from one tar archive in versions
//! that most hosts lack. The layout here is the simplest that Linux can go on writing to:
//!
//! | Blocks | Contents |
//! | --- | --- |
//! | From 0 | The superblock, and the group descriptors |
//! | From `FIRST_DATA_BLOCK` | Files in the order of the layers; then folders, links and attributes |
//! | Next | All block bitmaps, all inode bitmaps, and all inode tables |
//! | The rest | Free space |
//!
//! `flex_bg` lets a group's metadata lie anywhere, and `sparse_super2` does without copies of the
//! superblock. So nothing interrupts a file. There is no journal, since no change is kept.

mod blocks;
mod groups;
mod inode;
mod xattr;

use anyhow::{Context, Result};

pub use blocks::BlockWriter;

use crate::tree::{InodeId, ROOT, Tree};
use blocks::BLOCK_LEN;
use groups::{FIRST_INODE, InodeTable, ROOT_INODE};
use inode::{FolderEntry, Placed};

/// Writes everything but the contents of files. Gives the size of the file system.
pub fn write_metadata(tree: &Tree, mut blocks: BlockWriter) -> Result<u64> {
    let numbering = Numbering::of(tree);
    let mut table = InodeTable::default();
    for &id in &numbering.order {
        let Numbered {
            number,
            parent,
            links,
            name,
        } = numbering.inodes[id];
        let inode = &tree.inodes[id];
        let entry = |name, id: InodeId| FolderEntry {
            name,
            number: numbering.inodes[id].number,
            contents: &tree.inodes[id].contents,
        };
        let children = inode.children().into_iter().flatten();
        let entries = [entry(&b"."[..], id), entry(b"..", parent)]
            .into_iter()
            .chain(children.map(|(name, child)| entry(name, child.inode)));
        let placed = Placed::new(inode, entries, &mut blocks)
            .and_then(|placed| placed.encode(inode, links))
            .with_context(|| format!("cannot store {:?}", String::from_utf8_lossy(name)))?;
        table.put(number, &placed, inode.children().is_some());
    }
    Ok(u64::from(groups::write(&table, blocks)?) * BLOCK_LEN as u64)
}

/// The inodes that have a name, in the order of their numbers.
struct Numbering<'a> {
    order: Vec<InodeId>,
    inodes: Vec<Numbered<'a>>,
}

/// An inode's place in the file system.
#[derive(Clone, Copy, Default)]
struct Numbered<'a> {
    number: u32,
    parent: InodeId,
    links: u32,
    /// One of its names, for messages.
    name: &'a [u8],
}

impl<'a> Numbering<'a> {
    /// Goes breadth first, so that the inodes of one folder are read together.
    fn of(tree: &'a Tree) -> Self {
        let (mut order, mut inodes) = (vec![ROOT], vec![Numbered::default(); tree.inodes.len()]);
        (inodes[ROOT].number, inodes[ROOT].links) = (ROOT_INODE, 2);
        let mut visited = 0;
        while let Some(&parent) = order.get(visited) {
            visited += 1;
            for (name, child) in tree.inodes[parent].children().into_iter().flatten() {
                // A folder is also linked by its own `.`, and links its parent by `..`.
                let dots = u32::from(tree.inodes[child.inode].children().is_some());
                inodes[parent].links += dots;
                let numbered = &mut inodes[child.inode];
                numbered.links += 1 + dots;
                if numbered.number == 0 {
                    numbered.number = FIRST_INODE + order.len() as u32 - 1;
                    (numbered.parent, numbered.name) = (parent, name);
                    order.push(child.inode);
                }
            }
        }
        Self { order, inodes }
    }
}

//! Turns the layers of an OCI image into an ext4 disk, with no privilege.
//!
//! A layer is never unpacked on the host. The contents of its files go straight into the one
//! output file, and its names, owners and links exist only in memory until they are written there
//! too. So no name or link in a layer can lead anywhere else.

mod entry;
mod ext4;
mod tree;

use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result};

use entry::{Entry, EntryKind, LayerReader};
use ext4::BlockWriter;
use tree::{Contents, Inode, Tree};

/// Builds one file system from layers, lowest first.
pub struct DiskBuilder {
    tree: Tree,
    blocks: BlockWriter,
}

impl DiskBuilder {
    /// `output` must be empty, and open for reading and writing.
    pub fn new(output: File) -> Self {
        Self {
            tree: Tree::new(),
            blocks: BlockWriter::new(output),
        }
    }

    /// Lays an uncompressed tar archive over the earlier ones. What follows its end is not read.
    pub fn add_layer(&mut self, archive: impl Read) -> Result<()> {
        let mut layer = LayerReader::new(archive);
        self.tree.begin_layer();
        while let Some(entry) = layer.next_entry()? {
            let name = String::from_utf8_lossy(&entry.path).into_owned();
            self.add_entry(entry, &mut layer)
                .with_context(|| format!("cannot add {name:?}"))?;
        }
        Ok(())
    }

    fn add_entry(&mut self, entry: Entry, data: impl Read) -> Result<()> {
        if self.tree.apply_whiteout(&entry.path)? {
            return Ok(());
        }
        let contents = match entry.kind {
            EntryKind::HardLink(target) => return self.tree.link(&entry.path, &target),
            EntryKind::File { size } => Contents::File(self.blocks.append(data, size)?),
            EntryKind::Other(contents) => contents,
        };
        let inode = Inode {
            metadata: entry.metadata,
            contents,
        };
        self.tree.insert(&entry.path, inode)
    }

    /// Makes a folder and those above it, where they are missing.
    pub fn ensure_folder(&mut self, path: &str) -> Result<()> {
        self.tree.ensure_folder(path.as_bytes())
    }

    /// If the image is a KubeVirt containerDisk, copies the disk that it holds to `output`.
    pub fn extract_container_disk(&self, output: &File) -> Result<bool> {
        let disk = self.tree.container_disk();
        disk.map(|disk| self.blocks.copy_out(disk, output))
            .transpose()
            .map(|copied| copied.is_some())
    }

    /// Writes the metadata, and gives the size of the file system in bytes.
    ///
    /// That is much more than the length of the file, which ends where the free space begins. The
    /// rest must read as zeroes, as it does through a larger qcow2 overlay.
    pub fn finish(mut self) -> Result<u64> {
        // e2fsck expects it. An image may have something else of that name, which does no harm.
        let _ = self.tree.ensure_folder(b"lost+found");
        ext4::write_metadata(&self.tree, self.blocks)
    }
}

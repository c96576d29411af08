//! Makes an empty image, and raises the size of one that is not in use.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use spec::DiskFormat;
use zerocopy::{FromZeros, IntoBytes};

use crate::header::{Header, MAGIC, MAX_BACKING_NAME_LEN, MAX_L1_LEN, incompatible, l1_len};

const CLUSTER_BITS: u32 = 16;
/// The cluster size of the images that [`create`] makes.
pub const CLUSTER: u64 = 1 << CLUSTER_BITS;
/// Where [`create`] puts the refcount table.
pub const REFCOUNT_TABLE_OFFSET: u64 = CLUSTER;
/// Where [`create`] puts the first refcount block.
pub const REFCOUNT_BLOCK_OFFSET: u64 = 2 * CLUSTER;
/// Where [`create`] puts the L1 table.
pub const L1_OFFSET: u64 = 3 * CLUSTER;
const BACKING_FORMAT_EXTENSION: u32 = 0xe279_2aca;

/// Writes an empty version 3 image: the header, the refcount table, one refcount block, and L1.
pub fn create(file: &File, size: u64, backing: Option<(&Path, DiskFormat)>) -> io::Result<()> {
    let l1_len = l1_len(size, CLUSTER).max(8);
    if l1_len > MAX_L1_LEN {
        return Err(io::Error::other(format!("qcow2 cannot hold {size} bytes")));
    }
    let clusters = 3 + l1_len.div_ceil(CLUSTER);
    let mut header = Header {
        version: 3.into(),
        cluster_bits: CLUSTER_BITS.into(),
        size: size.into(),
        l1_size: ((l1_len / 8) as u32).into(),
        l1_table_offset: L1_OFFSET.into(),
        refcount_table_offset: REFCOUNT_TABLE_OFFSET.into(),
        refcount_table_clusters: 1.into(),
        refcount_order: 4.into(),
        header_length: (Header::V3_LEN as u32).into(),
        ..Header::new_zeroed()
    };
    header.magic.copy_from_slice(MAGIC);
    let mut tail = Vec::new();
    if let Some((path, format)) = backing {
        let name = path.as_os_str().as_bytes();
        if name.len() > MAX_BACKING_NAME_LEN {
            let message = format!("qcow2 cannot record a path as long as {}", path.display());
            return Err(io::Error::other(message));
        }
        tail = extensions(format);
        header.backing_file_offset = ((Header::V3_LEN + tail.len()) as u64).into();
        header.backing_file_size = (name.len() as u32).into();
        tail.extend(name);
    }
    file.set_len(clusters * CLUSTER)?;
    file.write_all_at(&[&header.as_bytes()[..Header::V3_LEN], &tail].concat(), 0)?;
    file.write_all_at(&REFCOUNT_BLOCK_OFFSET.to_be_bytes(), REFCOUNT_TABLE_OFFSET)?;
    file.write_all_at(
        &1u16.to_be_bytes().repeat(clusters as usize),
        REFCOUNT_BLOCK_OFFSET,
    )
}

/// The header extensions of an overlay, which tell other programs what format its base has.
fn extensions(backing_format: DiskFormat) -> Vec<u8> {
    let name: &[u8] = match backing_format {
        DiskFormat::Raw => b"raw",
        DiskFormat::Qcow2 => b"qcow2",
    };
    let len = name.len() as u32;
    let mut bytes = [
        &BACKING_FORMAT_EXTENSION.to_be_bytes(),
        &len.to_be_bytes(),
        name,
    ]
    .concat();
    // Padding to 8 bytes, and the extension of all zeroes that ends the list.
    bytes.resize(bytes.len().next_multiple_of(8) + 8, 0);
    bytes
}

impl Header {
    /// Where the L1 table is, if the image has the version, cluster size and features of a new one.
    pub fn plain_l1_offset(&self) -> Option<u64> {
        let is_plain = self.version == 3
            && self.cluster_bits == CLUSTER_BITS
            && self.incompatible_features == 0;
        is_plain.then(|| self.l1_table_offset.get())
    }

    /// Raises the size, as far as the clusters that the L1 table has already can reach.
    pub fn grow(mut self, file: &File, size: u64) -> io::Result<()> {
        let old_len = u64::from(self.l1_size.get()) * 8;
        let len = l1_len(size, self.cluster_len()).max(old_len);
        let features = self.incompatible_features.get() & !incompatible::COMPRESSION_TYPE;
        if features != 0
            || self.autoclear_features != 0
            || self.nb_snapshots != 0
            || len > old_len.next_multiple_of(self.cluster_len())
        {
            return Err(io::Error::other(
                "this image needs `qemu-img resize` to grow so far",
            ));
        }
        let added = self.l1_table_offset.get().saturating_add(old_len);
        file.write_all_at(&vec![0; (len - old_len) as usize], added)?;
        // The table must be there before the header counts on it.
        file.sync_data()?;
        self.size = size.into();
        self.l1_size = ((len / 8) as u32).into();
        let changed = offset_of!(Self, size)..offset_of!(Self, l1_table_offset);
        file.write_all_at(&self.as_bytes()[changed.clone()], changed.start as u64)?;
        file.sync_data()
    }
}

//! As much of qcow2 as it takes to make an empty image, and to read and raise its size.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use spec::DiskFormat;

pub const MAGIC: &[u8] = b"QFI\xfb";

const CLUSTER_BITS: u32 = 16;
const CLUSTER: u64 = 1 << CLUSTER_BITS;
/// QEMU's limit.
const MAX_L1_BYTES: u64 = 32 << 20;
const MAX_BACKING_NAME: usize = 1023;
const BACKING_FORMAT_EXTENSION: u32 = 0xe279_2aca;

/// Where the header's fields are.
mod at {
    pub const VERSION: usize = 4;
    pub const BACKING_OFFSET: usize = 8;
    pub const BACKING_SIZE: usize = 16;
    pub const CLUSTER_BITS: usize = 20;
    pub const SIZE: usize = 24;
    pub const L1_ENTRIES: usize = 36;
    pub const L1_OFFSET: usize = 40;
    pub const REFCOUNT_TABLE_OFFSET: usize = 48;
    pub const REFCOUNT_TABLE_CLUSTERS: usize = 56;
    pub const SNAPSHOTS: usize = 60;
    pub const INCOMPATIBLE_FEATURES: usize = 72;
    pub const REFCOUNT_ORDER: usize = 96;
    pub const HEADER_LENGTH: usize = 100;
    pub const END: usize = 104;
}

pub struct Header([u8; at::END]);

impl Header {
    pub fn read(file: &File) -> Result<Self> {
        let mut header = Self([0; at::END]);
        let is_whole = file.read_exact_at(&mut header.0, 0).is_ok();
        ensure!(
            is_whole && header.0.starts_with(MAGIC),
            "it is not a qcow2 image"
        );
        ensure!(
            (9..=21).contains(&header.get::<4>(at::CLUSTER_BITS)),
            "its qcow2 header is corrupt"
        );
        Ok(header)
    }

    fn get<const WIDTH: usize>(&self, offset: usize) -> u64 {
        self.0[offset..][..WIDTH]
            .iter()
            .fold(0, |number, &byte| number << 8 | u64::from(byte))
    }

    fn set<const WIDTH: usize>(&mut self, offset: usize, number: u64) {
        self.0[offset..][..WIDTH].copy_from_slice(&number.to_be_bytes()[8 - WIDTH..]);
    }

    /// The size that the guest sees.
    pub fn size(&self) -> u64 {
        self.get::<8>(at::SIZE)
    }

    /// The name of the backing file. It is for comparing and for messages, never for opening.
    pub fn backing_name(&self, file: &File) -> Option<PathBuf> {
        let offset = Some(self.get::<8>(at::BACKING_OFFSET)).filter(|&offset| offset > 0)?;
        let mut name = vec![0; (self.get::<4>(at::BACKING_SIZE) as usize).min(MAX_BACKING_NAME)];
        file.read_exact_at(&mut name, offset).ok()?;
        Some(OsString::from_vec(name).into())
    }

    /// Raises the size, as far as the clusters that the L1 table has already can reach.
    pub fn grow(mut self, file: &File, size: u64) -> Result<()> {
        let cluster = 1 << self.get::<4>(at::CLUSTER_BITS);
        let old_entries = self.get::<4>(at::L1_ENTRIES);
        let entries = l1_entries(size, cluster).max(old_entries);
        let has_features =
            self.get::<4>(at::VERSION) > 2 && self.get::<8>(at::INCOMPATIBLE_FEATURES) & !8 != 0;
        let is_plain = !has_features && self.get::<4>(at::SNAPSHOTS) == 0;
        let fits = entries * 8 <= (old_entries * 8).next_multiple_of(cluster);
        ensure!(
            is_plain && fits,
            "this image needs `qemu-img resize` to grow so far"
        );
        let added = self.get::<8>(at::L1_OFFSET).saturating_add(old_entries * 8);
        file.write_all_at(&vec![0; (entries - old_entries) as usize * 8], added)?;
        // The table must be there before the header counts on it.
        file.sync_data()?;
        self.set::<8>(at::SIZE, size);
        self.set::<4>(at::L1_ENTRIES, entries);
        file.write_all_at(&self.0[at::SIZE..at::L1_OFFSET], at::SIZE as u64)?;
        Ok(file.sync_data()?)
    }
}

fn l1_entries(size: u64, cluster: u64) -> u64 {
    size.div_ceil(cluster * (cluster / 8))
}

/// Writes an empty version 3 image: the header, the refcount table, one refcount block, and L1.
pub fn create(file: &File, size: u64, backing: Option<(&Path, DiskFormat)>) -> Result<()> {
    let entries = l1_entries(size, CLUSTER).max(1);
    ensure!(
        entries * 8 <= MAX_L1_BYTES,
        "qcow2 cannot hold {size} bytes"
    );
    let clusters = 3 + (entries * 8).div_ceil(CLUSTER);
    let mut header = Header([0; at::END]);
    header.0[..4].copy_from_slice(MAGIC);
    header.set::<4>(at::VERSION, 3);
    header.set::<4>(at::CLUSTER_BITS, CLUSTER_BITS.into());
    header.set::<8>(at::SIZE, size);
    header.set::<4>(at::L1_ENTRIES, entries);
    header.set::<8>(at::L1_OFFSET, 3 * CLUSTER);
    header.set::<8>(at::REFCOUNT_TABLE_OFFSET, CLUSTER);
    header.set::<4>(at::REFCOUNT_TABLE_CLUSTERS, 1);
    header.set::<4>(at::REFCOUNT_ORDER, 4);
    header.set::<4>(at::HEADER_LENGTH, at::END as u64);
    let mut tail = Vec::new();
    if let Some((path, format)) = backing {
        let name = path.as_os_str().as_bytes();
        ensure!(
            name.len() <= MAX_BACKING_NAME,
            "qcow2 cannot record a path as long as {}",
            path.display()
        );
        let format: &[u8] = if format == DiskFormat::Raw {
            b"raw"
        } else {
            b"qcow2"
        };
        tail = [
            &BACKING_FORMAT_EXTENSION.to_be_bytes(),
            &(format.len() as u32).to_be_bytes(),
            format,
        ]
        .concat();
        // Padding, and the extension of all zeroes that ends the list.
        tail.resize(24, 0);
        header.set::<8>(at::BACKING_OFFSET, (at::END + tail.len()) as u64);
        header.set::<4>(at::BACKING_SIZE, name.len() as u64);
        tail.extend(name);
    }
    file.set_len(clusters * CLUSTER)?;
    file.write_all_at(&[&header.0[..], &tail].concat(), 0)?;
    file.write_all_at(&(2 * CLUSTER).to_be_bytes(), CLUSTER)?;
    Ok(file.write_all_at(&1u16.to_be_bytes().repeat(clusters as usize), 2 * CLUSTER)?)
}

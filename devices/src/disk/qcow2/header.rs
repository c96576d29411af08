//! The qcow2 header, and the decision whether an image can be used.

use std::io;

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::corrupt;
use crate::disk::{Disk, HostFile};

pub const REFCOUNT_TABLE_FIELDS: u64 = 48;
pub const AUTOCLEAR_FIELD: u64 = 88;

const DIRTY: u64 = 1 << 0;
const CORRUPT: u64 = 1 << 1;
const DATA_FILE: u64 = 1 << 2;
const COMPRESSION_TYPE: u64 = 1 << 3;
const EXTENDED_L2: u64 = 1 << 4;

/// QEMU's own limits, in bytes.
const MAX_L1_LEN: u64 = 32 << 20;
const MAX_REFCOUNT_TABLE_LEN: u64 = 8 << 20;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Stored {
    magic: [u8; 4],
    version: U32,
    backing_name_offset: U64,
    backing_name_len: U32,
    cluster_bits: U32,
    size: U64,
    encryption: U32,
    l1_entries: U32,
    l1_offset: U64,
    refcount_table_offset: U64,
    refcount_table_clusters: U32,
    snapshots: U32,
    _snapshots_offset: U64,
    // Version 2 ends here.
    incompatible: U64,
    _compatible: U64,
    autoclear: U64,
    refcount_order: U32,
    header_len: U32,
    compression: u8,
}

#[derive(Clone, Copy)]
pub enum Compression {
    Deflate,
    Zstd,
}

pub struct Header {
    pub cluster_len: u64,
    pub size: u64,
    pub l1_offset: u64,
    pub l1_len: u64,
    pub refcount_table_offset: u64,
    pub refcount_table_len: u64,
    pub refcount_bits: u64,
    pub compression: Compression,
    /// Version 3 can mark a cluster as reading zero.
    pub has_zero_flag: bool,
    pub has_autoclear_features: bool,
    pub has_data_file: bool,
    pub backing_name: Option<String>,
}

impl Header {
    pub fn read(file: &HostFile, writable: bool) -> io::Result<Self> {
        let mut stored = Stored::new_zeroed();
        file.read(0, &stored.as_mut_bytes().into())?;
        if stored.version == 2 {
            stored.as_mut_bytes()[72..].fill(0);
            stored.refcount_order = 4.into();
        }
        if stored.header_len <= 104 {
            stored.compression = 0;
        }
        if let Some(refusal) = stored.refusal(writable) {
            return Err(io::Error::other(refusal));
        }
        if !(9..=21).contains(&stored.cluster_bits.get()) || stored.refcount_order > 6 {
            return Err(corrupt("its cluster size or refcount width is impossible"));
        }
        let cluster_len = 1 << stored.cluster_bits.get();
        let header = Self {
            cluster_len,
            size: stored.size.get(),
            l1_offset: stored.l1_offset.get(),
            l1_len: u64::from(stored.l1_entries.get()) * 8,
            refcount_table_offset: stored.refcount_table_offset.get(),
            refcount_table_len: u64::from(stored.refcount_table_clusters.get()) * cluster_len,
            refcount_bits: 1 << stored.refcount_order.get(),
            compression: if stored.compression == 0 {
                Compression::Deflate
            } else {
                Compression::Zstd
            },
            has_zero_flag: stored.version == 3,
            has_autoclear_features: stored.autoclear != 0,
            has_data_file: stored.incompatible.get() & DATA_FILE != 0,
            backing_name: stored.backing_name(file, cluster_len)?,
        };
        header.check_tables(file.size())?;
        Ok(header)
    }

    /// How much of the disk one L2 table maps.
    pub fn l2_span(&self) -> u64 {
        self.cluster_len / 8 * self.cluster_len
    }

    fn check_tables(&self, file_len: u64) -> io::Result<()> {
        let is_placed = |offset: u64, len: u64| {
            offset.is_multiple_of(self.cluster_len) && (1..file_len).contains(&offset) && len != 0
        };
        let needed = self.size.div_ceil(self.l2_span()) * 8;
        if !(needed..=MAX_L1_LEN).contains(&self.l1_len) {
            return Err(corrupt("its L1 table does not fit its size"));
        }
        if needed != 0 && !is_placed(self.l1_offset, self.l1_len) {
            return Err(corrupt("its L1 table is not in the file"));
        }
        if !is_placed(self.refcount_table_offset, self.refcount_table_len)
            || self.refcount_table_len > MAX_REFCOUNT_TABLE_LEN
        {
            return Err(corrupt("its refcount table is not in the file"));
        }
        Ok(())
    }
}

impl Stored {
    fn refusal(&self, writable: bool) -> Option<String> {
        let (version, features) = (self.version.get(), self.incompatible.get());
        let unknown = features & !(DIRTY | CORRUPT | DATA_FILE | COMPRESSION_TYPE | EXTENDED_L2);
        Some(if self.magic != *b"QFI\xfb" {
            "it is not a qcow2 image".into()
        } else if !(2..=3).contains(&version) {
            format!("qcow version {version} is not supported, only 2 and 3")
        } else if self.encryption != 0 {
            "it is encrypted, which is not supported".into()
        } else if features & CORRUPT != 0 {
            "it is marked as corrupt; try `qemu-img check -r all`".into()
        } else if features & EXTENDED_L2 != 0 {
            "extended L2 entries are not supported; use `qemu-img convert`".into()
        } else if unknown != 0 {
            format!("it needs the unknown feature {}", unknown.trailing_zeros())
        } else if self.compression > 1 {
            format!("it needs the unknown compression type {}", self.compression)
        } else if writable && features & DIRTY != 0 {
            "it was not closed cleanly and its refcounts are lazy; run `qemu-img check -r all`"
                .into()
        } else if writable && self.snapshots != 0 {
            "it has internal snapshots, so it can only be read; write to an overlay".into()
        } else {
            return None;
        })
    }

    fn backing_name(&self, file: &HostFile, cluster_len: u64) -> io::Result<Option<String>> {
        let (offset, len) = (self.backing_name_offset.get(), self.backing_name_len.get());
        if offset == 0 || len == 0 {
            return Ok(None);
        }
        if offset >= cluster_len || len > 1023 {
            return Err(corrupt("the name of its backing file is not in the header"));
        }
        let mut name = vec![0; len as usize];
        file.read(offset, &name.as_mut_slice().into())?;
        Ok(Some(String::from_utf8_lossy(&name).into()))
    }
}

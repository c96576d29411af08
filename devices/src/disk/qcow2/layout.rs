//! What the driver needs from an image's header, and the decision whether the image can be used.

use std::io;
use std::ops::Range;

use qcow2::incompatible::{COMPRESSION_TYPE, CORRUPT, DATA_FILE, DIRTY, EXTENDED_L2};
use qcow2::{Header, MAX_L1_LEN, MAX_REFCOUNT_TABLE_LEN, autoclear, corrupt, l1_len};

use crate::disk::{Disk, HostFile};

/// The algorithm of an image's compressed clusters.
#[derive(Clone, Copy)]
pub enum Compression {
    Deflate,
    Zstd,
}

/// An image's header as it was when the image was opened, checked and in bytes.
pub struct Layout {
    pub cluster_len: u64,
    pub size: u64,
    pub l1_table: Range<u64>,
    pub refcount_table: Range<u64>,
    pub refcount_bits: u64,
    pub compression: Compression,
    /// Version 3 can mark a cluster as reading zero.
    pub has_zero_flag: bool,
    pub has_data_file: bool,
    /// Other programs may read the data file as a raw image, so it must stay one.
    pub has_raw_data_file: bool,
    /// The header claims features, such as bitmaps, that a write would leave stale.
    pub has_stale_features: bool,
    pub backing_name: Option<String>,
}

impl Layout {
    pub fn read(file: &HostFile, writable: bool) -> io::Result<Self> {
        let mut bytes = [0; Header::LEN];
        file.read(0, &bytes.as_mut_slice().into())?;
        let header = Header::parse(bytes)?;
        if let Some(reason) = unsupported(&header, writable) {
            return Err(io::Error::other(reason));
        }
        let cluster_len = header.cluster_len();
        let table = |offset: u64, len: u64| offset..offset.saturating_add(len);
        let has_data_file = header.incompatible_features.get() & DATA_FILE != 0;
        let backing_name = backing_name(&header, file)?;
        let features = header.autoclear_features.get();
        // A data file cannot be the whole disk if a backing file holds a part.
        let kept = if has_data_file && backing_name.is_none() {
            features & autoclear::DATA_FILE_RAW
        } else {
            0
        };
        let layout = Self {
            cluster_len,
            size: header.size(),
            l1_table: table(
                header.l1_table_offset.get(),
                u64::from(header.l1_size.get()) * 8,
            ),
            refcount_table: table(
                header.refcount_table_offset.get(),
                u64::from(header.refcount_table_clusters.get()) * cluster_len,
            ),
            refcount_bits: 1 << header.refcount_order.get(),
            compression: if header.compression_type == 0 {
                Compression::Deflate
            } else {
                Compression::Zstd
            },
            has_zero_flag: header.version == 3,
            has_data_file,
            has_raw_data_file: kept != 0,
            has_stale_features: features != kept,
            backing_name,
        };
        layout.check_tables(file.size())?;
        Ok(layout)
    }

    /// How much of the disk one L2 table maps.
    pub fn l2_span(&self) -> u64 {
        self.cluster_len / 8 * self.cluster_len
    }

    fn check_tables(&self, file_len: u64) -> io::Result<()> {
        let len = |table: &Range<u64>| table.end - table.start;
        let is_in_file = |table: &Range<u64>| {
            table.start.is_multiple_of(self.cluster_len)
                && (1..file_len).contains(&table.start)
                && !table.is_empty()
        };
        if !(l1_len(self.size, self.cluster_len)..=MAX_L1_LEN).contains(&len(&self.l1_table)) {
            return Err(corrupt("its L1 table does not fit its size"));
        }
        if !self.l1_table.is_empty() && !is_in_file(&self.l1_table) {
            return Err(corrupt("its L1 table is not in the file"));
        }
        if !is_in_file(&self.refcount_table) || len(&self.refcount_table) > MAX_REFCOUNT_TABLE_LEN {
            return Err(corrupt("its refcount table is not in the file"));
        }
        Ok(())
    }
}

/// Why this driver cannot use the image, if it cannot.
fn unsupported(header: &Header, writable: bool) -> Option<String> {
    let features = header.incompatible_features.get();
    let unknown = features & !(DIRTY | CORRUPT | DATA_FILE | COMPRESSION_TYPE | EXTENDED_L2);
    Some(if header.crypt_method != 0 {
        "it is encrypted, which is not supported".into()
    } else if features & CORRUPT != 0 {
        "it is marked as corrupt; try `qemu-img check -r all`".into()
    } else if features & EXTENDED_L2 != 0 {
        "extended L2 entries are not supported; use `qemu-img convert`".into()
    } else if unknown != 0 {
        format!("it needs the unknown feature {}", unknown.trailing_zeros())
    } else if header.compression_type > 1 {
        format!(
            "it needs the unknown compression type {}",
            header.compression_type
        )
    } else if writable && features & DIRTY != 0 {
        "it was not closed cleanly and its refcounts are lazy; run `qemu-img check -r all`".into()
    } else if writable && header.nb_snapshots != 0 {
        "it has internal snapshots, so it can only be read; write to an overlay".into()
    } else {
        return None;
    })
}

fn backing_name(header: &Header, file: &HostFile) -> io::Result<Option<String>> {
    let Some(range) = header.backing_name_range() else {
        return Ok(None);
    };
    let mut name = vec![0; (range.end - range.start) as usize];
    file.read(range.start, &name.as_mut_slice().into())?;
    Ok(Some(String::from_utf8_lossy(&name).into()))
}

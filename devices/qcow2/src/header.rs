//! The header as the file stores it. The fields have their names from QEMU's specification.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The first bytes of every image.
pub const MAGIC: &[u8] = b"QFI\xfb";
/// QEMU's limit on the L1 table, in bytes.
pub const MAX_L1_LEN: u64 = 32 << 20;
/// QEMU's limit on the refcount table, in bytes.
pub const MAX_REFCOUNT_TABLE_LEN: u64 = 8 << 20;
pub(crate) const MAX_BACKING_NAME_LEN: usize = 1023;

/// The bits of [`Header::incompatible_features`].
pub mod incompatible {
    pub const DIRTY: u64 = 1 << 0;
    pub const CORRUPT: u64 = 1 << 1;
    pub const DATA_FILE: u64 = 1 << 2;
    pub const COMPRESSION_TYPE: u64 = 1 << 3;
    pub const EXTENDED_L2: u64 = 1 << 4;
}

/// The bits of [`Header::autoclear_features`]. A writer clears those that it does not keep true.
pub mod autoclear {
    /// The external data file is also a raw image of the disk.
    pub const DATA_FILE_RAW: u64 = 1 << 1;
}

/// The start of a qcow2 image.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub magic: [u8; 4],
    pub version: U32,
    pub backing_file_offset: U64,
    pub backing_file_size: U32,
    pub cluster_bits: U32,
    pub size: U64,
    pub crypt_method: U32,
    /// In entries.
    pub l1_size: U32,
    pub l1_table_offset: U64,
    pub refcount_table_offset: U64,
    pub refcount_table_clusters: U32,
    pub nb_snapshots: U32,
    pub snapshots_offset: U64,
    // Version 2 ends here.
    pub incompatible_features: U64,
    pub compatible_features: U64,
    pub autoclear_features: U64,
    pub refcount_order: U32,
    pub header_length: U32,
    // Version 3 may end here.
    pub compression_type: u8,
}

/// The error for an image whose metadata cannot be right.
pub fn corrupt(what: &str) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("the image is corrupt: {what}"),
    )
}

impl Header {
    /// How many bytes [`Self::parse`] takes.
    pub const LEN: usize = size_of::<Self>();
    pub(crate) const V3_LEN: usize = std::mem::offset_of!(Self, compression_type);
    const V2_LEN: usize = std::mem::offset_of!(Self, incompatible_features);

    /// Fields that the image's version lacks get the values that it implies.
    pub fn parse(bytes: [u8; Self::LEN]) -> io::Result<Self> {
        let mut header: Self = zerocopy::transmute!(bytes);
        if header.magic != MAGIC {
            return Err(not_qcow2());
        }
        match header.version.get() {
            2 => {
                header.as_mut_bytes()[Self::V2_LEN..].fill(0);
                header.refcount_order = 4.into();
            }
            3 if header.header_length.get() as usize <= Self::V3_LEN => header.compression_type = 0,
            3 => {}
            version => {
                let message = format!("qcow version {version} is not supported, only 2 and 3");
                return Err(io::Error::other(message));
            }
        }
        if !(9..=21).contains(&header.cluster_bits.get()) || header.refcount_order > 6 {
            return Err(corrupt("its cluster size or refcount width is impossible"));
        }
        if header.backing_name_range().is_some_and(|name| {
            name.start >= header.cluster_len()
                || name.end - name.start > MAX_BACKING_NAME_LEN as u64
        }) {
            return Err(corrupt("the name of its backing file is not in the header"));
        }
        Ok(header)
    }

    pub fn read(file: &File) -> io::Result<Self> {
        let mut bytes = [0; Self::LEN];
        match file.read_exact_at(&mut bytes, 0) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(not_qcow2()),
            read => read.and_then(|()| Self::parse(bytes)),
        }
    }

    /// The size that the guest sees.
    pub fn size(&self) -> u64 {
        self.size.get()
    }

    pub fn cluster_len(&self) -> u64 {
        1 << self.cluster_bits.get()
    }

    /// Where in the file the name of the backing file is, if there is one.
    pub fn backing_name_range(&self) -> Option<Range<u64>> {
        let (offset, len) = (self.backing_file_offset.get(), self.backing_file_size.get());
        (offset != 0 && len != 0).then(|| offset..offset.saturating_add(len.into()))
    }

    /// The name of the backing file. It is for comparing and for messages, never for opening.
    pub fn backing_name(&self, file: &File) -> Option<PathBuf> {
        let range = self.backing_name_range()?;
        let mut name = vec![0; (range.end - range.start) as usize];
        file.read_exact_at(&mut name, range.start).ok()?;
        Some(OsString::from_vec(name).into())
    }
}

/// How many bytes of L1 table a disk of `size` needs.
pub fn l1_len(size: u64, cluster_len: u64) -> u64 {
    size.div_ceil(cluster_len * (cluster_len / 8)) * 8
}

fn not_qcow2() -> io::Error {
    io::Error::other("it is not a qcow2 image")
}

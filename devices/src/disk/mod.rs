//! Disk images. The caller always says what format a file has, and which files belong to it.

mod boot;
mod empty;
pub(crate) mod engine;
mod file;
mod locks;
mod qcow2;
#[cfg(test)]
mod tests;
mod write_log;

use std::fs::File;
use std::io;
use std::sync::Arc;

use spec::DiskFormat;

use self::qcow2::Qcow2;
pub use boot::{BootRecord, boot_record};
pub use file::HostFile;
pub(crate) use locks::Locks;
pub use locks::is_in_use;
pub use write_log::WriteLog;

use crate::Buffers;

pub const SECTOR: u64 = 512;
/// What a sector is to a disk, this is to a CD-ROM.
pub const CD_BLOCK: u64 = 2048;

/// Bytes that can be read and written from several threads. Callers stay within `size`.
pub trait Disk: Send + Sync {
    fn size(&self) -> u64;
    fn read(&self, offset: u64, target: &Buffers<'_>) -> io::Result<()>;
    /// Reads only if that takes no wait for the host's disk or for another request, and tells
    /// whether it did. If not, `target` may hold anything, and `read` finds out why.
    fn read_cached(&self, _offset: u64, _target: &Buffers<'_>) -> bool {
        false
    }
    fn write(&self, offset: u64, source: &Buffers<'_>) -> io::Result<()>;
    /// Returns once every completed write is durable.
    fn flush(&self) -> io::Result<()>;
    /// Frees what it can of the range, which may then read as anything that it held, or zeroes.
    fn discard(&self, offset: u64, len: u64) -> io::Result<()>;
    fn write_zeroes(&self, offset: u64, len: u64, may_free: bool) -> io::Result<()>;
    /// Makes the disk at least `size` bytes long while it is in use, and returns the size that it
    /// then has. The new part reads as zeroes. A disk never shrinks.
    ///
    /// A raw file or a block device is measured again first, since someone else may have grown
    /// it. With `None`, that is all that happens.
    fn grow(&self, size: Option<u64>) -> io::Result<u64>;
    /// Every file of the disk, from the top of its chain down. A data file follows its image.
    fn files(&self) -> Vec<&HostFile>;
    /// The file that holds the disk byte for byte, if there is one.
    fn as_raw(&self) -> Option<&HostFile> {
        None
    }
}

/// One image of a backing chain.
pub struct Layer {
    /// For messages.
    pub name: String,
    pub file: File,
    pub format: DiskFormat,
    pub data_file: Option<File>,
}

/// An open backing chain.
pub struct Image {
    pub disk: Arc<dyn Disk>,
    pub(crate) locks: Locks,
}

impl Image {
    /// `layers` go from the top down, and only the top one is ever written. Neither the files nor
    /// their locks are touched until a device that has the image is told to lock it.
    pub fn open(layers: Vec<Layer>, writable: bool, direct: bool) -> io::Result<Self> {
        let mut locks = Locks::default();
        let mut below: Option<Arc<dyn Disk>> = None;
        for (depth, layer) in layers.into_iter().enumerate().rev() {
            let writable = writable && depth == 0;
            let mut adopt = |file: File| {
                locks.add(&layer.name, file.try_clone()?, writable);
                HostFile::new(file, writable, direct)
            };
            let open = || -> io::Result<Arc<dyn Disk>> {
                let file = adopt(layer.file)?;
                let data_file = layer.data_file.map(adopt).transpose()?;
                Ok(match layer.format {
                    DiskFormat::Raw => Arc::new(file.into_raw_disk()?),
                    DiskFormat::Qcow2 => Arc::new(Qcow2::open(file, data_file, below, writable)?),
                })
            };
            let named = |error| io::Error::other(format!("{:?}: {error}", layer.name));
            below = Some(open().map_err(named)?);
        }
        Ok(Self {
            disk: below.ok_or(io::ErrorKind::InvalidInput)?,
            locks,
        })
    }

    /// What a CD-ROM drive without a disc holds.
    pub fn empty() -> Self {
        Self {
            disk: Arc::new(empty::Empty),
            locks: Locks::default(),
        }
    }

    /// Lets other VMs and programs write the image while a device has it, if they allow the same.
    pub fn allow_other_writers(&mut self) {
        self.locks.allow_other_writers();
    }
}

/// Checks that a disk of `old_size` may be given another size.
fn check_growth(old_size: u64, size: u64, writable: bool) -> io::Result<()> {
    let problem = if size < old_size {
        format!("it has {old_size} bytes, and shrinking it to {size} would lose data")
    } else if !size.is_multiple_of(SECTOR) {
        format!("{size} is not a multiple of the sector size, {SECTOR}")
    } else if !writable {
        "it is read-only".into()
    } else {
        return Ok(());
    };
    Err(io::Error::new(io::ErrorKind::InvalidInput, problem))
}

/// Writes zeroes the slow way.
fn fill_with_zeroes(disk: &dyn Disk, offset: u64, len: u64) -> io::Result<()> {
    const CHUNK: u64 = 256 << 10;
    let mut zeroes = vec![0; len.min(CHUNK) as usize];
    (0..len).step_by(CHUNK as usize).try_for_each(|done| {
        disk.write(
            offset + done,
            &zeroes[..(len - done).min(CHUNK) as usize].as_mut().into(),
        )
    })
}

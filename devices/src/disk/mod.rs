//! Disk images. The caller always says what format a file has, and which files belong to it.

mod boot;
mod file;
mod locks;
mod qcow2;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io;
use std::sync::Arc;

use spec::DiskFormat;

pub use boot::{BootRecord, boot_record};
use file::HostFile;
use locks::Locks;
use qcow2::Qcow2;

use crate::Buffers;

pub const SECTOR: u64 = 512;

/// Bytes that can be read and written from several threads. Callers stay within `size`.
pub trait Disk: Send + Sync {
    fn size(&self) -> u64;
    fn read(&self, offset: u64, target: &Buffers<'_>) -> io::Result<()>;
    fn write(&self, offset: u64, source: &Buffers<'_>) -> io::Result<()>;
    /// Returns once every completed write is durable.
    fn flush(&self) -> io::Result<()>;
    /// Frees what it can of the range, which may then read as anything that it held, or zeroes.
    fn discard(&self, offset: u64, len: u64) -> io::Result<()>;
    fn write_zeroes(&self, offset: u64, len: u64, may_free: bool) -> io::Result<()>;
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
    /// their locks are touched until a device takes the image.
    pub fn open(layers: Vec<Layer>, writable: bool, direct: bool) -> io::Result<Self> {
        let mut locks = Locks::default();
        let mut below: Option<Arc<dyn Disk>> = None;
        for (depth, layer) in layers.into_iter().enumerate().rev() {
            let writable = writable && depth == 0;
            let mut adopt = |file: File| {
                locks.add(&layer.name, file.try_clone()?, writable);
                HostFile::new(file, direct)
            };
            let open = || -> io::Result<Arc<dyn Disk>> {
                let file = adopt(layer.file)?;
                let data_file = layer.data_file.map(adopt).transpose()?;
                Ok(match layer.format {
                    DiskFormat::Raw => Arc::new(file.into_raw_disk(writable)?),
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

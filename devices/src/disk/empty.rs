//! What a drive holds while it has no medium.

use std::io;

use super::{Disk, HostFile};
use crate::Buffers;

/// A disk of no bytes. Callers stay within a disk's size, so all that they can ask for is nothing.
pub struct Empty;

impl Disk for Empty {
    fn size(&self) -> u64 {
        0
    }

    fn read(&self, _: u64, _: &Buffers<'_>) -> io::Result<()> {
        Ok(())
    }

    fn write(&self, _: u64, _: &Buffers<'_>) -> io::Result<()> {
        Ok(())
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    fn discard(&self, _: u64, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn write_zeroes(&self, _: u64, _: u64, _: bool) -> io::Result<()> {
        Ok(())
    }

    fn files(&self) -> Vec<&HostFile> {
        Vec::new()
    }

    fn grow(&self, _: Option<u64>) -> io::Result<u64> {
        Err(io::Error::other("it has no medium"))
    }
}

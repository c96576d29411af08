//! The guest's mount table.

pub use mountinfo::Mount;

use crate::error::{Context, Result};

/// Every mount, in the order of mounting.
pub fn list() -> Result<Vec<Mount>> {
    let table = std::fs::read("/proc/self/mountinfo").context("read the mount table")?;
    Ok(mountinfo::parse(&table).collect())
}

/// Virtual file systems have the major device number 0, and so has Btrfs.
pub fn is_on_a_disk(mount: &Mount) -> bool {
    !mount.device.starts_with("0:") || mount.fs_type == "btrfs"
}

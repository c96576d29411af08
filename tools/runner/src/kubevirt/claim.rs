//! The disk on a claim, and how large it should be.
//!
//! A pod cannot ask the cluster for a claim's size. Most claims are a file system of their own,
//! which tells. One that is only a folder of a larger one goes by what `husk render` knew.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use manifest::Claim;

use crate::units::MIB;

const DISK_FILE: &str = "disk.img";
/// What is left for the file system's own records, so that a full disk still fits. CDI leaves this.
const OVERHEAD_PERCENT: u64 = 6;

/// The raw disk of the claim at `path`. With a size, it has to be made or grown to that.
pub fn find_disk(
    path: &Path,
    claim: &Claim,
    disk: &manifest::Disk,
) -> Result<(PathBuf, Option<u64>)> {
    if !path.is_dir() {
        return Ok((path.into(), None));
    }
    let file = path.join(DISK_FILE);
    let size = match fs::metadata(&file) {
        // Another VM may be using a shareable disk.
        Ok(_) if !disk.is_persistent() || disk.shareable => None,
        Ok(found) => {
            let size = fitting_size(path, claim, found.blocks() * 512)?;
            // The room varies a little as the file fills, which is no reason to resize the disk.
            size.filter(|size| *size > found.len() + found.len() / 100)
        }
        Err(error) if error.kind() != ErrorKind::NotFound => {
            return Err(error).context(file.display().to_string());
        }
        Err(_) if claim.is_imported => {
            bail!("its claim has no {DISK_FILE}, since CDI has not finished the import")
        }
        Err(_) if !disk.is_persistent() => bail!("its claim has no {DISK_FILE}, and is only read"),
        Err(_) => Some(size_of_new_disk(path, claim)?),
    };
    if let Some(size) = size {
        log::info!("making {} {} MiB large", file.display(), size / MIB);
    }
    Ok((file, size))
}

fn size_of_new_disk(folder: &Path, claim: &Claim) -> Result<u64> {
    let size = match fitting_size(folder, claim, 0)? {
        Some(size) => size,
        None => {
            log::warn!(
                "the size of the claim at {} is not known, so its disk gets all the room there is",
                folder.display()
            );
            room(folder, 0)?
        }
    };
    ensure!(size > 0, "its claim has no room for a disk of 1 MiB");
    Ok(size)
}

/// The size that the claim allows, if that can be known. The disk takes up `allocated` bytes now.
fn fitting_size(folder: &Path, claim: &Claim, allocated: u64) -> Result<Option<u64>> {
    let room = room(folder, allocated)?;
    if is_whole_file_system(folder) {
        return Ok(Some(room));
    }
    Ok(claim.bytes.map(|bytes| (bytes / MIB * MIB).min(room)))
}

/// The largest disk that the file system can hold, in whole MiB.
fn room(folder: &Path, allocated: u64) -> Result<u64> {
    let stat = rustix::fs::statvfs(folder).with_context(|| folder.display().to_string())?;
    let usable = (stat.f_bavail.saturating_mul(stat.f_frsize)).saturating_add(allocated);
    Ok(usable / 100 * (100 - OVERHEAD_PERCENT) / MIB * MIB)
}

/// Whether the root of a block device's file system is mounted here. A network file system does
/// not count, since it may report the room of its whole server.
fn is_whole_file_system(folder: &Path) -> bool {
    let table = fs::read("/proc/self/mountinfo").unwrap_or_default();
    let folder = fs::canonicalize(folder).unwrap_or_default();
    mountinfo::parse(&table)
        .rfind(|mount| mount.mount_point == folder)
        .is_some_and(|mount| mount.root == Path::new("/") && mount.source.starts_with("/dev/"))
}

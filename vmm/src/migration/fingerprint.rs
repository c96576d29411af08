//! Tells whether two hosts have the same image, without reading much of it.
//!
//! A guest that went on with another disk under its caches would corrupt that disk.

use std::io::{self, Seek, SeekFrom};

use devices::disk::{Disk, HostFile};
use rustix::fs::{AtFlags, FileType, StatxFlags};
use serde::{Deserialize, Serialize};
use spec::VmConfig;

use super::wire::Fingerprints;
use crate::error::{Context, Result, ensure};
use crate::machine::ImageFile;

/// This much of the start has an image's header, or a disk's partition table with its UUIDs.
const HEAD_LEN: u64 = 64 << 10;

/// A few facts about a file.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    len: u64,
    head_crc: u32,
    /// In seconds and nanoseconds. A block device has none.
    modified: Option<(i64, u32)>,
}

impl Fingerprint {
    pub fn of(file: &HostFile) -> io::Result<Self> {
        // A network file system would otherwise answer from its cache.
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
        let stat = rustix::fs::statx(file.file(), c"", flags, StatxFlags::BASIC_STATS)?;
        let is_regular = FileType::from_raw_mode(stat.stx_mode.into()).is_file();
        let len = file.file().seek(SeekFrom::End(0))?;
        let mut head = vec![0; len.min(HEAD_LEN) as usize];
        file.read(0, &head.as_mut_slice().into())?;
        Ok(Self {
            len,
            head_crc: crc32fast::hash(&head),
            modified: is_regular.then_some((stat.stx_mtime.tv_sec, stat.stx_mtime.tv_nsec)),
        })
    }

    /// For images that are only read, of which each host may have its own copy.
    pub fn looks_like(&self, other: &Self) -> bool {
        (self.len, self.head_crc) == (other.len, other.head_crc)
    }
}

pub fn of_images(images: &[ImageFile]) -> Result<Fingerprints> {
    let mut all = Fingerprints::new();
    for image in images {
        let fingerprint = Fingerprint::of(image.file()).context(&image.path)?;
        all.entry(image.drive_id.clone())
            .or_default()
            .push(fingerprint);
    }
    Ok(all)
}

/// The images that change hands, as they were when the source had written its last.
pub struct SharedImages {
    images: Vec<ImageFile>,
    pub(super) fingerprints: Fingerprints,
}

impl SharedImages {
    /// The machine is paused and flushed.
    pub(super) fn settle(mut images: Vec<ImageFile>, config: &VmConfig) -> Result<Self> {
        for drive in &config.drives {
            // Its guest was promised no flushes, but the other host cannot see this one's cache.
            let top = images.iter().find(|it| it.drive_id == drive.drive_id);
            if let (Some(top), spec::CacheType::Unsafe) = (top, drive.cache_type) {
                top.disk.flush().context(&top.path)?;
            }
            // Other VMs go on writing it.
            images.retain(|it| !drive.shareable || it.drive_id != drive.drive_id);
        }
        Ok(Self {
            fingerprints: of_images(&images)?,
            images,
        })
    }

    /// Fails if the target has written any, which would make the source's memory out of date.
    pub fn ensure_unchanged(&self) -> Result<()> {
        for (id, now) in of_images(&self.images)? {
            ensure!(
                self.fingerprints[&id] == now,
                WrongState: "the drive {id:?} has been written since, so the VM has run on the \
                 target, and this copy of it can only be stopped"
            );
        }
        Ok(())
    }
}

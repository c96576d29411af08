//! Block devices.

use serde::{Deserialize, Serialize};

use crate::{RateLimiter, is_default};

/// A disk or a CD-ROM drive, backed by an image or by a vhost-user back end.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Drive {
    pub drive_id: String,
    /// Adds `root=` to the kernel command line, and comes first on the bus.
    pub is_root_device: bool,
    pub partuuid: Option<String>,
    pub path_on_host: Option<String>,
    pub is_read_only: Option<bool>,
    #[serde(default)]
    pub cache_type: CacheType,
    pub io_engine: Option<IoEngine>,
    pub rate_limiter: Option<RateLimiter>,
    /// The socket of a vhost-user back end, instead of `path_on_host`.
    pub socket: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub format: DiskFormat,
    /// The images under a qcow2 image, nearest first. Names inside an image are never followed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub backing: Vec<BackingImage>,
    /// The external data file of a qcow2 image.
    #[serde(default, skip_serializing_if = "is_default")]
    pub data_file: Option<String>,
    /// Bypass the host's page cache.
    #[serde(default, skip_serializing_if = "is_default")]
    pub direct: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub num_queues: Option<u16>,
    /// Firmware tries drives from the lowest number up, and those without one last.
    #[serde(default, skip_serializing_if = "is_default")]
    pub boot_order: Option<u16>,
    /// The serial number that the guest sees; the drive's id by default.
    #[serde(default, skip_serializing_if = "is_default")]
    pub serial: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_error: OnDiskError,
    /// By default virtio for a disk, and SCSI for a CD-ROM drive.
    #[serde(default, skip_serializing_if = "is_default")]
    pub bus: Option<DriveBus>,
    /// A CD-ROM drive. It is read-only, and empty if it has no `path_on_host`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cdrom: bool,
    /// Other VMs that say the same may write the raw image at the same time.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shareable: bool,
    /// It cannot be plugged or unplugged once the VM has started. A root device never can.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fixed: bool,
}

impl Drive {
    pub fn read_only(&self) -> bool {
        self.is_read_only.unwrap_or(self.cdrom)
    }

    /// The bus that the drive is on, whether it was given or not.
    pub fn effective_bus(&self) -> DriveBus {
        self.bus.unwrap_or(match self.cdrom {
            true => DriveBus::Scsi,
            false => DriveBus::Virtio,
        })
    }

    /// The files that the guest's writes go to, if it can write: the top image and its data file.
    pub fn top_paths(&self) -> impl Iterator<Item = &String> {
        self.path_on_host.iter().chain(&self.data_file)
    }

    /// Every file of the drive, from the top of its chain down. A data file follows its image.
    pub fn paths(&self) -> impl Iterator<Item = &String> {
        let backing = self.backing.iter();
        let below = backing.flat_map(|image| [&image.path].into_iter().chain(&image.data_file));
        self.top_paths().chain(below)
    }

    /// The serial number that the guest sees.
    pub fn serial_number(&self) -> &str {
        self.serial.as_ref().unwrap_or(&self.drive_id)
    }
}

/// How the guest reaches a drive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DriveBus {
    /// virtio-blk, which Linux calls `vda`, `vdb` and so on.
    #[default]
    Virtio,
    /// virtio-scsi, whose disks Linux calls `sda` and so on, and its CD-ROM drives `sr0`.
    Scsi,
}

impl DriveBus {
    /// The most bytes in the serial number of a drive on this bus.
    pub fn max_serial_len(self) -> usize {
        match self {
            Self::Virtio => 20,
            Self::Scsi => 36,
        }
    }
}

/// A read-only image under a qcow2 image.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BackingImage {
    pub path: String,
    #[serde(default)]
    pub format: DiskFormat,
    #[serde(default, skip_serializing_if = "is_default")]
    pub data_file: Option<String>,
}

/// The format of an image. It is never guessed from the contents, which a guest can write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DiskFormat {
    #[default]
    Raw,
    Qcow2,
}

/// Whether the guest can flush the host's cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum CacheType {
    /// The guest is not offered flushes on a raw disk.
    #[default]
    Unsafe,
    Writeback,
}

/// How a drive's reads and writes are carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum IoEngine {
    /// Threads only.
    Sync,
    /// io_uring where the host allows it. This is the default.
    Async,
}

/// What a full or failing host disk does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnDiskError {
    /// Pause the VM, and try the request again when it is resumed.
    #[default]
    Pause,
    /// Fail the guest's request.
    Report,
}

/// A host file that the guest maps as persistent memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pmem {
    pub id: String,
    pub path_on_host: String,
    #[serde(default)]
    pub root_device: bool,
    #[serde(default)]
    pub read_only: bool,
    pub rate_limiter: Option<RateLimiter>,
}

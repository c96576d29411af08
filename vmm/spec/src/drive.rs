//! Block devices.

use serde::{Deserialize, Serialize};

use crate::{RateLimiter, is_default};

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
}

impl Drive {
    pub fn read_only(&self) -> bool {
        self.is_read_only.unwrap_or(false)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BackingImage {
    pub path: String,
    #[serde(default)]
    pub format: DiskFormat,
    #[serde(default, skip_serializing_if = "is_default")]
    pub data_file: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DiskFormat {
    #[default]
    Raw,
    Qcow2,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum CacheType {
    /// The guest is not offered flushes on a raw disk.
    #[default]
    Unsafe,
    Writeback,
}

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

//! Request bodies that are not a piece of the configuration.

use serde::{Deserialize, Serialize};

use crate::{HugePages, RateLimiter, is_default};

/// The body of `PUT /actions`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Action {
    pub action_type: ActionType,
}

/// Something to do to the VM once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ActionType {
    InstanceStart,
    FlushMetrics,
    SendCtrlAltDel,
    PressPowerButton,
    /// Asks the guest to power off, by its agent and by the power button.
    Shutdown,
    /// Asks the guest to reboot, by its agent or else by Ctrl-Alt-Del.
    Reboot,
    /// Restarts the VM without asking the guest.
    Reset,
    /// Flushes the disks and ends the VM without asking the guest.
    PowerOff,
}

/// The body of `PATCH /vm`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VmUpdate {
    pub state: WantedState,
}

/// The states that a client can put a started VM in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WantedState {
    Paused,
    Resumed,
}

/// The descriptors attached to the request stand in for `name` wherever a field holds it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Descriptors {
    pub name: String,
}

/// The body of `PATCH /drives/{id}`. What is left out stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DriveUpdate {
    pub drive_id: String,
    pub path_on_host: Option<String>,
    pub rate_limiter: Option<RateLimiter>,
    /// Grows the image to this size.
    #[serde(default, skip_serializing_if = "is_default")]
    pub size_bytes: Option<u64>,
}

/// The body of `PUT /drives/{id}/medium`: what a CD-ROM drive is to hold.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Medium {
    /// Without an image, the drive is left empty.
    pub path_on_host: Option<String>,
    pub format: crate::DiskFormat,
    pub backing: Vec<crate::BackingImage>,
    pub data_file: Option<String>,
    /// Takes the old disc out even if the guest has locked the tray.
    pub force: bool,
}

/// The body, which may be left out, of a `DELETE` of a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Unplug {
    /// How long the guest has to let go of the device; 30 seconds by default.
    #[serde(skip_serializing_if = "is_default")]
    pub timeout_ms: Option<u64>,
    /// Removes the device at that deadline, whatever the guest does.
    pub force: bool,
}

/// The body of `PATCH /network-interfaces/{id}`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NetworkInterfaceUpdate {
    pub iface_id: String,
    pub rx_rate_limiter: Option<RateLimiter>,
    pub tx_rate_limiter: Option<RateLimiter>,
}

/// The body of `PATCH /pmem/{id}`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PmemUpdate {
    pub id: String,
    pub rate_limiter: Option<RateLimiter>,
}

/// The body of `PATCH /balloon`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BalloonUpdate {
    pub amount_mib: u32,
}

/// The body of `PATCH /balloon/statistics`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BalloonStatsUpdate {
    pub stats_polling_interval_s: u16,
}

/// The body of `PATCH /hotplug/memory`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MemoryHotplugUpdate {
    pub requested_size_mib: u32,
}

/// The body of `PUT /snapshot/create`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SnapshotCreate {
    pub snapshot_path: String,
    pub mem_file_path: String,
    #[serde(default)]
    pub snapshot_type: SnapshotType,
}

/// Whether a snapshot has all of memory, or the pages written since the last one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SnapshotType {
    #[default]
    Full,
    Diff,
}

/// The body of `PUT /snapshot/load`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SnapshotLoad {
    pub snapshot_path: String,
    /// The older spelling of a `File` in `mem_backend`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mem_file_path: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mem_backend: Option<MemoryBackend>,
    /// The older spelling of `track_dirty_pages`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub enable_diff_snapshots: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub track_dirty_pages: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub resume_vm: bool,
    /// Moves the guest's clock on by the time since the snapshot.
    #[serde(default, skip_serializing_if = "is_default")]
    pub clock_realtime: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub huge_pages: RestoredHugePages,
    #[serde(default, skip_serializing_if = "is_default")]
    pub network_overrides: Vec<NetworkOverride>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub vsock_override: Option<VsockOverride>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub drive_overrides: Vec<DriveOverride>,
    /// Other sockets and files for the same ports.
    #[serde(default, skip_serializing_if = "is_default")]
    pub console_override: Option<crate::ConsoleConfig>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub filesystem_overrides: Vec<FilesystemOverride>,
    /// Whether guest memory is shared, if not as the VM had it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shared_memory: Option<bool>,
    /// Another socket for VNC.
    #[serde(default, skip_serializing_if = "is_default")]
    pub vnc_override: Option<PathOverride>,
    /// Another file for the UEFI variables. It must be empty, or hold those that were saved.
    #[serde(default, skip_serializing_if = "is_default")]
    pub uefi_vars_override: Option<PathOverride>,
}

/// Another path for a restored VM, or with `path` left out, none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PathOverride {
    #[serde(skip_serializing_if = "is_default")]
    pub path: Option<String>,
}

/// The host's pages behind a restored guest's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum RestoredHugePages {
    /// As the VM had them.
    #[default]
    Snapshot,
    #[serde(untagged)]
    Changed(HugePages),
}

/// Where a restored guest's memory comes from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MemoryBackend {
    pub backend_type: MemoryBackendType,
    pub backend_path: String,
}

/// A memory file, or the socket of a process that serves page faults.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemoryBackendType {
    File,
    Uffd,
}

/// Another tap for a restored interface.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NetworkOverride {
    pub iface_id: String,
    pub host_dev_name: String,
}

/// Another back end for a restored file system.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FilesystemOverride {
    pub fs_id: String,
    pub socket: String,
}

/// Another socket for the restored vsock device.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VsockOverride {
    pub uds_path: String,
}

/// Another image, of the same size, for a restored drive. What is left out stays as it was.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DriveOverride {
    pub drive_id: String,
    pub path_on_host: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub format: Option<crate::DiskFormat>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub backing: Option<Vec<crate::BackingImage>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub direct: Option<bool>,
}

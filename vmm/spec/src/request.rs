//! Request bodies that are not a piece of the configuration.

use serde::{Deserialize, Serialize};

use crate::{HugePages, RateLimiter, is_default};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Action {
    pub action_type: ActionType,
}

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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VmUpdate {
    pub state: WantedState,
}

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

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DriveUpdate {
    pub drive_id: String,
    pub path_on_host: Option<String>,
    pub rate_limiter: Option<RateLimiter>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NetworkInterfaceUpdate {
    pub iface_id: String,
    pub rx_rate_limiter: Option<RateLimiter>,
    pub tx_rate_limiter: Option<RateLimiter>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PmemUpdate {
    pub id: String,
    pub rate_limiter: Option<RateLimiter>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BalloonUpdate {
    pub amount_mib: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BalloonStatsUpdate {
    pub stats_polling_interval_s: u16,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MemoryHotplugUpdate {
    pub requested_size_mib: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SnapshotCreate {
    pub snapshot_path: String,
    pub mem_file_path: String,
    #[serde(default)]
    pub snapshot_type: SnapshotType,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SnapshotType {
    #[default]
    Full,
    Diff,
}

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
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum RestoredHugePages {
    /// As the VM had them.
    #[default]
    Snapshot,
    #[serde(untagged)]
    Changed(HugePages),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MemoryBackend {
    pub backend_type: MemoryBackendType,
    pub backend_path: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemoryBackendType {
    File,
    Uffd,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NetworkOverride {
    pub iface_id: String,
    pub host_dev_name: String,
}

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
}

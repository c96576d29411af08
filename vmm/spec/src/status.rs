//! What the VMM reports. Readers ignore fields that they do not know.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The body of the answer to `GET /`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InstanceInfo {
    pub app_name: String,
    pub id: String,
    pub state: VmState,
    pub vmm_version: String,
}

/// Whether the VM has started, and whether its vCPUs run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum VmState {
    #[default]
    #[serde(rename = "Not started")]
    NotStarted,
    Running,
    Paused,
}

/// Firecracker's body of a refusal. [`ErrorResponse`] has Husk's addition to it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    pub fault_message: String,
}

/// The body of every refusal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ErrorResponse {
    pub fault_message: String,
    #[serde(default)]
    pub kind: ErrorKind,
}

/// What a program can do about an error.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request, or a file that it names, is wrong. Sending it again cannot help.
    Invalid,
    /// There is no such route, device or file.
    NotFound,
    /// The VM must first be started, paused or resumed, or the request belongs before its start.
    WrongState,
    /// Something else has what the request needs. Try again later.
    Busy,
    /// The guest did not do its part in time. It may still do so.
    TimedOut,
    /// The work was called off before it was done.
    Cancelled,
    /// This host, or this VM, lacks what the request needs.
    Unsupported,
    /// The host failed or refused, as when its disk is full.
    Failed,
    /// A kind of a later release, or none at all from an earlier one.
    #[default]
    #[serde(other)]
    Unknown,
}

/// One line of `GET /events`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// Milliseconds since the Unix epoch.
    pub time_ms: u64,
    #[serde(flatten)]
    pub kind: EventKind,
}

/// What has happened, with its details.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum EventKind {
    Started,
    Paused {
        reason: String,
    },
    Resumed,
    /// The guest was reset, and boots again in this process.
    Rebooted,
    AgentConnected {
        agent: String,
    },
    AgentDisconnected,
    Panicked,
    DiskError {
        drive_id: String,
        error: String,
    },
    /// The device does nothing until the guest resets it.
    DeviceFailed {
        device: String,
        error: String,
    },
    SnapshotProgress {
        done_bytes: u64,
        total_bytes: u64,
    },
    Exited {
        reason: ExitReason,
        status: u8,
        message: String,
    },
    WatchdogExpired {
        action: crate::WatchdogAction,
    },
    DeviceAdded {
        device: String,
    },
    DeviceRemoved {
        device: String,
    },
    VcpusChanged {
        vcpu_count: u8,
    },
    /// A migration has begun, got further, or ended.
    Migration(crate::MigrationStatus),
    /// An event of a later release.
    #[serde(other)]
    Unknown,
}

/// Why the VMM ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExitReason {
    PowerOff,
    Reset,
    /// The VMM or KVM failed.
    Failure,
    Panic,
    /// The `PowerOff` action, or a signal.
    ForcedStop,
    /// The firmware found no disk to boot.
    NothingToBoot,
    ForbiddenSystemCall,
    BadConfiguration,
    BadArguments,
    /// The VM has moved to another VMM.
    Migrated,
}

impl ExitReason {
    /// The exit status of `husk-vmm`.
    pub const fn status(self) -> u8 {
        match self {
            Self::PowerOff | Self::Reset | Self::Migrated => 0,
            Self::Failure => 1,
            Self::Panic => 3,
            Self::ForcedStop => 4,
            Self::NothingToBoot => 5,
            Self::ForbiddenSystemCall => 148,
            Self::BadConfiguration => 152,
            Self::BadArguments => 153,
        }
    }
}

/// The body of `GET /health`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    pub healthy: bool,
    /// What is wrong, by the name of the thread or device.
    pub culprits: BTreeMap<String, String>,
}

/// One entry of `GET /snapshot/blockers`: a device that keeps the VM from being saved.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotBlocker {
    pub device: String,
    pub reason: String,
}

/// The body of the answer to `GET /balloon/statistics`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BalloonStats {
    pub target_pages: u32,
    pub actual_pages: u32,
    pub target_mib: u32,
    pub actual_mib: u32,
    /// The guest's own figures, such as `free_memory`.
    #[serde(flatten)]
    pub guest: BTreeMap<String, u64>,
}

/// The body of the answer to `GET /hotplug/memory`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryHotplugStatus {
    pub total_size_mib: u32,
    pub slot_size_mib: u32,
    pub block_size_mib: u32,
    pub plugged_size_mib: u32,
    pub requested_size_mib: u32,
}

//! Live migration: the requests under `/migration`, and what they report.

use serde::{Deserialize, Serialize};

use crate::is_default;

/// The body of `PUT /migration/send`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MigrationSend {
    /// A connected Unix socket that was lent, or the path of one to connect to.
    pub connection: String,
    /// The VM is paused only once what is left can be sent in this time.
    #[serde(default = "MigrationSend::default_max_downtime_ms")]
    pub max_downtime_ms: u64,
    /// The most to send in a second while the VM runs. It is at least 1 MiB.
    #[serde(default, skip_serializing_if = "is_default")]
    pub bandwidth_bytes: Option<u64>,
    /// The migration fails if the VM has not been handed over by then.
    #[serde(default = "MigrationSend::default_timeout_ms")]
    pub timeout_ms: u64,
}

impl MigrationSend {
    /// With every default.
    pub fn new(connection: String) -> Self {
        Self {
            connection,
            max_downtime_ms: Self::default_max_downtime_ms(),
            bandwidth_bytes: None,
            timeout_ms: Self::default_timeout_ms(),
        }
    }

    fn default_max_downtime_ms() -> u64 {
        300
    }

    fn default_timeout_ms() -> u64 {
        60 * 60 * 1000
    }
}

/// The body of `PUT /migration/receive`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MigrationReceive {
    /// A connected or listening Unix socket that was lent, or a path to listen on.
    pub connection: String,
    /// The drives whose top image is replaced by a copy of the source's. Every other image that
    /// the guest can write must be the very file that the source has.
    #[serde(default, skip_serializing_if = "is_default")]
    pub copy_drives: Vec<String>,
}

/// How far the VMM's latest migration has got.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MigrationStatus {
    pub job_id: u64,
    pub direction: MigrationDirection,
    pub phase: MigrationPhase,
    /// As the request gave it.
    pub connection: String,
    /// Of memory and disks, in all rounds so far.
    pub transferred_bytes: u64,
    /// Of the round that is under way. Only the source knows this and the next three.
    pub remaining_bytes: u64,
    pub rounds: u32,
    /// How much of their time the vCPUs are kept from running.
    pub throttle_percent: u8,
    /// From the pause until the target said that it has the VM.
    pub downtime_ms: Option<u64>,
    /// Since the two sides met.
    pub elapsed_ms: u64,
    /// Why it has not completed.
    pub error: Option<String>,
}

/// Which side of a migration a VMM is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MigrationDirection {
    #[default]
    Send,
    Receive,
}

/// The steps of a migration, and the ways in which it can end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MigrationPhase {
    /// The two sides have not yet met and agreed.
    #[default]
    Waiting,
    /// Memory and disks are copied while the guest runs on the source.
    Precopy,
    /// The guest is paused for the rest.
    Switchover,
    Completed,
    /// The VM stays on the source, with nothing lost.
    Failed,
    /// The same, on request.
    Cancelled,
    /// The source has given the VM up, and has not heard whether the target took it.
    Unresolved,
    /// A phase of a later release.
    #[serde(other)]
    Unknown,
}

impl MigrationPhase {
    /// Whether the migration is still under way.
    pub fn is_active(self) -> bool {
        matches!(self, Self::Waiting | Self::Precopy | Self::Switchover)
    }
}

//! Long jobs, and holds on the VM.

use serde::{Deserialize, Serialize};

/// The request header by which the owner of a hold gives its `hold_id`.
pub const HOLD_HEADER: &str = "Husk-Hold";

/// The file in which a save looks for whether the VMM has pages in swap. A VMM that cannot open
/// it can be lent it, and otherwise reads all of guest memory on a host that is using swap.
pub const MEMORY_SUMMARY: &str = "/proc/self/smaps_rollup";

/// One entry of `GET /jobs`: long work that the VMM is doing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobStatus {
    pub job_id: u64,
    pub kind: JobKind,
    pub done_bytes: u64,
    /// Zero until the job knows how much there is to do.
    pub total_bytes: u64,
}

/// What a job does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum JobKind {
    Snapshot,
    Migration,
    /// A job of a later release.
    #[serde(other)]
    Unknown,
}

/// The body of `PUT /vm/hold`, which keeps the VM paused for as long as its connection is open.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HoldRequest {
    /// Completes "the VM is held for ...", which is what other clients are told.
    pub reason: String,
    /// Leaves the VM running, for a live snapshot to pause.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub keep_running: bool,
}

/// The body of `PUT /snapshot/live`, which saves a running VM and pauses it only for the end.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LiveSnapshot {
    pub snapshot_path: String,
    pub mem_file_path: String,
    /// Images to copy too, as they are at the pause.
    #[serde(default)]
    pub image_copies: Vec<ImageCopy>,
}

/// One file of a drive, and where its copy goes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ImageCopy {
    /// As the drive's configuration names it.
    pub path: String,
    /// An empty file.
    pub copy_path: String,
}

/// The hold that is on the VM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HoldStatus {
    pub hold_id: u64,
    pub reason: String,
}

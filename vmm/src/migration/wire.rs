//! The messages of a migration. Each is a 32-bit little-endian length, and then that much CBOR.
//!
//! Fields go by name, so one that is added with a default needs no new version.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::fingerprint::Fingerprint;
use crate::precopy::FileChange;

/// The stream starts with this, and then its version in 32 little-endian bits.
pub const MAGIC: [u8; 8] = *b"HUSKMIGR";
/// The version that this release sends. It receives that one, and all before it.
pub const VERSION: u32 = 1;
pub const MAX_MESSAGE_LEN: u32 = 4 << 20;

/// By the id of each drive, those of its files from the top down.
pub type Fingerprints = BTreeMap<String, Vec<Fingerprint>>;

/// What the source says.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// A state file follows, with the configuration and the machine's outline.
    Offer {
        images: Fingerprints,
    },
    /// The contents of the guest addresses `data` follow.
    Pages {
        data: Vec<Range<u64>>,
        zeroes: Vec<Range<u64>>,
    },
    /// The files are numbered through the top images of the drives that `Accepted` lists.
    File {
        index: usize,
        change: FileChange,
    },
    Sync,
    /// A state file follows, of the paused machine.
    Finish {
        /// Of the images that change hands, now that they are flushed.
        images: Fingerprints,
        /// How long after the source heard the last `Synced` it saved the state. This tells the
        /// target when that was, without the two hosts having to agree on the time.
        saved_after: Duration,
        is_running: bool,
        /// The metadata service's document.
        metadata: Option<serde_json::Value>,
    },
    /// The source has given the VM up.
    Start,
}

/// What the target answers.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// To `Offer`, with the drives whose top images the target needs copies of.
    Accepted {
        copy_drives: Vec<String>,
    },
    Synced,
    /// To `Finish`: the machine is built, and paused.
    Loaded,
    Started,
    /// At any time. The target will never run the VM.
    Refused(String),
}

//! A snapshot of a VM that `husk run` runs: a folder with its state, memory and disks.

pub mod inventory;
pub mod save;
mod sparse;

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use launcher::NetworkRequest;
use serde::{Deserialize, Serialize};
use spec::VmConfig;

const VERSION: u32 = 1;
const INDEX: &str = "snapshot.json";
pub const STATE: &str = "state";
pub const MEMORY: &str = "memory";

/// What it takes to run the VM again, beside its state and its files.
#[derive(Clone, Serialize, Deserialize)]
pub struct Recipe {
    pub config: VmConfig,
    pub networks: Vec<NetworkRequest>,
    pub agent_network: bool,
}

/// The contents of `snapshot.json`.
#[derive(Serialize, Deserialize)]
pub struct Index {
    version: u32,
    pub recipe: Recipe,
    pub files: Vec<Entry>,
}

/// One of the files that the recipe's configuration names.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    #[serde(flatten)]
    pub place: Place,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "place", rename_all = "snake_case")]
pub enum Place {
    /// In the snapshot's folder.
    Inside { file: PathBuf },
    /// A file of the user's that the VM only reads, such as a base image.
    Outside { path: PathBuf, stamp: Stamp },
}

/// Enough to notice that a file has been replaced or changed.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    size: u64,
    modified: i64,
}

impl Stamp {
    pub fn of(file: &File) -> Result<Self> {
        let metadata = file.metadata()?;
        // A device node's time says nothing about what it holds.
        Ok(Self {
            size: metadata.len(),
            modified: if metadata.is_file() {
                metadata.mtime()
            } else {
                0
            },
        })
    }
}

/// Whether the file is part of a snapshot.
pub fn holds(file: &Path) -> bool {
    file.with_file_name(INDEX).exists()
}

impl Index {
    pub fn read(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let attempt = || {
            let text = fs::read(folder.join(INDEX))?;
            let Header { version } = spec::parse(&text)?;
            ensure!(
                version == VERSION,
                "it is of version {version}, and this husk reads version {VERSION}"
            );
            Ok(spec::parse(&text)?)
        };
        attempt()
            .with_context(|| format!("cannot read {INDEX} of the snapshot {}", folder.display()))
    }
}

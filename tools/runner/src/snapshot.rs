//! The format of a snapshot folder, which holds a VM's state, memory and disks.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use launcher::NetworkRequest;
use serde::{Deserialize, Serialize};
use spec::VmConfig;

use crate::exec::ProcessDefaults;
use crate::share::Share;

pub(crate) const VERSION: u32 = 1;
pub(crate) const INDEX_FILE: &str = "snapshot.json";
/// The VMM's state file, in a snapshot's folder.
pub const STATE_FILE: &str = "state";
/// The guest's memory, in a snapshot's folder.
pub const MEMORY_FILE: &str = "memory";

/// What `husk run` needs to start a clone, besides the VMM's state and the files.
#[derive(Clone, Serialize, Deserialize)]
pub struct RunConfig {
    /// The VMM's configuration. Its paths are the names of [`FileEntry`]s.
    pub config: VmConfig,
    /// The bindings of the VM's interfaces, which a clone asks the jailer for again.
    pub networks: Vec<NetworkRequest>,
    /// Whether `husk-agent`, and not DHCP, sets the network up when the guest boots.
    pub agent_network: bool,
    /// The folders behind the VM's file systems, with absolute paths.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shares: Vec<Share>,
    #[serde(default, skip_serializing_if = "ProcessDefaults::is_empty")]
    pub process: ProcessDefaults,
}

/// The contents of `snapshot.json`.
#[derive(Serialize, Deserialize)]
pub struct SnapshotIndex {
    pub version: u32,
    #[serde(rename = "recipe")]
    pub run_config: RunConfig,
    pub files: Vec<FileEntry>,
}

/// One of the files that the VM's configuration names.
#[derive(Serialize, Deserialize)]
pub struct FileEntry {
    pub name: String,
    #[serde(flatten)]
    pub location: FileLocation,
}

/// Where the contents of a [`FileEntry`] are.
#[derive(Serialize, Deserialize)]
#[serde(tag = "place", rename_all = "snake_case")]
pub enum FileLocation {
    /// In the snapshot's folder.
    Inside { file: PathBuf },
    /// A file of the user's that the VM only reads, such as a base image.
    Outside { path: PathBuf, stamp: FileStamp },
}

/// A file's size and modification time: enough to notice that it has been replaced or changed.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileStamp {
    size: u64,
    modified: i64,
}

impl FileStamp {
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

/// Whether `file` lies in a snapshot's folder.
pub fn contains_file(file: &Path) -> bool {
    file.with_file_name(INDEX_FILE).exists()
}

impl SnapshotIndex {
    /// Reads the index of the snapshot in `folder`. One of another version is refused.
    pub fn read(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let attempt = || {
            let text = fs::read(folder.join(INDEX_FILE))?;
            let Header { version } = spec::parse(&text)?;
            ensure!(
                version == VERSION,
                "it is of version {version}, and this husk reads version {VERSION}"
            );
            Ok(spec::parse(&text)?)
        };
        attempt().with_context(|| {
            format!(
                "cannot read {INDEX_FILE} of the snapshot {}",
                folder.display()
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_of_the_first_release_is_read_whole() {
        let folder = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../../tests/fixtures/snapshot-1"
        );
        let SnapshotIndex {
            run_config, files, ..
        } = SnapshotIndex::read(folder.as_ref()).unwrap();
        let drive = &run_config.config.drives[0];
        assert_eq!(drive.path_on_host.as_deref(), Some("overlay of base.raw"));
        assert_eq!(drive.backing[0].path, "base.raw");
        assert_eq!(run_config.networks[0].interface.as_deref(), Some("tap0"));
        assert!(run_config.agent_network);
        let location = |name| {
            &files
                .iter()
                .find(|entry| entry.name == name)
                .unwrap()
                .location
        };
        assert!(matches!(
            location("overlay of base.raw"),
            FileLocation::Inside { file } if file == "file-1"
        ));
        assert!(matches!(
            location("base.raw"),
            FileLocation::Outside { path, stamp } if path == "/mnt/base.raw" && stamp.size == 1 << 20
        ));
    }
}

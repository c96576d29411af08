//! The state folder.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::files::at;
use crate::secrets::SecretStore;
use crate::slots::SlotLocks;

/// Pods mount this folder rather than the socket in it, which is new after each restart.
pub const POD_FOLDER: &str = "pods";
pub const POD_SOCKET: &str = "node.sock";
pub const HEALTH_SOCKET: &str = "health.sock";
const METRICS_FOLDER: &str = "metrics";

/// A state folder that no other `husk-node` uses.
pub struct StateDir {
    pub folder: PathBuf,
    pub secrets: SecretStore,
    pub slot_locks: SlotLocks,
    _lock: File,
}

impl StateDir {
    pub fn claim(folder: &Path) -> io::Result<Self> {
        for (name, mode) in [
            (POD_FOLDER, 0o755),
            ("secrets", 0o700),
            ("slots", 0o700),
            (METRICS_FOLDER, 0o700),
        ] {
            let path = folder.join(name);
            fs::create_dir_all(&path)
                .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(mode)))
                .map_err(at(&path))?;
        }
        let lock = File::open(folder).map_err(at(folder))?;
        lock.try_lock()
            .map_err(|error| match error {
                TryLockError::WouldBlock => io::Error::other("another husk-node is using it"),
                TryLockError::Error(error) => error,
            })
            .map_err(at(folder))?;
        Ok(Self {
            folder: folder.to_owned(),
            secrets: SecretStore(folder.join("secrets")),
            slot_locks: SlotLocks(folder.join("slots")),
            _lock: lock,
        })
    }

    /// Where the VMM in `slot` sends its metrics.
    pub fn metrics_socket(&self, slot: u16) -> PathBuf {
        self.folder.join(format!("{METRICS_FOLDER}/{slot}.sock"))
    }
}

//! The state folder.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use crate::secrets::Secrets;

/// Pods mount this folder rather than the socket in it, which is new after each restart.
pub const POD_FOLDER: &str = "pods";
pub const POD_SOCKET: &str = "node.sock";
pub const HEALTH_SOCKET: &str = "health.sock";

/// A state folder that no other `husk-node` uses.
pub struct State {
    pub folder: PathBuf,
    pub secrets: Secrets,
    _lock: File,
}

impl State {
    pub fn claim(folder: &Path) -> io::Result<Self> {
        for (name, mode) in [(POD_FOLDER, 0o755), ("secrets", 0o700)] {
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
            secrets: Secrets(folder.join("secrets")),
            _lock: lock,
        })
    }
}

/// Listens at `path`, in place of any socket that an earlier run left.
pub fn listen(path: &Path, mode: u32) -> io::Result<UnixListener> {
    remove(path)?;
    let listener = UnixListener::bind(path).map_err(at(path))?;
    fs::set_permissions(path, Permissions::from_mode(mode)).map_err(at(path))?;
    Ok(listener)
}

/// Like [`listen`], for root alone and for the async runtime.
pub fn listen_async(path: &Path) -> io::Result<tokio::net::UnixListener> {
    let listener = listen(path, 0o600)?;
    listener.set_nonblocking(true)?;
    tokio::net::UnixListener::from_std(listener)
}

pub fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(at(path)(error)),
        _ => Ok(()),
    }
}

/// Adds the path to an error.
pub fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

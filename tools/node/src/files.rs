//! Small helpers for files and sockets, whose errors name the path.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;

use rustix::fs::{XattrFlags, lgetxattr, lsetxattr};

/// Listens at `path`, in place of any socket that an earlier run left.
pub fn listen(path: &Path, mode: u32) -> io::Result<UnixListener> {
    remove(path)?;
    let listener = socket_path::bind(path).map_err(at(path))?;
    fs::set_permissions(path, Permissions::from_mode(mode)).map_err(at(path))?;
    Ok(listener)
}

/// Like [`listen`], for root alone and for the async runtime.
pub fn listen_async(path: &Path) -> io::Result<tokio::net::UnixListener> {
    let listener = listen(path, 0o600)?;
    listener.set_nonblocking(true)?;
    tokio::net::UnixListener::from_std(listener)
}

/// Lets every container use a file under SELinux, which otherwise keeps them from the node's.
///
/// The kubelet relabels a pod's volumes, but not what a device plugin mounts.
pub fn label_for_containers(path: &Path) -> io::Result<()> {
    const ATTRIBUTE: &str = "security.selinux";
    // A level without categories is open to containers of any.
    const CONTEXT: &[u8] = b"system_u:object_r:container_file_t:s0\0";
    // A node without SELinux has no labels.
    if lgetxattr(path, ATTRIBUTE, &mut [0_u8; 0]).is_err() {
        return Ok(());
    }
    lsetxattr(path, ATTRIBUTE, CONTEXT, XattrFlags::empty()).map_err(|error| at(path)(error.into()))
}

/// Removes a file, if it is there.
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

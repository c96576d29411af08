//! `husk-mount-share`, for guests that have no `mount` program.

use std::fs;

use protocol::command::{Empty, MountShare};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, unmount};

use crate::error::{Context, Error, Result};
use crate::mounts;

const FS_TYPE: &str = "virtiofs";

pub fn mount(share: &MountShare) -> Result<Empty> {
    let MountShare { tag, path, .. } = share;
    // A clone has the snapshot's folder mounted, and what it has cached of that must go.
    if let Ok(point) = fs::canonicalize(path) {
        let mut all = mounts::list()?.into_iter();
        if all.any(|mount| mount.mount_point == point && mount.fs_type == FS_TYPE) {
            unmount(&point, UnmountFlags::DETACH).context(format!("unmount {path:?}"))?;
        }
    }
    fs::create_dir_all(path).context(format!("make the folder {path:?}"))?;
    let mut flags = MountFlags::empty();
    flags.set(MountFlags::RDONLY, share.read_only);
    match rustix::mount::mount(tag, path, FS_TYPE, flags, c"") {
        Err(Errno::NODEV) => Err(Error::new("the guest's kernel has no driver for virtio-fs")),
        // So that the host knows to wait for a device that it has only just plugged.
        Err(Errno::INVAL) => Err(Errno::NOENT).context(format!("find the share {tag:?}")),
        mounted => mounted.context(format!("mount {tag:?} on {path:?}")),
    }?;
    Ok(Empty {})
}

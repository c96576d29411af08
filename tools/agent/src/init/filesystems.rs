//! Mounts what programs expect to find, and leaves the disks clean.

use std::ffi::CStr;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_remount, unmount};

use super::warn;
use crate::error::Context;
use crate::mounts;

pub fn mount_all() {
    let plain = MountFlags::NOSUID | MountFlags::NODEV;
    let no_exec = plain | MountFlags::NOEXEC;
    mount_once("proc", "/proc", no_exec, c"");
    mount_once("sysfs", "/sys", no_exec, c"");
    mount_once("cgroup2", "/sys/fs/cgroup", no_exec, c"");
    mount_once("devtmpfs", "/dev", MountFlags::NOSUID, c"mode=755");
    mount_once(
        "devpts",
        "/dev/pts",
        MountFlags::NOSUID,
        c"gid=5,mode=620,ptmxmode=666",
    );
    mount_once("tmpfs", "/dev/shm", plain, c"mode=1777");
    // A root in memory is as good as a tmpfs, and what was packed under /run should show.
    if fs::metadata("/").is_ok_and(|root| rustix::fs::major(root.dev()) != 0) {
        mount_once("tmpfs", "/run", plain, c"mode=755");
    }
    if statvfs("/").is_ok_and(|root| root.f_flag.contains(StatVfsMountFlags::RDONLY)) {
        mount_once("tmpfs", "/tmp", plain, c"mode=1777");
    }
    for (link, target) in [
        ("fd", ""),
        ("stdin", "/0"),
        ("stdout", "/1"),
        ("stderr", "/2"),
    ] {
        // An earlier init may have made them.
        let _ = symlink(format!("/proc/self/fd{target}"), format!("/dev/{link}"));
    }
}

fn mount_once(kind: &str, point: &str, flags: MountFlags, options: &CStr) {
    let _ = fs::create_dir(point);
    let device = |path: &Path| fs::metadata(path).map(|metadata| metadata.dev()).ok();
    let path = Path::new(point);
    if device(path) != device(&path.join("..")) {
        return;
    }
    match mount(kind, point, kind, flags, options) {
        // The kernel was built without it.
        Err(Errno::NODEV | Errno::NOENT) if kind == "cgroup2" => {}
        outcome => warn(outcome.context(format!("mount {kind} on {point}"))),
    }
}

pub fn unmount_all() {
    rustix::fs::sync();
    let mounts = mounts::list().unwrap_or_default();
    for mount in mounts
        .iter()
        .rev()
        .filter(|mount| mounts::is_on_a_disk(mount))
    {
        // The root cannot be unmounted. Once read-only, it is just as clean.
        if mount.mount_point == Path::new("/")
            || unmount(&mount.mount_point, UnmountFlags::empty()).is_err()
        {
            let outcome = mount_remount(&mount.mount_point, MountFlags::RDONLY, "");
            warn(outcome.context(format!("make {:?} read-only", mount.mount_point)));
        }
    }
}

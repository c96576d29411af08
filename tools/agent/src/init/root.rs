//! The guest's root: an image's disk, or the initramfs itself.

use std::fs;
use std::path::Path;

use protocol::modules::{PACKED_FOLDER, ROOT_VARIABLE};
use rustix::mount::{MountFlags, mount, mount_move, mount_remount};
use rustix::process::{chdir, chroot};

use crate::error::{Context, Result};

const NEW_ROOT: &str = "/.husk/root";
/// They describe the machine that built the image. The agent writes this one's.
const HOST_FILES: [&str; 2] = ["/etc/hosts", "/etc/resolv.conf"];

/// Moves to the disk that the kernel's command line names. With none, the root stays.
pub fn set_up() -> Result<()> {
    match std::env::var_os(ROOT_VARIABLE) {
        Some(disk) => switch_to(disk.as_ref()),
        None => {
            grow_initramfs();
            Ok(())
        }
    }
}

fn switch_to(disk: &Path) -> Result<()> {
    let root = Path::new(NEW_ROOT);
    fs::create_dir_all(root).context("make a mount point")?;
    // Its changes are thrown away, so a flush would only cost the host time.
    mount(disk, root, "ext4", MountFlags::NOATIME, c"nobarrier")
        .context(format!("mount the image from {disk:?}"))?;
    for name in ["dev", "proc", "sys"] {
        let point = root.join(name);
        let _ = fs::create_dir(&point);
        mount_move(format!("/{name}"), &point).context(format!("mount /{name} in the image"))?;
    }
    // Nothing can reach the initramfs afterwards, but it would keep its memory.
    let _ = fs::remove_dir_all(PACKED_FOLDER);
    // A container runtime in the guest can pivot only from a root that is a mount of its own.
    (chdir(root).and_then(|()| mount_move(".", "/")))
        .and_then(|()| chroot("."))
        .context("make the image the root")?;
    for file in HOST_FILES {
        let _ = fs::remove_file(file);
    }
    Ok(())
}

/// Linux limits an initramfs to half of the memory that it has found by early in the boot.
fn grow_initramfs() {
    let is_in_memory = rustix::fs::statfs("/").is_ok_and(|root| root.f_type == libc::TMPFS_MAGIC);
    if is_in_memory && Path::new(PACKED_FOLDER).with_file_name("").exists() {
        // Failing leaves it at its old size.
        let _ = mount_remount("/", MountFlags::empty(), "size=90%,nr_inodes=0");
    }
}

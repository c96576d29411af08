//! The VMM's private root.
//!
//! An earlier VMM may have left anything in a jail, so no step here follows a link in it, and
//! each file that the jailer needs is made afresh.

mod jail;
mod program;

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path};

use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags,
    MoveMountFlags, OpenTreeFlags, UnmountFlags,
};
use rustix::process::{chdir, fchdir, pivot_root};

pub use self::jail::Jail;
pub use self::program::Program;
use crate::error::{Context, Result};
use crate::privileges::User;
use crate::sys;

/// Mounts a file system where no path leads to it.
pub fn mount_detached(kind: &str, options: &[(&str, &str)]) -> io::Result<OwnedFd> {
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in options {
        mount::fsconfig_set_string(&context, *key, *value)?;
    }
    mount::fsconfig_create(&context)?;
    Ok(mount::fsmount(
        &context,
        FsMountFlags::FSMOUNT_CLOEXEC,
        MountAttrFlags::MOUNT_ATTR_NOSUID,
    )?)
}

/// Makes the jail, or else an empty read-only tmpfs, this process's root, with the program in it.
pub fn enter(jail: Option<&Jail>, program: &Program, user: &User) -> Result<()> {
    if let Some(jail) = jail {
        // Unlike a descriptor, the working folder moves into the new mount namespace.
        fchdir(jail.root()).context("enter the jail")?;
    }
    sys::unshare_mounts().context("make a mount namespace")?;
    // Nothing flows back to the host, but what the host later mounts in the jail still appears.
    mount::mount_change(
        "/",
        MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
    )
    .context("make the mounts private")?;

    let clone = |path: &Path, flags| {
        mount::open_tree(
            CWD,
            path,
            flags | OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
        )
    };
    let attach = |tree: &OwnedFd, onto: &OwnedFd| {
        mount::move_mount(
            tree,
            "",
            onto,
            "",
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH,
        )
    };
    let root = match jail {
        Some(_) => clone(".".as_ref(), OpenTreeFlags::AT_RECURSIVE).map_err(io::Error::from),
        None => mount_detached("tmpfs", &[("mode", "755")]),
    };
    let root = root.context("mount the VMM's root")?;
    mount::move_mount(&root, "", CWD, "/", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
        .context("mount the VMM's root")?;

    let mut mounted = Vec::new();
    for part in &program.files {
        let mut add = || {
            let file = create_at_path(root.as_fd(), &part.jail_path)?;
            if part.is_usable_by_all()? {
                mounted.push(&part.jail_path);
                return Ok(attach(
                    &clone(&part.host_path, OpenTreeFlags::empty())?,
                    &file,
                )?);
            }
            // The original's owner and mode would keep the VMM's user out.
            fs::fchown(&file, Some(user.uid), Some(user.gid))?;
            fs::fchmod(&file, Mode::RUSR | Mode::XUSR)?;
            io::copy(&mut File::open(&part.host_path)?, &mut File::from(file)).map(drop)
        };
        add().context(format_args!(
            "put {} in the VMM's root",
            part.host_path.display()
        ))?;
    }

    let pivot = || {
        fchdir(&root)?;
        pivot_root(".", ".")?;
        mount::unmount(".", UnmountFlags::DETACH)?;
        chdir("/")
    };
    pivot().context("change to the VMM's root")?;

    let sealed = MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::RDONLY;
    for path in mounted {
        mount::mount_remount(path, sealed, "")
            .context(format_args!("make {} read-only", path.display()))?;
    }
    // A jail's device nodes must work even where the host has mounted it `nodev`.
    let flags = if jail.is_some() {
        MountFlags::BIND | MountFlags::NOSUID
    } else {
        sealed
    };
    mount::mount_remount("/", flags, "").context("set the root's mount options")
}

/// Opens the folder `name`, making it first if need be. A link in its place is removed.
fn make_folder(parent: BorrowedFd, name: &OsStr, mode: u32) -> io::Result<OwnedFd> {
    let open = || {
        fs::openat(
            parent,
            name,
            OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )
    };
    match open() {
        Err(Errno::NOENT) => {}
        Err(Errno::NOTDIR | Errno::LOOP)
            if FileType::from_raw_mode(
                fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode,
            )
            .is_symlink() =>
        {
            remove(parent, name)?
        }
        result => return Ok(result?),
    }
    match fs::mkdirat(parent, name, Mode::from_raw_mode(mode)) {
        // Another jailer was quicker.
        Err(Errno::EXIST) => Ok(open()?),
        result => {
            let folder = result.and_then(|()| open())?;
            // The caller's umask must not shut the VMM out.
            fs::fchmod(&folder, Mode::from_raw_mode(mode))?;
            Ok(folder)
        }
    }
}

/// Makes a new empty file in place of whatever had the name.
fn create(folder: BorrowedFd, name: &OsStr) -> io::Result<OwnedFd> {
    remove(folder, name)?;
    Ok(fs::openat(
        folder,
        name,
        OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
        Mode::from_raw_mode(0o644),
    )?)
}

fn create_at_path(root: BorrowedFd, path: &Path) -> io::Result<OwnedFd> {
    let mut folder = root.try_clone_to_owned()?;
    for part in path.parent().into_iter().flat_map(Path::components) {
        match part {
            Component::RootDir => {}
            Component::Normal(name) => folder = make_folder(folder.as_fd(), name, 0o755)?,
            _ => return Err(io::ErrorKind::InvalidFilename.into()),
        }
    }
    create(folder.as_fd(), path.file_name().unwrap_or_default())
}

fn remove(folder: BorrowedFd, name: &OsStr) -> io::Result<()> {
    match fs::unlinkat(folder, name, AtFlags::empty()) {
        Err(Errno::NOENT) => Ok(()),
        Err(Errno::ISDIR) => Ok(fs::unlinkat(folder, name, AtFlags::REMOVEDIR)?),
        result => Ok(result?),
    }
}

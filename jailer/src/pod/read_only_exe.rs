//! Keeps the jailer's own file out of a pod's reach.
//!
//! Copies of the jailer run in the pod, where a process with `CAP_SYS_PTRACE` can open their
//! `/proc/PID/exe`. If that led to a writable mount, the pod could replace a program that root runs.

use std::env;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::fs::{CWD, StatVfsMountFlags, statvfs};
use rustix::mount::{OpenTreeFlags, open_tree};

use crate::sys;

/// Starts the jailer afresh from a read-only mount of its file, unless it runs from one already.
pub fn run_from_read_only_mount(proc_dir: &Path) -> io::Result<()> {
    let exe = proc_dir.join("self/exe");
    if statvfs(&exe)?.f_flag.contains(StatVfsMountFlags::RDONLY) {
        // After a fresh start the process is named after a descriptor.
        return Ok(rustix::thread::set_name(c"husk-jailer")?);
    }
    let mount = open_tree(
        CWD,
        exe,
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
    )?;
    match sys::make_read_only(mount.as_fd()) {
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => return Ok(()),
        result => result?,
    }
    let mut arguments = env::args_os();
    let mut again = Command::new(proc_dir.join(format!("self/fd/{}", mount.as_raw_fd())));
    Err(again
        .arg0(arguments.next().unwrap_or_default())
        .args(arguments)
        .exec())
}

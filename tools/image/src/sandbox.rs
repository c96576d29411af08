//! Gives up what a pull does not need, before it reads anything that a stranger has made.

use std::path::Path;

use anyhow::{Context, Result};
use landlock::{
    ABI, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr,
    path_beneath_rules,
};
use seccomp::Allow;

/// The rest of that argument holds flags.
const SOCKET_TYPE_MASK: u32 = 0xf;

const FILES: &[i64] = &[
    libc::SYS_open,
    libc::SYS_openat,
    libc::SYS_access,
    libc::SYS_fstat,
    libc::SYS_newfstatat,
    libc::SYS_statx,
    libc::SYS_getcwd,
    libc::SYS_getdents64,
    libc::SYS_readlink,
    libc::SYS_lseek,
    libc::SYS_pread64,
    libc::SYS_pwrite64,
    libc::SYS_readv,
    libc::SYS_writev,
    libc::SYS_copy_file_range,
    libc::SYS_ftruncate,
    libc::SYS_fallocate,
    libc::SYS_fsync,
    libc::SYS_fcntl,
    libc::SYS_flock,
    libc::SYS_utimensat,
    libc::SYS_mkdir,
    libc::SYS_rename,
    libc::SYS_renameat,
    libc::SYS_unlink,
    libc::SYS_unlinkat,
    libc::SYS_rmdir,
];

/// For the HTTP client, and for the C library's look-ups of names.
const NETWORK: &[i64] = &[
    libc::SYS_bind,
    libc::SYS_connect,
    libc::SYS_getpeername,
    libc::SYS_getsockname,
    libc::SYS_getsockopt,
    libc::SYS_setsockopt,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
    libc::SYS_shutdown,
    libc::SYS_epoll_create1,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_wait,
    libc::SYS_eventfd2,
    libc::SYS_uname,
];

const THREADS: &[i64] = &[
    libc::SYS_clock_nanosleep,
    libc::SYS_rseq,
    libc::SYS_sched_getaffinity,
    libc::SYS_set_robust_list,
];

const IN_PART: &[Allow] = &[
    Allow::Matching {
        call: libc::SYS_clone,
        index: 0,
        mask: libc::CLONE_THREAD as u32,
        value: libc::CLONE_THREAD as u32,
    },
    Allow::with(libc::SYS_prctl, 0, libc::PR_SET_NAME as u32),
    // A Unix socket could lead to a daemon, such as Docker's, that does whatever it is told.
    Allow::with(libc::SYS_socket, 0, libc::AF_INET as u32),
    Allow::with(libc::SYS_socket, 0, libc::AF_INET6 as u32),
    // For the async runtime. Unlike a pair of datagram sockets, this one can reach nothing else.
    Allow::Matching {
        call: libc::SYS_socketpair,
        index: 1,
        mask: SOCKET_TYPE_MASK,
        value: libc::SOCK_STREAM as u32,
    },
    Allow::with(libc::SYS_ioctl, 1, libc::FIONBIO as u32),
    Allow::with(libc::SYS_ioctl, 1, libc::FIONREAD as u32),
    // The progress bar asks whether it has a terminal, and how wide.
    Allow::with(libc::SYS_ioctl, 1, libc::TCGETS as u32),
    Allow::with(libc::SYS_ioctl, 1, libc::TCGETS2 as u32),
    Allow::with(libc::SYS_ioctl, 1, libc::TIOCGWINSZ as u32),
];

/// From here on, this thread and those that it starts can run no program, and can write only under
/// `writable`. The process must have no other thread yet.
pub fn enter(writable: &[&Path]) -> Result<()> {
    restrict_writes(writable).context("cannot confine itself with Landlock")?;
    let calls = [FILES, NETWORK, THREADS].concat().into_iter();
    let allowed = Vec::from_iter(calls.map(Allow::Call).chain(IN_PART.iter().copied()));
    seccomp::confine_thread(&allowed).context("cannot install a seccomp filter")
}

/// It does nothing before Linux 5.19, whose Landlock is the first that lets a file be renamed into
/// another folder.
fn restrict_writes(writable: &[&Path]) -> Result<()> {
    let write = AccessFs::from_write(ABI::V3);
    Ruleset::default()
        .set_compatibility(CompatLevel::SoftRequirement)
        .handle_access(AccessFs::Refer)?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(write)?
        .create()?
        .add_rules(path_beneath_rules(writable, write))?
        .restrict_self()?;
    Ok(())
}

#[test]
fn a_pull_can_run_no_program_and_reach_no_unix_socket() {
    let cache = tempfile::tempdir().unwrap();
    let confined = || {
        enter(&[cache.path()]).unwrap();
        std::fs::write(cache.path().join("disk"), "data").unwrap();
        let program = std::process::Command::new("/bin/true").status();
        let socket = std::os::unix::net::UnixDatagram::unbound();
        [program.err(), socket.err()].map(|error| error?.raw_os_error())
    };
    let errors = std::thread::scope(|scope| scope.spawn(confined).join());
    assert_eq!(errors.unwrap(), [Some(libc::ENOSYS); 2]);
}

#[test]
fn a_pull_can_change_no_file_outside_its_cache() {
    use std::fs;

    let [cache, home] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (kept, new) = (home.path().join("kept"), home.path().join("new"));
    fs::write(&kept, "data").unwrap();
    let confined = || {
        enter(&[cache.path()]).unwrap();
        let changes = [
            fs::write(&new, "other"),
            fs::write(&kept, "other"),
            fs::remove_file(&kept),
            fs::rename(&kept, cache.path().join("taken")),
        ];
        changes.map(|outcome| outcome.err()?.raw_os_error())
    };
    let errors = std::thread::scope(|scope| scope.spawn(confined).join());
    let needs = "this test needs Landlock, from Linux 5.19 or later";
    assert_eq!(errors.unwrap(), [Some(libc::EACCES); 4], "{needs}");
    assert_eq!(fs::read_to_string(kept).unwrap(), "data");
}

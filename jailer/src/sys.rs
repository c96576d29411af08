//! The system calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;
use std::time::Duration;

use libc::c_int;
use rustix::process::Pid;
use rustix::thread::UnshareFlags;

const F_SETSIG: c_int = 10;

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

/// Returns the child's id in the parent, and `None` in the child.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: the jailer has one thread, so the child inherits no lock that another thread holds.
    check(unsafe { libc::fork() }).map(Pid::from_raw)
}

/// Ends a forked child without running the destructors of what its parent still owns.
pub fn exit(status: c_int) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}

pub fn unshare_mounts() -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table can invalidate anything.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?)
}

pub fn unshare_pids() -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table can invalidate anything.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWPID) }?)
}

/// Makes a detached mount read-only. Linux has this from 5.12.
pub fn make_read_only(mount: BorrowedFd) -> io::Result<()> {
    // `struct mount_attr`: flags to set, flags to clear, propagation, user namespace.
    let change = [libc::MOUNT_ATTR_RDONLY, 0, 0, 0];
    let (fd, len) = (mount.as_raw_fd(), size_of_val(&change));
    // SAFETY: the kernel reads the empty path, and `len` bytes of `change`.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            fd,
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            change.as_ptr(),
            len,
        )
    };
    check(result as c_int).map(drop)
}

/// A copy of a descriptor that the jailer inherited.
pub fn inherited(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: duplicating touches no memory, and fails if `fd` is not open.
    let copy = check(unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}

/// Closes every descriptor but the standard streams and `keep`, then runs `rest` and exits.
///
/// It never returns, so the owners of the closed descriptors never use or close them again.
pub fn close_others_then(keep: &[RawFd], rest: impl FnOnce(io::Result<()>) -> c_int) -> ! {
    let mut keep: Vec<_> = keep.iter().map(|&fd| fd as u32).chain([u32::MAX]).collect();
    keep.sort_unstable();
    let mut first = 3;
    let closed = keep.into_iter().try_for_each(|kept| {
        if kept > first {
            // SAFETY: see above; `rest` is given only what was kept.
            check(unsafe { libc::syscall(libc::SYS_close_range, first, kept - 1, 0) } as c_int)?;
        }
        first = first.max(kept.saturating_add(1));
        Ok(())
    });
    exit(rest(closed))
}

/// Attaches a descriptor of `/dev/net/tun`, or of a macvtap, to the tap `name`.
pub fn attach_tap(tun: BorrowedFd, name: &str, flags: c_int) -> io::Result<()> {
    let mut request = [0; size_of::<libc::ifreq>()];
    let (name_field, rest) = request.split_at_mut(libc::IFNAMSIZ);
    let room = name_field[..libc::IFNAMSIZ - 1]
        .get_mut(..name.len())
        .ok_or(io::ErrorKind::InvalidFilename)?;
    room.copy_from_slice(name.as_bytes());
    rest[..2].copy_from_slice(&(flags as u16).to_ne_bytes());
    // SAFETY: the kernel reads and writes one `ifreq`, which is the size of `request`.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) }).map(drop)
}

/// The supplementary groups of the process at the other end of a Unix socket.
pub fn peer_groups(socket: BorrowedFd) -> io::Result<Vec<u32>> {
    let mut groups = vec![0u32; 32];
    loop {
        let mut len = size_of_val(&groups[..]) as libc::socklen_t;
        let (fd, buffer) = (socket.as_raw_fd(), groups.as_mut_ptr().cast());
        // SAFETY: the kernel writes at most `len` bytes, which is the size of `groups`.
        let result = check(unsafe {
            libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERGROUPS, buffer, &mut len)
        });
        groups.resize(len as usize / size_of::<u32>(), 0);
        match result {
            Err(error) if error.raw_os_error() == Some(libc::ERANGE) => {}
            result => return result.map(|_| groups),
        }
    }
}

/// Has the kernel kill this process, even after exec, when the pipe's last writer closes it.
pub fn kill_when_pipe_closes(pipe: BorrowedFd) -> io::Result<()> {
    let own_pid = std::process::id() as c_int;
    for (command, value) in [
        (libc::F_SETOWN, own_pid),
        (F_SETSIG, libc::SIGKILL),
        (libc::F_SETFL, libc::O_ASYNC),
    ] {
        // SAFETY: each of these commands takes a plain integer.
        check(unsafe { libc::fcntl(pipe.as_raw_fd(), command, value) })?;
    }
    Ok(())
}

/// Sets the file system group id to the saved group id.
pub fn use_saved_group_for_files() -> io::Result<()> {
    let [mut real, mut effective, mut saved] = [0; 3];
    // SAFETY: the kernel writes one id to each of three live values. `setfsgid` takes a plain one.
    let now = unsafe {
        check(libc::getresgid(&mut real, &mut effective, &mut saved))?;
        libc::setfsgid(saved);
        // It reports no error, only the previous id.
        libc::setfsgid(saved)
    };
    if now as u32 == saved {
        Ok(())
    } else {
        Err(io::ErrorKind::PermissionDenied.into())
    }
}

/// Has the kernel end this process after so long, whatever it is waiting for. Zero cancels that.
pub fn set_watchdog(timeout: Duration) {
    // SAFETY: the default action installs no handler, and `alarm` takes a plain value.
    unsafe {
        libc::signal(libc::SIGALRM, libc::SIG_DFL);
        libc::alarm(timeout.as_secs() as u32);
    }
}

/// A set of signals.
pub struct SignalSet(libc::sigset_t);

impl SignalSet {
    /// Blocks these signals and no others.
    pub fn block_only(signals: &[c_int]) -> io::Result<Self> {
        let mut set = MaybeUninit::uninit();
        // SAFETY: `sigemptyset` initialises the set before anything reads it.
        unsafe {
            libc::sigemptyset(set.as_mut_ptr());
            for &signal in signals {
                libc::sigaddset(set.as_mut_ptr(), signal);
            }
            check(libc::sigprocmask(
                libc::SIG_SETMASK,
                set.as_ptr(),
                ptr::null_mut(),
            ))?;
            Ok(Self(set.assume_init()))
        }
    }

    /// Waits for one of the signals.
    pub fn wait(&self) -> c_int {
        let mut signal = 0;
        // SAFETY: both pointers are to live values.
        unsafe { libc::sigwait(&self.0, &mut signal) };
        signal
    }
}

/// Undoes an inherited `SIG_IGN` of SIGCHLD, under which the kernel would discard exit statuses.
pub fn keep_child_statuses() {
    // SAFETY: the default action installs no handler.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

//! The system calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::accounts::Account;

const ADDRESS_SIZE: libc::socklen_t = size_of::<libc::sockaddr_vm>() as _;

fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

fn vsock_address(cid: u32, port: u32) -> libc::sockaddr_vm {
    let svm_family = libc::AF_VSOCK as _;
    libc::sockaddr_vm {
        svm_family,
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: cid,
        svm_zero: [0; 4],
    }
}

fn vsock_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC;
    Ok(rustix::net::socket_with(
        AddressFamily::VSOCK,
        SocketType::STREAM,
        flags,
        None,
    )?)
}

/// Listens on any of the guest's addresses, so the socket still works when a clone gets another.
pub fn vsock_listen(port: u32) -> io::Result<OwnedFd> {
    let socket = vsock_socket()?;
    let address = vsock_address(libc::VMADDR_CID_ANY, port);
    // SAFETY: the pointer is to a `sockaddr_vm` of the size given.
    check(unsafe {
        libc::bind(
            socket.as_raw_fd(),
            (&raw const address).cast(),
            ADDRESS_SIZE,
        )
    })?;
    rustix::net::listen(&socket, 128)?;
    Ok(socket)
}

/// Accepts a connection, and tells whether it comes from the host.
pub fn vsock_accept(listener: &OwnedFd) -> io::Result<(OwnedFd, bool)> {
    let (mut peer, mut size) = (vsock_address(0, 0), ADDRESS_SIZE);
    // SAFETY: the pointer is to a `sockaddr_vm` of the size given.
    let fd = check(unsafe {
        libc::accept4(
            listener.as_raw_fd(),
            (&raw mut peer).cast(),
            &mut size,
            libc::SOCK_CLOEXEC,
        )
    })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok((
        unsafe { OwnedFd::from_raw_fd(fd) },
        peer.svm_cid == libc::VMADDR_CID_HOST,
    ))
}

pub fn vsock_connect_to_host(port: u32) -> io::Result<OwnedFd> {
    let socket = vsock_socket()?;
    let address = vsock_address(libc::VMADDR_CID_HOST, port);
    // SAFETY: the pointer is to a `sockaddr_vm` of the size given.
    check(unsafe {
        libc::connect(
            socket.as_raw_fd(),
            (&raw const address).cast(),
            ADDRESS_SIZE,
        )
    })?;
    Ok(socket)
}

/// Freezes or thaws the file system that holds `file`.
pub fn set_frozen(file: &File, frozen: bool) -> io::Result<()> {
    let request = libc::_IOWR::<libc::c_int>(b'X'.into(), if frozen { 119 } else { 120 });
    // SAFETY: FIFREEZE and FITHAW ignore their argument.
    check(unsafe { libc::ioctl(file.as_raw_fd(), request, 0) }).map(drop)
}

/// Sets the hardware clock to a time in seconds since 1970.
pub fn set_rtc(rtc: &File, seconds: i64) -> io::Result<()> {
    // SAFETY: all zeroes is a valid `tm`.
    let mut time: libc::tm = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are to live values of the right types.
    unsafe { libc::gmtime_r(&seconds, &mut time) };
    let request = libc::_IOW::<[libc::c_int; 9]>(b'p'.into(), 0x0a);
    // SAFETY: RTC_SET_TIME reads an `rtc_time`, which is the first nine fields of a `tm`.
    check(unsafe { libc::ioctl(rtc.as_raw_fd(), request, &raw const time) }).map(drop)
}

/// The time zone's abbreviation, and its offset east of UTC in seconds.
pub fn time_zone(seconds: i64) -> Option<(String, i64)> {
    unsafe extern "C" {
        fn tzset();
    }
    // SAFETY: all zeroes is a valid `tm`. The agent never changes its environment, which `tzset`
    // reads. The C library never frees the string that `tm_zone` points to.
    unsafe {
        tzset();
        let mut time: libc::tm = std::mem::zeroed();
        let known = !libc::localtime_r(&seconds, &mut time).is_null() && !time.tm_zone.is_null();
        known.then(|| {
            (
                CStr::from_ptr(time.tm_zone).to_string_lossy().into(),
                time.tm_gmtoff,
            )
        })
    }
}

/// Makes the command lead a new session, with its standard input as its terminal if `has_tty`,
/// and take on `account`.
pub fn start_session(command: &mut Command, has_tty: bool, account: Option<Account>) {
    let prepare = move || {
        rustix::process::setsid()?;
        if has_tty {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        if let Some(Account {
            uid, gid, groups, ..
        }) = &account
        {
            rustix::thread::set_thread_groups(groups)?;
            rustix::thread::set_thread_res_gid(*gid, *gid, *gid)?;
            rustix::thread::set_thread_res_uid(*uid, *uid, *uid)?;
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls. It neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
}

/// Signals every process but init.
pub fn signal_all(signal: rustix::process::Signal) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(-1, signal.as_raw()) };
}

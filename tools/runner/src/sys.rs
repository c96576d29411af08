//! All of this crate's `unsafe`, behind safe interfaces.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

/// The bytes of an `ifreq`: an interface's name, then one value.
type InterfaceRequest = [u8; size_of::<libc::ifreq>()];

/// Makes an open `/dev/net/tun` one queue of the tap `name`.
pub fn attach_tap(tun: BorrowedFd, name: &str, flags: libc::c_int) -> io::Result<()> {
    let mut request = interface_request(name)?;
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&(flags as u16).to_ne_bytes());
    // SAFETY: The kernel reads and writes one `ifreq`, which is the size of `request`.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) })
}

/// The MTU of the interface `name`, in the network namespace of `socket`.
pub fn interface_mtu(socket: BorrowedFd, name: &str) -> io::Result<u32> {
    let mut request = interface_request(name)?;
    // SAFETY: The kernel reads and writes one `ifreq`, which is the size of `request`.
    check(unsafe {
        libc::ioctl(
            socket.as_raw_fd(),
            libc::SIOCGIFMTU as _,
            request.as_mut_ptr(),
        )
    })?;
    Ok(u32::from_ne_bytes(
        request[libc::IFNAMSIZ..].as_chunks().0[0],
    ))
}

/// Gives the heap's free pages back to the kernel.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: It touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0)
    };
}

fn interface_request(name: &str) -> io::Result<InterfaceRequest> {
    let mut request = [0; size_of::<InterfaceRequest>()];
    // The last byte of the name's field stays NUL.
    request[..libc::IFNAMSIZ - 1]
        .get_mut(..name.len())
        .ok_or(io::ErrorKind::InvalidFilename)?
        .copy_from_slice(name.as_bytes());
    Ok(request)
}

fn check(result: libc::c_int) -> io::Result<()> {
    match result {
        0.. => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

//! System calls that no safe crate wraps.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use vhost::vhost_kern::vhost_binding::{VHOST_NET_SET_BACKEND, vhost_vring_file};
use vm_memory::{GuestAddress, GuestMemoryBackend};

use crate::GuestRam;
use crate::irq::EventNotifier;

fn checked(result: libc::c_int) -> io::Result<()> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

impl std::os::fd::AsFd for EventNotifier {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: The notifier owns the descriptor for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.eventfd().as_raw_fd()) }
    }
}

fn interface_request(name: &str, flags: i32) -> io::Result<libc::ifreq> {
    let mut ifr_name = [0; libc::IFNAMSIZ];
    if name.len() >= ifr_name.len() || name.contains(['\0', '%']) {
        return Err(io::Error::other(
            "an interface's name is at most 15 bytes, without '%'",
        ));
    }
    ifr_name
        .iter_mut()
        .zip(name.bytes())
        .for_each(|(slot, byte)| *slot = byte as libc::c_char);
    let ifr_ifru = libc::__c_anonymous_ifr_ifru {
        ifru_flags: flags as i16,
    };
    Ok(libc::ifreq { ifr_name, ifr_ifru })
}

/// Makes an open `/dev/net/tun` one queue of the tap `name`.
pub fn attach_tap(tun: &File, name: &str, multi_queue: bool) -> io::Result<()> {
    let queues = if multi_queue {
        libc::IFF_MULTI_QUEUE
    } else {
        0
    };
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR | queues;
    let mut request = interface_request(name, flags)?;
    // SAFETY: The kernel reads and writes one `ifreq`.
    checked(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &mut request) })
}

pub fn set_tap_header_size(tap: &File, size: libc::c_int) -> io::Result<()> {
    // SAFETY: The kernel reads one `int`.
    checked(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETVNETHDRSZ, &size) })
}

pub fn set_tap_offloads(tap: &File, offloads: libc::c_uint) -> io::Result<()> {
    // SAFETY: The argument is a plain value.
    checked(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, u64::from(offloads)) })
}

pub fn set_tap_queue_enabled(tap: &File, enabled: bool) -> io::Result<()> {
    let flags = if enabled {
        libc::IFF_ATTACH_QUEUE
    } else {
        libc::IFF_DETACH_QUEUE
    };
    let request = interface_request("", flags)?;
    // SAFETY: The kernel reads one `ifreq`.
    checked(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETQUEUE, &request) })
}

/// The `vhost` crate has this call only for a device that it opened by path.
pub fn set_vhost_net_backend(vhost: &File, queue: usize, tap: Option<&File>) -> io::Result<()> {
    let backend = vhost_vring_file {
        index: queue as u32,
        fd: tap.map_or(-1, File::as_raw_fd),
    };
    // SAFETY: The kernel reads one `vhost_vring_file`.
    checked(unsafe { libc::ioctl(vhost.as_raw_fd(), VHOST_NET_SET_BACKEND(), &backend) })
}

fn byte_lock(file: &File, command: i32, kind: i32, byte: i64) -> io::Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: kind as i16,
        l_whence: 0,
        l_start: byte,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: The kernel reads and writes one `flock`.
    checked(unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) })?;
    Ok(lock)
}

/// Takes or drops a shared lock on one byte. The lock belongs to the open file description.
pub fn set_byte_lock(file: &File, byte: i64, held: bool) -> io::Result<()> {
    let kind = if held { libc::F_RDLCK } else { libc::F_UNLCK };
    byte_lock(file, libc::F_OFD_SETLK, kind, byte).map(drop)
}

pub fn is_byte_locked_by_another(file: &File, byte: i64) -> io::Result<bool> {
    let lock = byte_lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte)?;
    Ok(i32::from(lock.l_type) != libc::F_UNLCK)
}

/// Gives guest pages back to the host. What they read as afterwards is undefined.
pub fn release_guest_pages(ram: &GuestRam, start: GuestAddress, len: usize) -> io::Result<()> {
    let slice = ram.get_slice(start, len).map_err(io::Error::other)?;
    let shared = ram
        .find_region(start)
        .is_some_and(|region| region.flags() & libc::MAP_SHARED != 0);
    let advice = if shared {
        libc::MADV_REMOVE
    } else {
        libc::MADV_DONTNEED
    };
    // SAFETY: The range is guest memory, whose contents nothing in the VMM relies on.
    checked(unsafe { libc::madvise(slice.ptr_guard_mut().as_ptr().cast(), len, advice) })
}

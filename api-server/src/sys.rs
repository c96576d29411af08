//! All of this crate's `unsafe`, behind safe interfaces.
#![allow(unsafe_code)]

use std::os::fd::{FromRawFd, OwnedFd};

/// Takes an inherited descriptor, if it is open. Call it once for a number, before opening any.
pub fn adopt(number: i32) -> Option<OwnedFd> {
    // SAFETY: The call takes plain values. Nothing else in the process knows of the descriptor.
    unsafe {
        (libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) == 0)
            .then(|| OwnedFd::from_raw_fd(number))
    }
}

/// Otherwise each thread gets a heap of its own, and the C library reads `/proc` to trim it.
pub fn use_one_heap() {
    // SAFETY: The call takes plain values.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

//! All of this crate's `unsafe`, behind safe interfaces.
#![allow(unsafe_code)]

use std::ffi::c_void;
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

/// Unmaps the program's code, most of which only the start needed. What runs again comes back from
/// the page cache.
pub fn release_start_up_code() {
    unsafe extern "C" {
        // The linker puts these around the program's code and constants.
        static __executable_start: c_void;
        static etext: c_void;
    }
    let (start, end) = (&raw const __executable_start, &raw const etext);
    // SAFETY: These pages are a read-only mapping of the program's file.
    unsafe {
        libc::madvise(
            start.cast_mut(),
            end.addr() - start.addr(),
            libc::MADV_DONTNEED,
        )
    };
}

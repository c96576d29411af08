//! The few system calls that these tests need and no safe crate wraps.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};

/// One thread of another process, held still until this is dropped.
pub struct StoppedThread(u32);

impl StoppedThread {
    pub fn new(thread: u32) -> Self {
        // SAFETY: The calls take plain values.
        unsafe {
            assert_eq!(
                libc::ptrace(libc::PTRACE_SEIZE, thread, 0, 0),
                0,
                "this test needs ptrace"
            );
            libc::ptrace(libc::PTRACE_INTERRUPT, thread, 0, 0);
            libc::waitpid(thread as i32, std::ptr::null_mut(), libc::__WALL);
        }
        Self(thread)
    }
}

impl Drop for StoppedThread {
    fn drop(&mut self) {
        // SAFETY: The call takes plain values.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0, 0, 0) };
    }
}

/// Answers a fault at `address` in the process that made the userfaultfd.
pub fn supply_page(faults: BorrowedFd<'_>, address: u64, page: &[u8]) {
    const UFFDIO_COPY: u64 = 0xc028_aa03;
    let mut request = [address, page.as_ptr() as u64, page.len() as u64, 0, 0];
    // SAFETY: The kernel reads the page, and reads and writes the five words of a `uffdio_copy`.
    unsafe { libc::ioctl(faults.as_raw_fd(), UFFDIO_COPY, &mut request) };
}

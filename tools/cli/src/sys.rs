//! The calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::ffi::c_void;

use rustix::mm::{Advice, madvise};

/// Gives back the memory that only the start needed: the code that read the command line and made
/// the disks, and the heap that it used. That is most of this process, which then mostly sleeps.
pub fn release_unused_memory() {
    unsafe extern "C" {
        // The linker puts these around the program's code and constants.
        static __executable_start: c_void;
        static etext: c_void;
    }
    #[cfg(target_env = "gnu")]
    // SAFETY: it only returns free pages of the heap to the kernel.
    unsafe {
        libc::malloc_trim(0)
    };
    let (start, end) = (&raw const __executable_start, &raw const etext);
    let page = rustix::param::page_size();
    let length = (end.addr() - start.addr()) / page * page;
    // SAFETY: these pages are a read-only mapping of the program's file, from which the kernel
    // reads any of them again when it is next used.
    let _ = unsafe { madvise(start.cast_mut(), length, Advice::LinuxDontNeed) };
}

//! Gives back the memory that only a program's start needed.
#![allow(unsafe_code)]

use std::ffi::c_void;

const PAGE: usize = 4096;
/// Twice what the kernel maps around a fault.
const PIECE: usize = 128 << 10;

unsafe extern "C" {
    // The linker puts these around the program's code and constants.
    static __executable_start: c_void;
    static etext: c_void;
}

/// Trims the heap and unmaps the program's code. What runs again comes back from the page cache.
pub fn release_start_up_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: It only returns free pages of the heap to the kernel.
    unsafe {
        libc::malloc_trim(0)
    };
    let start = (&raw const __executable_start).cast_mut();
    let len = ((&raw const etext).addr() - start.addr()) / PAGE * PAGE;
    let advise = |offset: usize, most: usize, advice| {
        // SAFETY: These pages are a read-only mapping of the program's file, so none is lost.
        unsafe { libc::madvise(start.byte_add(offset), most.min(len - offset), advice) };
    };
    // A fault maps a whole folio of up to 2 MiB if that lies in one mapping, so make many mappings.
    for offset in (0..len).step_by(2 * PIECE) {
        advise(offset, PIECE, libc::MADV_RANDOM);
    }
    advise(0, len, libc::MADV_DONTNEED);
}

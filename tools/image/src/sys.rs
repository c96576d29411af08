//! All of this crate's `unsafe`.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};

unsafe extern "C" {
    fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
}

/// Has names looked up only in `/etc/hosts` and DNS, which are built into the C library.
///
/// For any other service in `nsswitch.conf`, a static program would load the host's libraries,
/// which belong to another version of the C library and can crash it.
pub fn use_built_in_resolvers() {
    // SAFETY: Both strings end in NUL, and last as long as the program.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}

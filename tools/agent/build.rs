//! Links the agent statically however it is built, because a guest's root may have no C library.
//!
//! The usual way, `-C target-feature=+crt-static`, cannot be set by a package for itself. Without
//! it, rustc asks the linker for shared libraries. So this puts linker scripts with those
//! libraries' names first on the search path, and the scripts name the static archives.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let features = env::var("CARGO_CFG_TARGET_FEATURE").unwrap_or_default();
    let is_static = features.split(',').any(|feature| feature == "crt-static");
    if is_static || env::var("CARGO_CFG_TARGET_ENV").as_deref() != Ok("gnu") {
        return Ok(());
    }
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    for library in ["c", "dl", "gcc_s", "m", "pthread", "rt", "util"] {
        let script = "GROUP(-l:libgcc_eh.a -l:libgcc.a -l:libm.a -l:libpthread.a -l:libc.a)\n";
        fs::write(folder.join(format!("lib{library}.so")), script)?;
    }
    println!("cargo::rustc-link-arg-bins=-L{}", folder.display());
    println!("cargo::rustc-link-arg-bins=-static-pie");
    Ok(())
}

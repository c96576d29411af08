//! Builds the bare-metal guest, so that the tests need no compiler where they run.

use std::env;
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() {
    let out = env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    let mut cargo = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"));
    cargo.current_dir("guest").args([
        "build",
        "--release",
        "--locked",
        "--target",
        TARGET,
        "--target-dir",
        &out,
    ]);
    // The outer build's flags and linter are meant for programs that run on Linux.
    cargo
        .env("CARGO_ENCODED_RUSTFLAGS", "-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    assert!(
        cargo.status().expect("cargo runs").success(),
        "the test guest does not build"
    );

    println!("cargo::rustc-env=TEST_GUEST={out}/{TARGET}/release/husk-test-guest");
    for input in ["src", "build.rs", "link.ld", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed=guest/{input}");
    }
}

//! Programs, fixtures and scratch space.

use std::env;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use tempfile::TempDir;

/// One of Husk's programs: in `$HUSK_BIN_DIR`, or else where cargo built this test.
pub fn program(name: &str) -> PathBuf {
    let beside_deps = || {
        env::current_exe()
            .unwrap()
            .ancestors()
            .nth(2)
            .unwrap()
            .into()
    };
    let path = env::var_os("HUSK_BIN_DIR")
        .map_or_else(beside_deps, PathBuf::from)
        .join(name);
    path.canonicalize()
        .unwrap_or_else(|_| panic!("{} is missing; run `cargo build -p {name}`", path.display()))
}

/// A file that `tools/dev fixtures` has made, such as `small-kernel/vmlinux`. Copy it before
/// writing.
pub fn fixture(name: &str) -> PathBuf {
    let in_home = || env::home_dir().unwrap().join(".cache/husk");
    let path = env::var_os("HUSK_CACHE")
        .map_or_else(in_home, PathBuf::from)
        .join("fixtures")
        .join(name);
    path.canonicalize()
        .unwrap_or_else(|_| panic!("{} is missing; run `tools/dev fixtures`", path.display()))
}

/// The kernel image of the bare-metal guest in `tests/guest`.
pub fn test_guest() -> PathBuf {
    env!("TEST_GUEST").into()
}

/// A temporary folder that any user can enter. It is removed when dropped.
pub fn scratch() -> TempDir {
    tempfile::Builder::new()
        .prefix("husk-test-")
        .permissions(Permissions::from_mode(0o755))
        .tempdir()
        .unwrap()
}

/// Bytes that look random, and are the same for the same seed.
pub fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    // Repeating one block is quick in a debug build. Its length is prime, so data that is shifted
    // by a whole buffer never compares equal.
    const BLOCK: usize = 100_003;
    let mut state = seed;
    let next = || {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        (state >> 56) as u8
    };
    let block: Vec<u8> = std::iter::repeat_with(next).take(len.min(BLOCK)).collect();
    let mut bytes = block.repeat(len.div_ceil(BLOCK));
    bytes.truncate(len);
    bytes
}

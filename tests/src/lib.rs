//! The harness for Husk's end-to-end tests. Whatever goes wrong here panics, and says what it saw.

mod api;
mod cgroup;
mod files;
mod husk;
mod kubernetes;
mod loop_device;
mod manual;
mod netns;
mod pod;
mod process;
mod registry;
mod stream;
mod vmm;

use std::time::{Duration, Instant};

pub use api::{Api, Response};
pub use cgroup::Cgroup;
pub use files::{fixture, program, random_bytes, scratch, test_guest};
pub use husk::{CommandOutput, Husk, Terminal};
pub use kubernetes::{Controller, kubectl, kubectl_apply, try_kubectl};
pub use loop_device::LoopDevice;
pub use manual::follow_page;
pub use netns::Netns;
pub use pod::{Pod, ProcessStatus};
pub use process::{Process, run, shell};
pub use registry::Registry;
pub use serde_json::{Value, json};
pub use stream::{Stream, echo_through};
pub use tempfile::TempDir;
pub use vmm::{JAIL_USER, Launch, Transport, Vmm};

/// The top folder of the source tree.
pub const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// A script for a Linux guest with BusyBox, which keeps its disks and its network busy.
pub const WORKLOAD: &str = include_str!("workload.sh");

/// How long the harness waits for any one thing. It is generous, since a nested host is tens of
/// times slower.
pub fn wait_timeout() -> Duration {
    let seconds = std::env::var("HUSK_TEST_WAIT_S")
        .ok()
        .and_then(|seconds| seconds.parse().ok());
    Duration::from_secs(
        seconds.unwrap_or(if std::env::var_os("HUSK_NESTED").is_some() {
            300
        } else {
            60
        }),
    )
}

/// Tries `check` until it gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(
            start.elapsed() < wait_timeout(),
            "gave up waiting for {what}"
        );
        std::thread::sleep(
            (start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(250)),
        );
    }
}

/// Tries `check` until it holds.
#[track_caller]
pub fn wait_until(what: &str, mut check: impl FnMut() -> bool) {
    wait_for(what, || check().then_some(()));
}

/// Asserts that `text` has `part` in it.
#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}

//! Network namespaces, in which all test traffic stays.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::thread::move_into_link_name_space;

use crate::{JAIL_USER, Process, shell};

/// A network namespace, kept alive by an open descriptor. It has no name, so it goes with the test
/// however that ends.
pub struct Netns(File);

impl Netns {
    /// A new namespace, with only loopback.
    #[expect(
        clippy::new_without_default,
        reason = "it creates something on the host"
    )]
    pub fn new() -> Self {
        assert!(
            rustix::process::geteuid().is_root(),
            "this test needs root; `tools/dev test` runs it so"
        );
        let mut holder = Process::spawn(Command::new("unshare").args([
            "--net",
            "sh",
            "-ec",
            "ip link set lo up; echo made; read -r _",
        ]));
        holder.stdout.expect("made");
        Self::open(format!("/proc/{}/ns/net", holder.id()))
    }

    pub fn open(path: impl AsRef<Path>) -> Self {
        Self(File::open(path).unwrap())
    }

    /// A path by which other processes can open the namespace.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd()).into()
    }

    /// Runs `work` inside. Sockets that it opens and children that it spawns stay there.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        struct RestoreNetns(Netns);
        impl Drop for RestoreNetns {
            fn drop(&mut self) {
                move_into_link_name_space(self.0.0.as_fd(), None).unwrap();
            }
        }
        let _outside = RestoreNetns(Self::open("/proc/thread-self/ns/net"));
        move_into_link_name_space(self.0.as_fd(), None).unwrap();
        work()
    }

    /// Runs a shell script inside that must succeed, and returns its output.
    pub fn shell(&self, script: &str) -> String {
        self.enter(|| shell(script))
    }

    /// Adds a tap that a jailed VMM can attach to, with `address` (such as `10.0.0.1/24`) on this
    /// side.
    pub fn add_tap(&self, name: &str, address: &str) {
        self.shell(&format!("ip tuntap add {name} mode tap user {JAIL_USER}; ip address add {address} dev {name}; ip link set {name} up"));
    }
}

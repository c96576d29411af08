//! A real block device, made of a file.

use std::path::Path;
use std::process::Command;

use crate::{run, shell};

/// A loop device over a file. It is detached when dropped.
pub struct LoopDevice {
    pub path: String,
}

impl LoopDevice {
    pub fn new(file: &Path, sector_size: u32) -> Self {
        shell("test -e /dev/loop-control || modprobe loop");
        let path = run(Command::new("losetup")
            .args([
                "--find",
                "--show",
                "--sector-size",
                &sector_size.to_string(),
            ])
            .arg(file));
        Self { path }
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        let _ = Command::new("losetup")
            .args(["--detach", &self.path])
            .status();
    }
}

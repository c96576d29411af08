//! The network namespace's settings under `/proc/sys/net`.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags};

use crate::error::{Context, Result};
use crate::root::mount_detached;

/// Changes settings, and remembers what they were.
pub struct Sysctl {
    proc: OwnedFd,
    earlier: Vec<(String, String)>,
}

impl Sysctl {
    /// A container's own `/proc/sys` is read-only, so this mounts another.
    pub fn open() -> Result<Self> {
        Ok(Self {
            proc: mount_detached("proc", &[]).context("mount /proc for the network's settings")?,
            earlier: Vec::new(),
        })
    }

    pub fn exists(&self, name: &str) -> bool {
        self.file(name, OFlags::PATH).is_ok()
    }

    pub fn get(&self, name: &str) -> io::Result<String> {
        Ok(io::read_to_string(self.file(name, OFlags::RDONLY)?)?
            .trim()
            .into())
    }

    pub fn set(&mut self, name: &str, value: &str) -> io::Result<()> {
        let earlier = self.get(name)?;
        if earlier != value {
            self.write(name, value)?;
            self.earlier.push((name.into(), earlier));
        }
        Ok(())
    }

    pub fn restore(self) -> io::Result<()> {
        // The settings of a tap have gone with it.
        let remaining = self
            .earlier
            .iter()
            .rev()
            .filter(|(name, _)| self.exists(name));
        remaining
            .into_iter()
            .try_for_each(|(name, value)| self.write(name, value))
    }

    fn write(&self, name: &str, value: &str) -> io::Result<()> {
        self.file(name, OFlags::WRONLY)?.write_all(value.as_bytes())
    }

    fn file(&self, name: &str, flags: OFlags) -> io::Result<File> {
        Ok(rustix::fs::openat(
            &self.proc,
            format!("sys/net/{name}"),
            flags | OFlags::CLOEXEC,
            Mode::empty(),
        )?
        .into())
    }
}

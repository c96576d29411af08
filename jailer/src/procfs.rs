//! Processes, as the host's `/proc` shows them.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};

use crate::error::{Context, Result, bail};

/// Above the most that the kernel lets a program's environment be.
const MAX_FILE_LEN: u64 = 8 << 20;

/// A `/proc` of the jailer's own PID namespace.
pub struct ProcFs(PathBuf);

impl ProcFs {
    pub fn open(path: &Path) -> Result<Self> {
        if fs::read_link(path.join("self")).ok() != Some(getpid().as_raw_pid().to_string().into()) {
            bail!(
                "{} is not the /proc of the jailer's PID namespace; a jailer in a container must share the host's (hostPID)",
                path.display()
            );
        }
        Ok(Self(path.into()))
    }

    pub fn process(&self, pid: Pid) -> io::Result<Process> {
        let path = self.0.join(pid.as_raw_pid().to_string());
        let folder = rustix::fs::open(
            path,
            OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        Ok(Process { pid, folder })
    }

    pub fn myself(&self) -> Result<Process> {
        self.process(getpid())
            .context("look at the jailer's own process")
    }

    pub fn processes(&self) -> io::Result<impl Iterator<Item = Process>> {
        let pids = fs::read_dir(&self.0)?
            .filter_map(|entry| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?));
        Ok(pids.filter_map(|pid| self.process(pid).ok()))
    }

    pub fn boot_id(&self) -> io::Result<String> {
        Ok(
            fs::read_to_string(self.0.join("sys/kernel/random/boot_id"))?
                .trim()
                .into(),
        )
    }
}

/// A process's open folder in `/proc`. Reads fail once it has ended, even if another gets its id.
pub struct Process {
    pub pid: Pid,
    folder: OwnedFd,
}

impl Process {
    pub fn open(&self, name: &str, flags: OFlags) -> io::Result<OwnedFd> {
        Ok(rustix::fs::openat(
            &self.folder,
            name,
            flags | OFlags::CLOEXEC,
            Mode::empty(),
        )?)
    }

    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(4096);
        File::from(self.open(name, OFlags::RDONLY)?)
            .take(MAX_FILE_LEN)
            .read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn read_text(&self, name: &str) -> io::Result<String> {
        Ok(String::from_utf8_lossy(&self.read(name)?).into_owned())
    }

    /// The process's mounts, in the order of mounting.
    pub fn mounts(&self) -> io::Result<Vec<mountinfo::Mount>> {
        Ok(mountinfo::parse(&self.read("mountinfo")?).collect())
    }

    /// The identity of one of the process's namespaces.
    pub fn namespace(&self, kind: &str) -> io::Result<u64> {
        Ok(rustix::fs::statat(&self.folder, format!("ns/{kind}"), AtFlags::empty())?.st_ino)
    }

    /// When the process started, in ticks since boot. It fails for one that has ended.
    pub fn start_time(&self) -> io::Result<u64> {
        let stat = self.read_text("stat")?;
        // The name comes first and may hold anything, brackets included.
        let fields: Vec<_> = stat
            .rsplit(')')
            .next()
            .unwrap_or_default()
            .split_whitespace()
            .collect();
        // A main thread that has ended before the others shows as a zombie too.
        match (
            fields.first(),
            fields.get(17),
            fields.get(19).map(|ticks| ticks.parse()),
        ) {
            (Some(&("Z" | "X")), Some(&"1"), _) => Err(rustix::io::Errno::SRCH.into()),
            (_, _, Some(Ok(ticks))) => Ok(ticks),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// A pidfd for this very process.
    pub fn pidfd(&self) -> io::Result<OwnedFd> {
        let pidfd = pidfd_open(self.pid, PidfdFlags::empty())?;
        // If the process is still alive, its id cannot have been reused before the call above.
        self.start_time().map(|_| pidfd)
    }
}

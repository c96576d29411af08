//! Putting the VMM in a cgroup: the pod's, or one of its own.

mod mounts;
mod own;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use rustix::process::Pid;
use rustix::thread::move_into_link_name_space;

use self::mounts::CgroupMount;
pub use self::own::OwnCgroup;
use crate::error::{Context, Result, bail};
use crate::procfs::{ProcFs, Process};

/// The cgroups that the VMM is to join, opened while their files can still be reached.
#[derive(Default)]
pub struct Cgroups(Vec<(PathBuf, File)>);

impl Cgroups {
    /// Each of the pod's cgroups that the jailer is not in already.
    pub fn of_pod(proc: &ProcFs, pod: &Process) -> Result<Self> {
        let myself = proc.myself()?;
        let read = |process: &Process| {
            process
                .read_text("cgroup")
                .context("read the pod's cgroups")
        };
        // Paths are relative to the reader's cgroup namespace, and only the host's can name them all.
        if read(pod)?.contains(":/..") {
            let enter = || {
                let namespace = proc.process(Pid::INIT)?.open("ns/cgroup", OFlags::RDONLY)?;
                io::Result::Ok(move_into_link_name_space(namespace.as_fd(), None)?)
            };
            enter().context("enter the host's cgroup namespace")?;
        }
        let (own, wanted) = (read(&myself)?, read(pod)?);
        let mut missing = wanted
            .lines()
            .filter(|line| !own.lines().any(|own| own == *line))
            .peekable();
        let mut cgroups = Self::default();
        if missing.peek().is_none() {
            return Ok(cgroups);
        }
        let mounts = CgroupMount::list(&myself)?;
        for line in missing {
            let mut fields = line.splitn(3, ':').skip(1);
            let (controllers, path) = (
                fields.next().unwrap_or_default(),
                fields.next().unwrap_or_default(),
            );
            let candidates = mounts.iter().filter(|mount| mount.has(controllers));
            let found = candidates
                .filter_map(|mount| Some((mount.folder(Path::new(path))?, mount)))
                .min_by_key(|(_, mount)| mount.read_only);
            let Some((folder, mount)) = found else {
                bail!(
                    "cannot join the pod's cgroup {line}: no mounted cgroup file system shows it; a jailer in a container must see the host's /sys/fs/cgroup"
                );
            };
            cgroups.add(folder, mount.is_v2)?;
        }
        Ok(cgroups)
    }

    fn add(&mut self, folder: PathBuf, is_v2: bool) -> Result<()> {
        // Moving a single thread spares version 1 a global lock and its RCU grace period.
        let members = folder.join(if is_v2 { "cgroup.procs" } else { "tasks" });
        let file = File::options()
            .write(true)
            .open(members)
            .context(format_args!("join the cgroup {}", folder.display()))?;
        self.0.push((folder, file));
        Ok(())
    }

    /// Moves the calling process.
    pub fn join(&self) -> Result<()> {
        self.0.iter().try_for_each(|(folder, file)| {
            { file }
                .write_all(b"0")
                .context(format_args!("join the cgroup {}", folder.display()))
        })
    }
}

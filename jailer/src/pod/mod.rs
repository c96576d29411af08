//! Finding a pod, checking that it is one, and entering its namespaces.

mod handshake;
mod label;
mod read_only_exe;
mod search;
mod secret;

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::OFlags;
use rustix::process::{Gid, Pid, Uid};
use rustix::thread::{ThreadNameSpaceType as Kind, move_into_thread_name_spaces};

pub use self::handshake::{LauncherConnection, LauncherInfo};
pub use self::label::Label;
pub use self::read_only_exe::run_from_read_only_mount;
pub use self::search::find_by_uuid;
pub use self::secret::Secret;
use crate::error::{Context, Result, bail};
use crate::privileges::User;
use crate::procfs::{ProcFs, Process};

/// The kernel gives its first PID namespace this fixed identity.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

const NAMESPACES: [(&str, Kind); 5] = [
    ("net", Kind::NETWORK),
    ("ipc", Kind::INTER_PROCESS_COMMUNICATION),
    ("uts", Kind::HOST_NAME_AND_NIS_DOMAIN_NAME),
    ("pid", Kind::PROCESS_ID),
    ("cgroup", Kind::CONTROL_GROUP),
];

/// A process in a pod. It is held by a pidfd, so another process that reuses its id is never
/// entered.
pub struct Pod {
    pub process: Process,
    pidfd: OwnedFd,
    /// The namespaces that the jailer is not in already.
    namespaces_to_enter: Kind,
    has_user_namespace: bool,
}

impl Pod {
    pub fn by_pid(proc: &ProcFs, pid: Pid) -> Result<Self> {
        match proc.process(pid) {
            Ok(process) => Self::open(proc, process),
            Err(_) => bail!(
                "cannot find the pod: there is no process {}",
                pid.as_raw_pid()
            ),
        }
    }

    fn open(proc: &ProcFs, process: Process) -> Result<Self> {
        let pid = process.pid.as_raw_pid();
        let pidfd = process
            .pidfd()
            .context(format_args!("open a pidfd for process {pid}"))?;
        let myself = proc.myself()?;
        let differs = |name| match myself.namespace(name) {
            Ok(own) => Ok(own
                != process
                    .namespace(name)
                    .context(format_args!("read the {name} namespace of process {pid}"))?),
            // The kernel was built without this kind.
            Err(_) => Ok(false),
        };
        let mut namespaces_to_enter = Kind::empty();
        for (name, kind) in NAMESPACES {
            namespaces_to_enter.set(kind, differs(name)?);
        }
        let has_user_namespace = differs("user")?;
        Ok(Self {
            process,
            pidfd,
            namespaces_to_enter,
            has_user_namespace,
        })
    }

    pub fn shares_host_pids(&self, within_pod: bool) -> bool {
        !self.namespaces_to_enter.contains(Kind::PROCESS_ID)
            && (!within_pod
                || self
                    .process
                    .namespace("pid")
                    .ok()
                    .is_none_or(|id| id == INITIAL_PID_NAMESPACE))
    }

    /// The user that has these ids inside the pod.
    ///
    /// The VMM stays out of the pod's user namespace, where the pod's root could trace it.
    pub fn user(&self, uid: u32, gid: u32) -> Result<User> {
        let outside = |file, id| {
            if !self.has_user_namespace {
                return Ok(id);
            }
            let map = self
                .process
                .read_text(file)
                .context(format_args!("read the pod's {file}"))?;
            map_id(&map, id)
                .ok_or_else(|| format!("{id} is not in its {file}"))
                .context("find the VMM's user in the pod's user namespace")
        };
        Ok(User {
            uid: Uid::from_raw(outside("uid_map", uid)?),
            gid: Gid::from_raw(outside("gid_map", gid)?),
            groups: Vec::new(),
        })
    }

    pub fn enter_network(&self) -> Result<()> {
        self.enter(Kind::NETWORK)
            .context("enter the pod's network namespace")
    }

    pub fn enter_ipc_uts_and_cgroup(&self) -> Result<()> {
        let kinds = Kind::INTER_PROCESS_COMMUNICATION | Kind::HOST_NAME_AND_NIS_DOMAIN_NAME;
        self.enter(kinds)
            .context("enter the pod's IPC and UTS namespaces")?;
        // Reading the pod's cgroups may have taken the jailer into another cgroup namespace.
        move_into_thread_name_spaces(self.pidfd.as_fd(), Kind::CONTROL_GROUP)
            .context("enter the pod's cgroup namespace")
    }

    /// Only children that are forked afterwards are in the namespace.
    pub fn enter_pids(&self) -> Result<()> {
        self.enter(Kind::PROCESS_ID)
            .context("enter the pod's PID namespace")
    }

    fn enter(&self, kinds: Kind) -> rustix::io::Result<()> {
        match kinds & self.namespaces_to_enter {
            kinds if kinds.is_empty() => Ok(()),
            kinds => move_into_thread_name_spaces(self.pidfd.as_fd(), kinds),
        }
    }

    /// Copies the pod's `oom_score_adj`, which replaces the one that the jailer inherited.
    pub fn copy_oom_score(&self, myself: &Process) -> Result<()> {
        let copy = || {
            let score = self.process.read("oom_score_adj")?;
            if score != myself.read("oom_score_adj")? {
                File::from(myself.open("oom_score_adj", OFlags::WRONLY)?).write_all(&score)?;
            }
            std::io::Result::Ok(())
        };
        copy().context("take the pod's OOM score")
    }
}

/// Looks an id up in the text of a `uid_map` or `gid_map`.
fn map_id(map: &str, id: u32) -> Option<u32> {
    map.lines().find_map(|line| {
        let mut numbers = line
            .split_whitespace()
            .map(|number| number.parse::<u32>().ok());
        let (inside, outside, count) = (numbers.next()??, numbers.next()??, numbers.next()??);
        outside.checked_add(id.checked_sub(inside).filter(|offset| *offset < count)?)
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn ids_are_mapped_by_range() {
        let map = "  0 100000 1000\n2000 5000 1\n";
        let mapped = [0, 999, 1000, 2000, 2001].map(|id| super::map_id(map, id));
        assert_eq!(
            mapped,
            [Some(100_000), Some(100_999), None, Some(5000), None]
        );
    }
}

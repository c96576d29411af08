//! Finding a pod, checking that it is one, and entering its namespaces.

mod consent;
mod search;
mod secret;
mod shield;

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::OFlags;
use rustix::process::{Gid, Pid, Uid};
use rustix::thread::{ThreadNameSpaceType as Kind, move_into_thread_name_spaces};

pub use self::consent::{Connection, Launcher};
pub use self::search::find_by_uuid;
pub use self::secret::Secret;
pub use self::shield::run_from_read_only_mount;
use crate::error::{Result, Step, refuse};
use crate::privileges::User;
use crate::procfs::{Proc, Process};

/// The kernel gives its first PID namespace this fixed identity.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

const NAMESPACES: [(&str, Kind); 5] = [
    ("net", Kind::NETWORK),
    ("ipc", Kind::INTER_PROCESS_COMMUNICATION),
    ("uts", Kind::HOST_NAME_AND_NIS_DOMAIN_NAME),
    ("pid", Kind::PROCESS_ID),
    ("cgroup", Kind::CONTROL_GROUP),
];

/// A process in a pod, held so that no other can take its place.
pub struct Pod {
    pub process: Process,
    pidfd: OwnedFd,
    /// The namespaces that the jailer is not in already.
    foreign: Kind,
    has_user_namespace: bool,
}

impl Pod {
    pub fn by_pid(proc: &Proc, pid: Pid) -> Result<Self> {
        match proc.process(pid) {
            Ok(process) => Self::hold(proc, process),
            Err(_) => refuse!(
                "cannot find the pod: there is no process {}",
                pid.as_raw_pid()
            ),
        }
    }

    fn hold(proc: &Proc, process: Process) -> Result<Self> {
        let pid = process.pid.as_raw_pid();
        let pidfd = process
            .hold()
            .step(format_args!("take hold of process {pid}"))?;
        let myself = proc.myself()?;
        let differs = |name| match myself.namespace(name) {
            Ok(own) => Ok(own
                != process
                    .namespace(name)
                    .step(format_args!("read the {name} namespace of process {pid}"))?),
            // The kernel was built without this kind.
            Err(_) => Ok(false),
        };
        let mut foreign = Kind::empty();
        for (name, kind) in NAMESPACES {
            foreign.set(kind, differs(name)?);
        }
        let has_user_namespace = differs("user")?;
        Ok(Self {
            process,
            pidfd,
            foreign,
            has_user_namespace,
        })
    }

    pub fn shares_host_pids(&self, within_pod: bool) -> bool {
        !self.foreign.contains(Kind::PROCESS_ID)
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
                .step(format_args!("read the pod's {file}"))?;
            map_id(&map, id)
                .ok_or_else(|| format!("{id} is not in its {file}"))
                .step("find the VMM's user in the pod's user namespace")
        };
        Ok(User {
            uid: Uid::from_raw(outside("uid_map", uid)?),
            gid: Gid::from_raw(outside("gid_map", gid)?),
            groups: Vec::new(),
        })
    }

    pub fn enter_network(&self) -> Result<()> {
        self.enter(Kind::NETWORK)
            .step("enter the pod's network namespace")
    }

    pub fn enter_ipc_uts_and_cgroup(&self) -> Result<()> {
        let kinds = Kind::INTER_PROCESS_COMMUNICATION | Kind::HOST_NAME_AND_NIS_DOMAIN_NAME;
        self.enter(kinds)
            .step("enter the pod's IPC and UTS namespaces")?;
        // Reading the pod's cgroups may have taken the jailer into another cgroup namespace.
        move_into_thread_name_spaces(self.pidfd.as_fd(), Kind::CONTROL_GROUP)
            .step("enter the pod's cgroup namespace")
    }

    /// Only children that are forked afterwards are in the namespace.
    pub fn enter_pids(&self) -> Result<()> {
        self.enter(Kind::PROCESS_ID)
            .step("enter the pod's PID namespace")
    }

    fn enter(&self, kinds: Kind) -> rustix::io::Result<()> {
        match kinds & self.foreign {
            kinds if kinds.is_empty() => Ok(()),
            kinds => move_into_thread_name_spaces(self.pidfd.as_fd(), kinds),
        }
    }

    /// Takes the pod's standing with the OOM killer, in place of that of whoever started the jailer.
    pub fn share_oom_score(&self, myself: &Process) -> Result<()> {
        let copy = || {
            let score = self.process.read("oom_score_adj")?;
            if score != myself.read("oom_score_adj")? {
                File::from(myself.open("oom_score_adj", OFlags::WRONLY)?).write_all(&score)?;
            }
            std::io::Result::Ok(())
        };
        copy().step("take the pod's OOM score")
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

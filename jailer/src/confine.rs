//! The steps that turn a copy of the jailer into the VMM.

use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};

use crate::args::Args;
use crate::cgroup::Cgroups;
use crate::error::{Result, Step, refuse};
use crate::pod::Pod;
use crate::privileges::{self, User};
use crate::root::{self, Jail, Program};
use crate::sys::{self, Signals};

const DEFAULT_DESCRIPTOR_LIMIT: u64 = 2048;

/// When the jailer started, in microseconds. The VMM's start-up metrics count from here.
#[derive(Clone, Copy)]
pub struct StartTime {
    monotonic: u64,
}

impl StartTime {
    pub fn now() -> Self {
        Self {
            monotonic: microseconds(ClockId::Monotonic),
        }
    }
}

fn microseconds(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}

/// Everything that the VMM is to run with, opened and checked.
pub struct Plan<'a> {
    pub args: &'a Args,
    pub started: StartTime,
    pub id: String,
    pub program: Program,
    /// None if the jailer has no privilege, and so no way to build a jail.
    pub user: Option<User>,
    pub pod: Option<Pod>,
    pub cgroups: Cgroups,
    pub jail: Option<Jail>,
    pub stdio: Option<[OwnedFd; 3]>,
    /// Descriptors that stand in for names which the VMM would otherwise open.
    pub lent: Vec<(String, OwnedFd)>,
    pub lifeline: Option<OwnedFd>,
    pub vmm_args: Vec<OsString>,
}

impl Plan<'_> {
    /// Moves this process into the VMM's cgroup, namespaces and root. The network is already entered.
    pub fn enter(&self) -> Result<()> {
        if let Some(user) = &self.user {
            // First, so that all that is allocated from here on is charged to the pod.
            self.cgroups.join()?;
            self.pod
                .iter()
                .try_for_each(Pod::enter_ipc_uts_and_cgroup)?;
            root::enter(self.jail.as_ref(), &self.program, user)?;
        } else if let Some(folder) = &self.args.unprivileged {
            std::env::set_current_dir(folder).step(format_args!("enter {}", folder.display()))?;
        }
        if let Some([stdin, stdout, stderr]) = &self.stdio {
            let redirect = || {
                rustix::stdio::dup2_stdin(stdin)?;
                rustix::stdio::dup2_stdout(stdout)?;
                rustix::stdio::dup2_stderr(stderr)
            };
            redirect().step("redirect the standard streams")?;
        }
        Ok(())
    }

    /// Takes the last steps that need privilege, and gives it up.
    pub fn seal(&self) -> Result<()> {
        if self.user.is_some() {
            self.pod.iter().try_for_each(Pod::enter_pids)?;
        }
        if self.args.new_pid_ns {
            sys::unshare_pids().step("make a PID namespace")?;
        }
        let ceiling = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
        let limits = &self.args.resource_limit;
        let default = (Resource::Nofile, DEFAULT_DESCRIPTOR_LIMIT.min(ceiling));
        let default = limits
            .iter()
            .all(|(resource, _)| *resource != Resource::Nofile)
            .then_some(&default);
        for &(resource, value) in limits.iter().chain(default) {
            let limit = Rlimit {
                current: Some(value),
                maximum: Some(value),
            };
            let name = if resource == Resource::Nofile {
                "no-file"
            } else {
                "fsize"
            };
            setrlimit(resource, limit).step(format_args!("set the {name} limit to {value}"))?;
        }
        privileges::drop_all(self.user.as_ref())
    }

    fn inherited(&self) -> impl Iterator<Item = (&str, BorrowedFd<'_>)> {
        let lent = self
            .lent
            .iter()
            .map(|(name, fd)| (name.as_str(), fd.as_fd()));
        lent.chain(self.lifeline.as_ref().map(|fd| ("lifeline", fd.as_fd())))
    }

    /// The descriptors that [`Self::exec`] needs.
    pub fn descriptors(&self) -> Vec<RawFd> {
        self.inherited().map(|(_, fd)| fd.as_raw_fd()).collect()
    }

    /// Becomes the VMM. `parent_cpu_time` is what the processes before this one have used.
    pub fn exec(&self, parent_cpu_time: u64) -> Result<std::convert::Infallible> {
        if let Some(lifeline) = &self.lifeline {
            sys::die_with_writer(lifeline.as_fd()).step("tie the VMM to its launcher")?;
            if poll(
                &mut [PollFd::new(lifeline, PollFlags::IN)],
                Some(&Timespec::default()),
            ) != Ok(0)
            {
                refuse!("the launcher has gone");
            }
        }
        let vmm = &self.program.parts[0];
        let path: &Path = if self.user.is_some() {
            &vmm.inside
        } else {
            &vmm.outside
        };
        let mut command = Command::new(path);
        command.env_clear().args(["--id", &self.id]);
        command.args(["--start-time-us", &self.started.monotonic.to_string()]);
        command.args(["--start-time-cpu-us", &cpu_time().to_string()]);
        command.args(["--parent-cpu-time-us", &parent_cpu_time.to_string()]);
        for (name, fd) in self.inherited() {
            fcntl_setfd(fd, FdFlags::empty()).step(format_args!("lend {name}"))?;
            command.args(["--descriptor", &format!("{name}={}", fd.as_raw_fd())]);
        }
        Signals::block_only(&[]).step("unblock signals")?;
        Err(command.args(&self.vmm_args).exec()).step(format_args!("run {}", vmm.outside.display()))
    }
}

/// The CPU time that this process has used, in microseconds.
pub fn cpu_time() -> u64 {
    microseconds(ClockId::ProcessCPUTime)
}

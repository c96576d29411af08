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
use crate::error::{Context, Result, bail};
use crate::pod::{Label, Pod};
use crate::privileges::{self, User};
use crate::procfs::ProcFs;
use crate::root::{self, Jail, Program};
use crate::sys::{self, SignalSet};

/// As in Firecracker's jailer.
const DEFAULT_DESCRIPTOR_LIMIT: u64 = 2048;
/// A launcher cannot name a limit, and each queue of each disk takes several descriptors. This is
/// the most that Linux allows by default.
const LAUNCHER_DESCRIPTOR_LIMIT: u64 = 1 << 20;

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

/// Everything that the VMM is to run with, already opened and checked.
pub struct SpawnConfig<'a> {
    pub args: &'a Args,
    pub proc: &'a ProcFs,
    pub started: StartTime,
    pub id: String,
    pub program: Program,
    /// None if the jailer has no privilege, and so no way to build a jail.
    pub user: Option<User>,
    pub pod: Option<Pod>,
    /// The pod's label, if it is not the jailer's already.
    pub label: Option<Label>,
    pub cgroups: Cgroups,
    pub jail: Option<Jail>,
    pub stdio: Option<[OwnedFd; 3]>,
    /// Descriptors for `--descriptor`. The VMM uses each in place of opening its name.
    pub passed_fds: Vec<(String, OwnedFd)>,
    /// The read end of a pipe. The VMM is killed when the launcher closes the other end.
    pub liveness_pipe: Option<OwnedFd>,
    /// A descriptor that the VMM keeps open without knowing of it.
    pub held: Option<OwnedFd>,
    pub vmm_args: Vec<OsString>,
}

impl SpawnConfig<'_> {
    /// Moves this process into the VMM's cgroup, namespaces and root. The network is already entered.
    pub fn enter(&self) -> Result<()> {
        if let Some(user) = &self.user {
            // First, so that all that is allocated from here on is charged to the pod.
            self.cgroups.join()?;
            if let Some(label) = &self.label {
                label.set_on_exec(self.proc)?;
            }
            self.pod
                .iter()
                .try_for_each(Pod::enter_ipc_uts_and_cgroup)?;
            root::enter(self.jail.as_ref(), &self.program, user)?;
        } else if let Some(folder) = &self.args.unprivileged {
            std::env::set_current_dir(folder)
                .context(format_args!("enter {}", folder.display()))?;
        }
        if let Some([stdin, stdout, stderr]) = &self.stdio {
            let redirect = || {
                rustix::stdio::dup2_stdin(stdin)?;
                rustix::stdio::dup2_stdout(stdout)?;
                rustix::stdio::dup2_stderr(stderr)
            };
            redirect().context("redirect the standard streams")?;
        }
        Ok(())
    }

    /// Takes the last steps that need privilege, and then drops it.
    pub fn drop_privileges(&self) -> Result<()> {
        if self.user.is_some() {
            self.pod.iter().try_for_each(Pod::enter_pids)?;
        }
        if self.args.new_pid_ns {
            sys::unshare_pids().context("make a PID namespace")?;
        }
        let ceiling = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
        let limits = &self.args.resource_limit;
        let wanted = if self.args.has_launcher() {
            LAUNCHER_DESCRIPTOR_LIMIT
        } else {
            DEFAULT_DESCRIPTOR_LIMIT
        };
        let default = (Resource::Nofile, wanted.min(ceiling));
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
            setrlimit(resource, limit).context(format_args!("set the {name} limit to {value}"))?;
        }
        match &self.user {
            Some(user) if self.pod.is_some() => privileges::drop_all_but_spare_group(user),
            user => privileges::drop_all(user.as_ref()),
        }
    }

    fn inherited(&self) -> impl Iterator<Item = (&str, BorrowedFd<'_>)> {
        let passed_fds = self
            .passed_fds
            .iter()
            .map(|(name, fd)| (name.as_str(), fd.as_fd()));
        passed_fds.chain(
            self.liveness_pipe
                .as_ref()
                .map(|fd| ("liveness-pipe", fd.as_fd())),
        )
    }

    /// The descriptors that [`Self::exec`] needs.
    pub fn descriptors(&self) -> Vec<RawFd> {
        let named = self.inherited().map(|(_, fd)| fd.as_raw_fd());
        named
            .chain(self.held.as_ref().map(AsRawFd::as_raw_fd))
            .collect()
    }

    /// Becomes the VMM. `parent_cpu_time` is what the processes before this one have used.
    pub fn exec(&self, parent_cpu_time: u64) -> Result<std::convert::Infallible> {
        if let Some(liveness_pipe) = &self.liveness_pipe {
            sys::kill_when_pipe_closes(liveness_pipe.as_fd())
                .context("tie the VMM to its launcher")?;
            if poll(
                &mut [PollFd::new(liveness_pipe, PollFlags::IN)],
                Some(&Timespec::default()),
            ) != Ok(0)
            {
                bail!("the launcher has gone");
            }
        }
        let vmm = &self.program.files[0];
        let path: &Path = if self.user.is_some() {
            &vmm.jail_path
        } else {
            &vmm.host_path
        };
        let mut command = Command::new(path);
        command.env_clear().args(["--id", &self.id]);
        command.args(["--start-time-us", &self.started.monotonic.to_string()]);
        command.args(["--start-time-cpu-us", &cpu_time().to_string()]);
        command.args(["--parent-cpu-time-us", &parent_cpu_time.to_string()]);
        for (name, fd) in self.inherited() {
            fcntl_setfd(fd, FdFlags::empty()).context(format_args!("pass on {name}"))?;
            command.args(["--descriptor", &format!("{name}={}", fd.as_raw_fd())]);
        }
        if let Some(held) = &self.held {
            fcntl_setfd(held, FdFlags::empty()).context("pass on the descriptor of --hold-fd")?;
        }
        SignalSet::block_only(&[]).context("unblock signals")?;
        privileges::stay_undumpable_after_exec()?;
        let error = command.args(&self.vmm_args).exec();
        let hint = if self.label.is_some() {
            " with the pod's security label, which --keep-label would skip"
        } else {
            ""
        };
        Err(error).context(format_args!("run {}{hint}", vmm.host_path.display()))
    }
}

/// The CPU time that this process has used, in microseconds.
pub fn cpu_time() -> u64 {
    microseconds(ClockId::ProcessCPUTime)
}

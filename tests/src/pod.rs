//! A stand-in pod, and what `/proc` says about a process.

use std::fs;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

use crate::{Cgroup, Netns, Process, wait_for, wait_until};

/// A stand-in for a Kubernetes pod: a process that is the init of its own namespaces, in its own
/// cgroup, and sees the host's files.
pub struct Pod {
    /// Its streams and exit status are those of the pod's command.
    pub process: Process,
    /// The host's id for the pod's init.
    pub pid: u32,
    pub netns: Netns,
    pub cgroup: Cgroup,
}

impl Pod {
    /// A pod that does nothing but reap orphans, and has only loopback.
    pub fn idle() -> Self {
        Self::run(Netns::new(), &mut Self::idle_command())
    }

    /// An idle pod whose network belongs to a user namespace, in which id 0 is the host's
    /// `first_id`.
    pub fn in_user_namespace(first_id: u32) -> Self {
        let script = "echo made; sleep 100000 & wait";
        let mut pod = Self::run(
            Netns::new(),
            Command::new("unshare").args(["--user", "--net", "--uts", "--ipc", "sh", "-c", script]),
        );
        pod.process.stdout.expect("made");
        for map in ["uid_map", "gid_map"] {
            fs::write(
                format!("/proc/{}/{map}", pod.pid),
                format!("0 {first_id} 1000"),
            )
            .unwrap();
        }
        pod.netns = Netns::open(format!("/proc/{}/ns/net", pod.pid));
        pod.netns.shell("ip link set lo up");
        pod
    }

    /// The command of an idle pod.
    pub fn idle_command() -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", "sleep 100000 & wait"]);
        command
    }

    /// Runs the program of `command`, with its arguments and environment, as a new pod's init.
    pub fn run(netns: Netns, command: &mut Command) -> Self {
        let cgroup = Cgroup::new();
        let namespaces = "unshare --ipc --uts --cgroup --pid --mount-proc --kill-child";
        let script = format!(
            r#"{}exec {namespaces} sh -ec 'hostname pod; exec "$@"' pod "$@""#,
            cgroup.join_script()
        );
        // Variables are set last, so that only the pod's own processes have them.
        let variables = command
            .get_envs()
            .filter_map(|(name, value)| Some(format!("{}={}", name.display(), value?.display())));
        let mut wrapper = Command::new("sh");
        wrapper
            .args(["-ec", &script, "pod", "env"])
            .args(variables)
            .arg(command.get_program())
            .args(command.get_args());
        let mut process = netns.enter(|| Process::spawn(&mut wrapper));

        // A short command may have ended already, in which case there is no child to find.
        let pid = wait_for("the pod's init", || {
            ProcessStatus(process.id())
                .children()
                .pop()
                .or_else(|| process.status().map(|_| process.id()))
        });
        let is_wrapper = |line: Vec<u8>| {
            line.is_empty()
                || [&b"unshare\0"[..], b"sh\0-ec\0hostname", b"env\0"]
                    .iter()
                    .any(|start| line.starts_with(start))
        };
        let init = ProcessStatus(pid);
        wait_until("the pod's command", || {
            !init.is_alive() || !fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(is_wrapper)
        });
        Self {
            process,
            pid,
            netns,
            cgroup,
        }
    }

    /// Kills the pod's init, as deleting a container does.
    pub fn kill(&mut self) {
        ProcessStatus(self.pid).signal(Signal::KILL);
        self.process.wait();
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        // An init that has changed its user no longer dies with `unshare`.
        if self.process.status().is_none() {
            ProcessStatus(self.pid).signal(Signal::KILL);
        }
    }
}

/// A process or thread, by its id, with methods that read its folder in `/proc`.
#[derive(Debug, Clone, Copy)]
pub struct ProcessStatus(pub u32);

impl ProcessStatus {
    #[track_caller]
    pub fn read(self, file: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{file}", self.0)).unwrap()
    }

    /// A line of the `status` file, with single spaces.
    #[track_caller]
    pub fn field(self, name: &str) -> String {
        let status = self.read("status");
        let value = status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
            .expect(name);
        value.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    /// A size in the `status` file, such as `VmRSS`.
    pub fn kib(self, name: &str) -> u64 {
        self.field(name).trim_end_matches(" kB").parse().unwrap()
    }

    #[track_caller]
    pub fn link(self, name: &str) -> String {
        fs::read_link(format!("/proc/{}/{name}", self.0))
            .unwrap()
            .display()
            .to_string()
    }

    /// The names in one of the process's folders, sorted.
    pub fn list(self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(format!("/proc/{}/{folder}", self.0)).unwrap();
        let mut names: Vec<_> = entries
            .map(|entry| entry.unwrap().file_name().display().to_string())
            .collect();
        names.sort();
        names
    }

    pub fn threads(self) -> Vec<Self> {
        self.list("task")
            .iter()
            .map(|id| Self(id.parse().unwrap()))
            .collect()
    }

    /// A thread's name, or nothing if it has ended, as one that served a request may at any time.
    pub fn name(self) -> String {
        let comm = fs::read_to_string(format!("/proc/{}/comm", self.0));
        comm.unwrap_or_default().trim_end().into()
    }

    /// Waits for a thread of this name, which a new one takes only once it runs.
    #[track_caller]
    pub fn thread(self, name: &str) -> Self {
        let find = || self.threads().into_iter().find(|it| it.name() == name);
        crate::wait_for(&format!("the thread {name}"), find)
    }

    /// The `husk-vmm` that is this process or descends from it.
    #[track_caller]
    pub fn vmm(self) -> Self {
        let mut family = vec![self];
        while let Some(process) = family.pop() {
            if process.read("comm").trim() == "husk-vmm" {
                return process;
            }
            family.extend(process.children().into_iter().map(Self));
        }
        panic!("process {} has no VMM", self.0)
    }

    pub fn children(self) -> Vec<u32> {
        let parent = format!("\nPPid:\t{}\n", self.0);
        let pids = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        pids.filter(|pid| {
            fs::read_to_string(format!("/proc/{pid}/status"))
                .is_ok_and(|status| status.contains(&parent))
        })
        .collect()
    }

    /// Whether any of its threads is still there.
    pub fn is_alive(self) -> bool {
        fs::read_to_string(format!("/proc/{}/status", self.0))
            .is_ok_and(|status| !(status.contains("State:\tZ") && status.contains("Threads:\t1\n")))
    }

    pub fn signal(self, signal: Signal) {
        // It may have just ended.
        let _ = kill_process(Pid::from_raw(self.0 as i32).unwrap(), signal);
    }

    /// Asserts that every thread runs as `user`, with no capability, no way to gain one, and a
    /// seccomp filter.
    #[track_caller]
    pub fn assert_unprivileged(self, user: u32) {
        let ids = format!("{user} {user} {user} {user}");
        let none = "0000000000000000";
        let capabilities =
            ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"].map(|set| (set, none));
        for thread in self.threads() {
            // A thread that served a request may be gone by now.
            let Ok(status) = fs::read_to_string(format!("/proc/{}/status", thread.0)) else {
                continue;
            };
            for (name, value) in [
                ("Uid", &*ids),
                ("Gid", &ids),
                ("NoNewPrivs", "1"),
                ("Seccomp", "2"),
            ]
            .into_iter()
            .chain(capabilities)
            {
                crate::assert_contains(&status.replace('\t', " "), &format!("{name}: {value}\n"));
            }
        }
    }

    /// Asserts that it is in the namespaces and cgroups of `other`, but has mounts of its own.
    #[track_caller]
    pub fn assert_in_pod_of(self, other: Self) {
        for kind in ["net", "ipc", "uts", "pid", "cgroup"] {
            assert_eq!(
                self.link(&format!("ns/{kind}")),
                other.link(&format!("ns/{kind}"))
            );
        }
        assert_ne!(self.link("ns/mnt"), other.link("ns/mnt"));
        assert_eq!(self.read("cgroup"), other.read("cgroup"));
    }
}

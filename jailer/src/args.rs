//! The command line.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use clap::{ArgGroup, Parser, value_parser};
use launcher::NetworkRequest;
use rustix::process::Resource;

const POD: &str = "Entering a pod";
const LIMITS: &str = "Limits";

/// Starts a VMM in a private root, with no privilege, optionally inside a pod.
#[derive(Debug, Parser)]
#[command(name = "husk-jailer", version)]
#[command(group = ArgGroup::new("pod").args(["pod_pid", "pod_uuid", "pod_socket", "pod_fd"])
    .conflicts_with_all(["netns", "new_pid_ns", "cgroup", "parent_cgroup", "cleanup"]))]
#[command(group = ArgGroup::new("launcher").args(["pod_socket", "pod_fd"]))]
pub struct Args {
    /// The VM's id and the jail's name: 1 to 64 letters, digits and hyphens
    #[arg(long, value_parser = parse_id, required_unless_present = "launcher")]
    pub id: Option<String>,
    /// The VMM
    #[arg(long, value_name = "FILE")]
    pub exec_file: PathBuf,
    /// The user that the VMM runs as, in the pod's user namespace [default: the launcher's]
    #[arg(long, requires = "gid", required_unless_present_any = ["launcher", "cleanup"], value_parser = value_parser!(u32).range(..i64::from(u32::MAX)))]
    pub uid: Option<u32>,
    /// The group that the VMM runs as [default: the launcher's]
    #[arg(long, requires = "uid", value_parser = value_parser!(u32).range(..i64::from(u32::MAX)))]
    pub gid: Option<u32>,
    /// The jail is DIR/<name of the VMM's file>/<id>/root
    #[arg(long, value_name = "DIR", default_value = "/srv/jailer")]
    pub chroot_base_dir: PathBuf,
    /// Join this network namespace
    #[arg(long, value_name = "PATH")]
    pub netns: Option<PathBuf>,
    /// Give the guest an interface: bridge, masquerade, tc, none or tap=NAME, then any of
    /// ,interface=NAME ,mac=MAC ,port=PORT[/udp] ,subnet=CIDR ,queues=N ,vhost
    #[arg(long, value_name = "BINDING")]
    pub network: Vec<NetworkRequest>,
    /// Return once the VMM runs, with its standard streams on /dev/null
    #[arg(long, conflicts_with = "launcher")]
    pub daemonize: bool,
    /// Make the VMM the init of a new PID namespace, and return once it runs
    #[arg(long)]
    pub new_pid_ns: bool,
    /// Remove the jail and its cgroups, unless its VMM still runs
    #[arg(long)]
    pub cleanup: bool,

    /// Enter the pod of this process
    #[arg(long, value_name = "PID", help_heading = POD, value_parser = value_parser!(i32).range(1..))]
    pub pod_pid: Option<i32>,
    /// Enter the pod whose HUSK_VM_UUID is this, if its HUSK_SECRET matches
    #[arg(long, value_name = "UUID", help_heading = POD, requires = "secret_file")]
    pub pod_uuid: Option<String>,
    /// The secret, and optionally a second line `expires=TIME`
    #[arg(long, value_name = "FILE", help_heading = POD, requires = "pod_uuid")]
    pub secret_file: Option<PathBuf>,
    /// Enter the pod of the launcher that listens on this socket
    #[arg(long, value_name = "PATH", help_heading = POD)]
    pub pod_socket: Option<PathBuf>,
    /// Enter the pod of the launcher at the other end of this descriptor
    #[arg(long, value_name = "N", help_heading = POD, value_parser = value_parser!(i32).range(0..))]
    pub pod_fd: Option<i32>,
    /// The host's /proc
    #[arg(long, value_name = "DIR", help_heading = POD, default_value = "/proc")]
    pub proc: PathBuf,
    /// Accept a pod that shares the host's network namespace
    #[arg(long, help_heading = POD)]
    pub allow_host_network: bool,
    /// Accept a pod that shares the host's PID namespace
    #[arg(long, help_heading = POD)]
    pub allow_host_pid: bool,
    /// The jailer itself runs in the pod, so process 1 is the pod's and not the host's
    #[arg(long, help_heading = POD)]
    pub within_pod: bool,
    /// Leave the VMM the jailer's AppArmor profile or SELinux context, and not the pod's
    #[arg(long, help_heading = POD)]
    pub keep_label: bool,
    /// Keep this descriptor open in the VMM, so that a lock on it lasts as long as the VMM does
    #[arg(long, value_name = "N", help_heading = POD, value_parser = value_parser!(i32).range(0..))]
    pub hold_fd: Option<i32>,
    /// Listen at this path, and have the VMM send its metrics to whoever connects
    #[arg(long, value_name = "PATH", help_heading = POD)]
    pub metrics_sock: Option<PathBuf>,
    /// Build no jail: run the VMM as the caller, in DIR, under Landlock
    #[arg(long, value_name = "DIR", help_heading = POD, requires = "pod_fd", conflicts_with_all = ["id", "uid"])]
    pub unprivileged: Option<PathBuf>,

    /// Set a value in the VM's own cgroup
    #[arg(long, value_name = "FILE=VALUE", help_heading = LIMITS, value_parser = parse_setting)]
    pub cgroup: Vec<CgroupSetting>,
    /// The cgroup version that --cgroup and --parent-cgroup mean
    #[arg(long, value_name = "1|2", help_heading = LIMITS, default_value_t = 1, value_parser = value_parser!(u8).range(1..=2))]
    pub cgroup_version: u8,
    /// The parent of the VM's own cgroup [default: the name of the VMM's file]
    #[arg(long, value_name = "PATH", help_heading = LIMITS, value_parser = parse_parent)]
    pub parent_cgroup: Option<PathBuf>,
    /// fsize=BYTES or no-file=COUNT [default: no-file=2048, or for a launcher the hard limit]
    #[arg(long, value_name = "NAME=VALUE", help_heading = LIMITS, value_parser = parse_limit)]
    pub resource_limit: Vec<(Resource, u64)>,

    /// Arguments for the VMM
    #[arg(last = true, value_name = "VMM-ARGS")]
    pub vmm_args: Vec<OsString>,
}

impl Args {
    pub fn targets_pod(&self) -> bool {
        self.pod_pid.is_some() || self.pod_uuid.is_some() || self.has_launcher()
    }

    pub fn has_launcher(&self) -> bool {
        self.pod_socket.is_some() || self.pod_fd.is_some()
    }
}

/// The value of one `--cgroup` flag.
#[derive(Debug, Clone)]
pub struct CgroupSetting {
    pub controller: String,
    pub file: String,
    pub value: String,
}

pub fn parse_id(text: &str) -> Result<String, String> {
    let valid = (1..=64).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    valid
        .then(|| text.into())
        .ok_or_else(|| "an id is 1 to 64 letters, digits and hyphens".into())
}

fn parse_setting(text: &str) -> Result<CgroupSetting, &'static str> {
    let parse = || {
        let (file, value) = text
            .split_once('=')
            .filter(|(file, value)| !file.contains('/') && !value.is_empty())?;
        let (controller, _) = file
            .split_once('.')
            .filter(|(controller, _)| !controller.is_empty())?;
        Some(CgroupSetting {
            controller: controller.into(),
            file: file.into(),
            value: value.into(),
        })
    };
    parse().ok_or("expected a controller's file and a value, such as cpuset.cpus=0")
}

fn parse_parent(text: &str) -> Result<PathBuf, &'static str> {
    let plain = Path::new(text)
        .components()
        .all(|part| matches!(part, Component::Normal(_)));
    plain
        .then(|| text.into())
        .ok_or("expected a relative path without . or ..")
}

fn parse_limit(text: &str) -> Result<(Resource, u64), String> {
    let (resource, value) = match text.split_once('=') {
        Some(("fsize", value)) => (Resource::Fsize, value),
        Some(("no-file", value)) => (Resource::Nofile, value),
        _ => return Err("expected fsize=BYTES or no-file=COUNT".into()),
    };
    Ok((
        resource,
        value
            .parse()
            .map_err(|_| format!("{value:?} is not a whole number"))?,
    ))
}

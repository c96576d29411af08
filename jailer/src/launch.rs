//! A launch from beginning to end: gather and check everything, then start the VMM.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::time::Duration;

use launcher::protocol::JailerMessage;
use launcher::{Confinement, NetworkRequest};
use rustix::fs::OFlags;
use rustix::process::{Gid, Pid, Signal, Uid, getpid};
use rustix::thread::{CapabilitySet, LinkNameSpaceType, move_into_link_name_space};

use crate::args::{Args, parse_id};
use crate::cgroup::{Cgroups, OwnCgroup};
use crate::confine::{SpawnConfig, StartTime};
use crate::error::{Context, Result, bail};
use crate::network::{self, Network, NetworkAccess};
use crate::pod::{self, Label, LauncherConnection, LauncherInfo, Pod, Secret};
use crate::privileges::{self, User};
use crate::procfs::ProcFs;
use crate::root::{Jail, Program};
use crate::spawn::{self, DhcpServerConfig};
use crate::sys::{self, SignalSet};

/// The name under which the VMM is passed the launcher's API socket.
const API_SOCKET: &str = "api.sock";
const METRICS_SOCKET: &str = "metrics.sock";

/// The most that a launch into a pod may take. Each wait that we know of has a shorter timeout and
/// a message. This is for the rest, such as closing a socket that the pod has set to linger.
const WATCHDOG_TIMEOUT: Duration = Duration::from_secs(120);

/// Returns the jailer's exit status.
pub fn run(args: &Args, started: StartTime) -> Result<u8> {
    let privileged = rustix::thread::capabilities(None)
        .is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN));
    if !privileged && args.unprivileged.is_none() {
        bail!("cannot build a jail without root's privileges (CAP_SYS_ADMIN)");
    }
    let proc = ProcFs::open(&args.proc)?;
    if args.targets_pod() && args.unprivileged.is_none() {
        pod::run_from_read_only_mount(&args.proc)
            .context("protect the jailer's file from the pod")?;
    }
    if args.targets_pod() {
        sys::set_watchdog(WATCHDOG_TIMEOUT);
    }
    let connection = match (args.pod_fd, &args.pod_socket) {
        (Some(fd), _) => Some(LauncherConnection::inherit(fd)?),
        (_, Some(path)) => Some(LauncherConnection::connect(&args.proc, path)?),
        _ => None,
    };
    let result = launch(args, started, &proc, connection.as_ref());
    if let (Err(error), Some(connection)) = (&result, connection) {
        // The error is printed too, in case the launcher no longer listens.
        let _ = connection.send(&JailerMessage::Refused(error.to_string()), &[]);
    }
    result
}

/// Removes a jail. One that is not there counts as removed.
pub fn clean_up(args: &Args) -> Result<()> {
    // The VMM may have been uninstalled since.
    let name = Program::locate(&args.exec_file).map_or_else(
        |_| args.exec_file.file_name().unwrap_or_default().into(),
        |program| program.name,
    );
    let id = args.id.as_deref().unwrap_or_default();
    if !Jail::path(&args.chroot_base_dir, &name, id).exists() {
        return Ok(());
    }
    let proc = ProcFs::open(&args.proc)?;
    Jail::claim(&proc, &args.chroot_base_dir, &name, id)?.remove(&proc)
}

fn launch(
    args: &Args,
    started: StartTime,
    proc: &ProcFs,
    connection: Option<&LauncherConnection>,
) -> Result<u8> {
    sys::keep_child_statuses();
    let (pod, launcher) = find_pod(args, proc, connection)?;
    let requests = match &launcher {
        Some(launcher) if args.network.is_empty() => launcher.request.networks.clone(),
        _ => args.network.clone(),
    };
    let access = enter_network(args, proc, pod.as_ref(), launcher.as_ref(), &requests)?;
    let mut config = prepare(args, started, proc, pod, launcher)?;

    let detach = args.daemonize || args.new_pid_ns || connection.is_some();
    if !detach && config.pod.is_none() && requests.is_empty() {
        config
            .jail
            .iter_mut()
            .try_for_each(|jail| jail.record_vmm(proc, getpid()))?;
        return spawn::in_place(&config);
    }

    // From here on a failure has to be undone, so signals are blocked until that is done.
    let signals = SignalSet::block_only(&[libc::SIGTERM, libc::SIGINT, libc::SIGCHLD])
        .context("block signals")?;
    let mut network = Network::bind(&requests, access)?;
    config.passed_fds.append(&mut network.passed_fds);
    let dhcp = match connection {
        None if !network.responder_taps.is_empty() => Some(DhcpServerConfig {
            interfaces: &network.interfaces,
            taps: std::mem::take(&mut network.responder_taps),
            root: resolver_root(proc, config.pod.as_ref())?,
        }),
        _ => None,
    };
    if let Some(jail) = config.jail.as_ref().filter(|_| !requests.is_empty()) {
        jail.publish("network.json", &network.describe())?;
    }
    let vmm = spawn::forked(&config, dhcp, !detach)?;

    let mut announce = || {
        config
            .jail
            .iter_mut()
            .try_for_each(|jail| jail.record_vmm(proc, vmm.pid))?;
        let Some(connection) = connection else {
            return Ok(());
        };
        let confinement = if config.user.is_some() {
            Confinement::Jail
        } else {
            Confinement::Landlock
        };
        let descriptors: Vec<_> = [&vmm.pidfd]
            .into_iter()
            .chain(&network.responder_taps)
            .map(AsFd::as_fd)
            .collect();
        connection.send(
            &JailerMessage::Launched {
                pid: vmm.inner_pid,
                confinement,
                interfaces: network.interfaces.clone(),
            },
            &descriptors,
        )
    };
    announce().inspect_err(|_| vmm.signal(Signal::KILL))?;
    network.keep();
    if detach {
        return Ok(0);
    }
    let user = config.user.take();
    drop(config);
    sys::set_watchdog(Duration::ZERO);
    privileges::drop_all(user.as_ref()).inspect_err(|_| vmm.signal(Signal::KILL))?;
    vmm.wait_forwarding_signals(&signals)
}

fn find_pod(
    args: &Args,
    proc: &ProcFs,
    connection: Option<&LauncherConnection>,
) -> Result<(Option<Pod>, Option<LauncherInfo>)> {
    let (pod, launcher) = if let Some(connection) = connection {
        connection
            .receive_request(proc)
            .map(|(pod, launcher)| (pod, Some(launcher)))?
    } else if let (Some(uuid), Some(file)) = (&args.pod_uuid, &args.secret_file) {
        (pod::find_by_uuid(proc, uuid, &Secret::read(file)?)?, None)
    } else if let Some(pid) = args.pod_pid.and_then(Pid::from_raw) {
        (Pod::by_pid(proc, pid)?, None)
    } else {
        return Ok((None, None));
    };
    if pod.shares_host_pids(args.within_pod) && !args.allow_host_pid {
        bail!(
            "process {} is in the host's PID namespace, so it is not in a pod of its own; --allow-host-pid accepts that",
            pod.process.pid.as_raw_pid()
        );
    }
    Ok((Some(pod), launcher))
}

/// Joins the VM's network namespace, and works out what may be done there.
fn enter_network(
    args: &Args,
    proc: &ProcFs,
    pod: Option<&Pod>,
    launcher: Option<&LauncherInfo>,
    requests: &[NetworkRequest],
) -> Result<NetworkAccess> {
    if args.unprivileged.is_some() {
        return Ok(NetworkAccess::Unprivileged);
    }
    if let Some(path) = &args.netns {
        let action = format!("enter the network namespace {}", path.display());
        let namespace = File::open(path).context(&action)?;
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
            .context(action)?;
    }
    pod.into_iter().try_for_each(Pod::enter_network)?;
    let matters = !requests.is_empty() || (pod.is_some() && !args.allow_host_network);
    if !matters || !network::is_host_namespace(proc, args.within_pod)? {
        return Ok(NetworkAccess::Pod);
    }
    if let Some(pod) = pod.filter(|_| !args.allow_host_network) {
        bail!(
            "process {} is in the host's network namespace, so it is not in a pod of its own; --allow-host-network accepts that",
            pod.process.pid.as_raw_pid()
        );
    }
    // The jailer opens the tap as root. Doing that for another user would give them any tap on
    // the host.
    let asked_by_root =
        !args.network.is_empty() || launcher.is_none_or(|launcher| launcher.user.uid.is_root());
    Ok(if asked_by_root {
        NetworkAccess::HostTaps
    } else {
        NetworkAccess::Denied
    })
}

fn prepare<'a>(
    args: &'a Args,
    started: StartTime,
    proc: &'a ProcFs,
    pod: Option<Pod>,
    launcher: Option<LauncherInfo>,
) -> Result<SpawnConfig<'a>> {
    let user = match (args.uid.zip(args.gid), &pod) {
        _ if args.unprivileged.is_some() => None,
        (Some((uid, gid)), Some(pod)) => Some(pod.user(uid, gid)?),
        (Some((uid, gid)), None) => Some(User {
            uid: Uid::from_raw(uid),
            gid: Gid::from_raw(gid),
            groups: Vec::new(),
        }),
        (None, _) => launcher.as_ref().map(|launcher| launcher.user.clone()),
    };
    let program = Program::locate(&args.exec_file)?;
    let mut config = SpawnConfig {
        args,
        proc,
        started,
        id: args.id.clone().unwrap_or_default(),
        program: if user.is_some() {
            program.with_libraries()?
        } else {
            program
        },
        user,
        pod,
        label: None,
        cgroups: Cgroups::default(),
        jail: None,
        stdio: None,
        passed_fds: Vec::new(),
        liveness_pipe: None,
        held: args
            .hold_fd
            .map(sys::inherited)
            .transpose()
            .context("use the descriptor of --hold-fd")?,
        vmm_args: args.vmm_args.clone(),
    };
    if let Some(launcher) = launcher {
        apply_launch_request(&mut config, launcher)?;
    }
    if args.daemonize {
        let null = || {
            File::options()
                .read(true)
                .write(true)
                .open("/dev/null")
                .map(OwnedFd::from)
                .context("open /dev/null")
        };
        config.stdio = Some([null()?, null()?, null()?]);
    }
    if let Some(pod) = &config.pod {
        // The pod's device cgroup may forbid the VMM to open it.
        config.passed_fds.push(("/dev/kvm".into(), open_kvm()?));
        if config.user.is_some() {
            config.cgroups = Cgroups::of_pod(proc, &pod.process)?;
            let myself = proc.myself()?;
            pod.copy_oom_score(&myself)?;
            config.label = Label::of(&pod.process)
                .filter(|label| !args.keep_label && Some(label) != Label::of(&myself).as_ref());
        }
    }
    if let Some(path) = &args.metrics_sock {
        add_metrics_socket(&mut config, path)?;
    }
    if let (Some(id), Some(user)) = (&args.id, &config.user) {
        let jail = config.jail.insert(Jail::claim(
            proc,
            &args.chroot_base_dir,
            &config.program.name,
            id,
        )?);
        jail.populate(user)?;
        if config.pod.is_none() {
            let parent = args
                .parent_cgroup
                .as_deref()
                .unwrap_or(Path::new(&config.program.name));
            config.cgroups =
                OwnCgroup { parent, id }.create(proc, args, |folder| jail.record_cgroup(folder))?;
        }
    }
    Ok(config)
}

/// This is the only place where a launcher's options become flags of the VMM, so each is checked.
fn apply_launch_request(config: &mut SpawnConfig, launcher: LauncherInfo) -> Result<()> {
    let LauncherInfo {
        request,
        stdio,
        api,
        liveness_pipe,
        ..
    } = launcher;
    if config.args.id.is_none() {
        config.id = parse_id(&request.id).context("use the launcher's VM id")?;
    }
    let mut flags = vec!["--api-sock", API_SOCKET, "--enable-pci"];
    if let Some(level) = &request.log_level {
        if !["off", "error", "warn", "warning", "info", "debug", "trace"]
            .contains(&level.to_lowercase().as_str())
        {
            bail!("the log level must be off, error, warn, info, debug or trace");
        }
        flags.extend(["--level", level]);
    }
    if request.json_logs {
        flags.extend(["--log-format", "json"]);
    }
    if config.user.is_none() {
        flags.push("--landlock");
    }
    config
        .vmm_args
        .splice(..0, flags.into_iter().map(Into::into));
    config.passed_fds.push((API_SOCKET.into(), api));
    config.stdio = Some(stdio);
    config.liveness_pipe = Some(liveness_pipe);
    Ok(())
}

/// The socket is made here because its path is outside the VMM's root.
fn add_metrics_socket(config: &mut SpawnConfig, path: &Path) -> Result<()> {
    let bind = || {
        // The socket of an earlier VMM.
        if fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket()) {
            fs::remove_file(path)?;
        }
        socket_path::bind(path)
    };
    let listener = match &config.label {
        Some(label) => label.apply_to_sockets(config.proc, bind)?,
        None => bind(),
    };
    let listener = listener.context(format_args!("listen on {}", path.display()))?;
    config
        .passed_fds
        .push((METRICS_SOCKET.into(), listener.into()));
    let flags = ["--metrics-sock", METRICS_SOCKET];
    config.vmm_args.splice(..0, flags.map(Into::into));
    Ok(())
}

fn open_kvm() -> Result<OwnedFd> {
    let kvm = File::options().read(true).write(true).open("/dev/kvm").map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => "KVM is missing; turn on virtualization in the firmware, or nested virtualization for this machine, and load kvm_intel or kvm_amd".into(),
        io::ErrorKind::PermissionDenied => "KVM is forbidden to this user; join the group that owns the device (usually kvm), or give the container the device".into(),
        _ => error.to_string(),
    });
    kvm.map(OwnedFd::from).context("open /dev/kvm")
}

/// The root folder whose `/etc/resolv.conf` the guest gets. Nothing in it is opened here.
fn resolver_root(proc: &ProcFs, pod: Option<&Pod>) -> Result<OwnedFd> {
    let myself = proc.myself()?;
    pod.map_or(&myself, |pod| &pod.process)
        .open("root", OFlags::PATH)
        .context("find the pod's root folder")
}

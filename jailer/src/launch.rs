//! A launch from beginning to end: gather and check everything, then start the VMM.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use launcher::protocol::Answer;
use launcher::{Confinement, NetworkRequest};
use rustix::fs::OFlags;
use rustix::process::{Gid, Pid, Signal, Uid, getpid};
use rustix::thread::{CapabilitySet, LinkNameSpaceType, move_into_link_name_space};

use crate::args::{Args, parse_id};
use crate::cgroup::{Cgroups, OwnCgroup};
use crate::confine::{Plan, StartTime};
use crate::error::{Result, Step, refuse};
use crate::network::{self, Network, Rights};
use crate::pod::{self, Connection, Launcher, Pod, Secret};
use crate::privileges::{self, User};
use crate::procfs::Proc;
use crate::root::{Jail, Program};
use crate::spawn::{self, Dhcp};
use crate::sys::{self, Signals};

/// The name under which the launcher's API socket is lent.
const API_SOCKET: &str = "api.sock";

/// Returns the jailer's exit status.
pub fn run(args: &Args, started: StartTime) -> Result<u8> {
    let privileged = rustix::thread::capabilities(None)
        .is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN));
    if !privileged && args.unprivileged.is_none() {
        refuse!("cannot build a jail without root's privileges (CAP_SYS_ADMIN)");
    }
    let proc = Proc::open(&args.proc)?;
    if args.names_a_pod() && args.unprivileged.is_none() {
        pod::run_from_read_only_mount(&args.proc).step("protect the jailer's file from the pod")?;
    }
    let connection = match (args.pod_fd, &args.pod_socket) {
        (Some(fd), _) => Some(Connection::inherit(fd)?),
        (_, Some(path)) => Some(Connection::dial(&args.proc, path)?),
        _ => None,
    };
    let result = launch(args, started, &proc, connection.as_ref());
    if let (Err(error), Some(connection)) = (&result, connection) {
        // The error is printed too, in case the launcher no longer listens.
        let _ = connection.tell(&Answer::Refused(error.to_string()), &[]);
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
    let proc = Proc::open(&args.proc)?;
    Jail::claim(&proc, &args.chroot_base_dir, &name, id)?.remove(&proc)
}

fn launch(
    args: &Args,
    started: StartTime,
    proc: &Proc,
    connection: Option<&Connection>,
) -> Result<u8> {
    sys::keep_child_statuses();
    let (pod, launcher) = find_pod(args, proc, connection)?;
    let requests = match &launcher {
        Some(launcher) if args.network.is_empty() => launcher.request.networks.clone(),
        _ => args.network.clone(),
    };
    let rights = enter_network(args, proc, pod.as_ref(), launcher.as_ref(), &requests)?;
    let mut plan = prepare(args, started, proc, pod, launcher)?;

    let detach = args.daemonize || args.new_pid_ns || connection.is_some();
    if !detach && plan.pod.is_none() && requests.is_empty() {
        plan.jail
            .iter_mut()
            .try_for_each(|jail| jail.record_vmm(proc, getpid()))?;
        return spawn::in_place(&plan);
    }

    // From here on a failure has to be undone, so signals wait.
    let signals =
        Signals::block_only(&[libc::SIGTERM, libc::SIGINT, libc::SIGCHLD]).step("block signals")?;
    let mut network = Network::bind(&requests, rights)?;
    plan.lent.append(&mut network.lent);
    let dhcp = match connection {
        None if !network.responder_taps.is_empty() => Some(Dhcp {
            interfaces: &network.interfaces,
            taps: std::mem::take(&mut network.responder_taps),
            root: resolver_root(proc, plan.pod.as_ref())?,
        }),
        _ => None,
    };
    if let Some(jail) = plan.jail.as_ref().filter(|_| !requests.is_empty()) {
        jail.publish("network.json", &network.describe())?;
    }
    let vmm = spawn::forked(&plan, dhcp, !detach)?;

    let mut announce = || {
        plan.jail
            .iter_mut()
            .try_for_each(|jail| jail.record_vmm(proc, vmm.pid))?;
        let Some(connection) = connection else {
            return Ok(());
        };
        let confinement = if plan.user.is_some() {
            Confinement::Jail
        } else {
            Confinement::Landlock
        };
        let descriptors: Vec<_> = [&vmm.pidfd]
            .into_iter()
            .chain(&network.responder_taps)
            .map(AsFd::as_fd)
            .collect();
        connection.tell(
            &Answer::Launched {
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
    let user = plan.user.take();
    drop(plan);
    privileges::drop_all(user.as_ref()).inspect_err(|_| vmm.signal(Signal::KILL))?;
    vmm.attend(&signals)
}

fn find_pod(
    args: &Args,
    proc: &Proc,
    connection: Option<&Connection>,
) -> Result<(Option<Pod>, Option<Launcher>)> {
    let (pod, launcher) = if let Some(connection) = connection {
        connection
            .hear(proc)
            .map(|(pod, launcher)| (pod, Some(launcher)))?
    } else if let (Some(uuid), Some(file)) = (&args.pod_uuid, &args.secret_file) {
        (pod::find_by_uuid(proc, uuid, &Secret::read(file)?)?, None)
    } else if let Some(pid) = args.pod_pid.and_then(Pid::from_raw) {
        (Pod::by_pid(proc, pid)?, None)
    } else {
        return Ok((None, None));
    };
    if pod.shares_host_pids(args.within_pod) && !args.allow_host_pid {
        refuse!(
            "process {} is in the host's PID namespace, so it is not in a pod of its own; --allow-host-pid accepts that",
            pod.process.pid.as_raw_pid()
        );
    }
    Ok((Some(pod), launcher))
}

/// Joins the VM's network namespace, and works out what may be done there.
fn enter_network(
    args: &Args,
    proc: &Proc,
    pod: Option<&Pod>,
    launcher: Option<&Launcher>,
    requests: &[NetworkRequest],
) -> Result<Rights> {
    if args.unprivileged.is_some() {
        return Ok(Rights::Unprivileged);
    }
    if let Some(path) = &args.netns {
        let step = format!("enter the network namespace {}", path.display());
        let namespace = File::open(path).step(&step)?;
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
            .step(step)?;
    }
    pod.into_iter().try_for_each(Pod::enter_network)?;
    let matters = !requests.is_empty() || (pod.is_some() && !args.allow_host_network);
    if !matters || !network::is_the_hosts(proc, args.within_pod)? {
        return Ok(Rights::Pod);
    }
    if let Some(pod) = pod.filter(|_| !args.allow_host_network) {
        refuse!(
            "process {} is in the host's network namespace, so it is not in a pod of its own; --allow-host-network accepts that",
            pod.process.pid.as_raw_pid()
        );
    }
    // The jailer opens a tap with its own privilege, which it lends only to someone who has as much.
    let asked_by_root =
        !args.network.is_empty() || launcher.is_none_or(|launcher| launcher.user.uid.is_root());
    Ok(if asked_by_root {
        Rights::HostTaps
    } else {
        Rights::Nothing
    })
}

fn prepare<'a>(
    args: &'a Args,
    started: StartTime,
    proc: &Proc,
    pod: Option<Pod>,
    launcher: Option<Launcher>,
) -> Result<Plan<'a>> {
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
    let mut plan = Plan {
        args,
        started,
        id: args.id.clone().unwrap_or_default(),
        program: if user.is_some() {
            program.with_libraries()?
        } else {
            program
        },
        user,
        pod,
        cgroups: Cgroups::default(),
        jail: None,
        stdio: None,
        lent: Vec::new(),
        lifeline: None,
        vmm_args: args.vmm_args.clone(),
    };
    if let Some(launcher) = launcher {
        take_handover(&mut plan, launcher)?;
    }
    if args.daemonize {
        let null = || {
            File::options()
                .read(true)
                .write(true)
                .open("/dev/null")
                .map(OwnedFd::from)
                .step("open /dev/null")
        };
        plan.stdio = Some([null()?, null()?, null()?]);
    }
    if let Some(pod) = &plan.pod {
        // The pod's device cgroup may forbid the VMM to open it.
        plan.lent.push(("/dev/kvm".into(), open_kvm()?));
        if plan.user.is_some() {
            plan.cgroups = Cgroups::of_pod(proc, &pod.process)?;
            pod.share_oom_score(&proc.myself()?)?;
        }
    }
    if let (Some(id), Some(user)) = (&args.id, &plan.user) {
        let jail = plan.jail.insert(Jail::claim(
            proc,
            &args.chroot_base_dir,
            &plan.program.name,
            id,
        )?);
        jail.furnish(user)?;
        if plan.pod.is_none() {
            let parent = args
                .parent_cgroup
                .as_deref()
                .unwrap_or(Path::new(&plan.program.name));
            plan.cgroups =
                OwnCgroup { parent, id }.create(proc, args, |folder| jail.record_cgroup(folder))?;
        }
    }
    Ok(plan)
}

/// The launcher's wishes become VMM flags only through here, each checked.
fn take_handover(plan: &mut Plan, launcher: Launcher) -> Result<()> {
    let Launcher {
        request,
        stdio,
        api,
        lifeline,
        ..
    } = launcher;
    if plan.args.id.is_none() {
        plan.id = parse_id(&request.id).step("use the launcher's VM id")?;
    }
    let mut flags = vec!["--api-sock", API_SOCKET, "--enable-pci"];
    if let Some(level) = &request.log_level {
        if !["off", "error", "warn", "warning", "info", "debug", "trace"]
            .contains(&level.to_lowercase().as_str())
        {
            refuse!("the log level must be off, error, warn, info, debug or trace");
        }
        flags.extend(["--level", level]);
    }
    if request.json_logs {
        flags.extend(["--log-format", "json"]);
    }
    if plan.user.is_none() {
        flags.push("--landlock");
    }
    plan.vmm_args.splice(..0, flags.into_iter().map(Into::into));
    plan.lent.push((API_SOCKET.into(), api));
    plan.stdio = Some(stdio);
    plan.lifeline = Some(lifeline);
    Ok(())
}

fn open_kvm() -> Result<OwnedFd> {
    let kvm = File::options().read(true).write(true).open("/dev/kvm").map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => "KVM is missing; turn on virtualization in the firmware, or nested virtualization for this machine, and load kvm_intel or kvm_amd".into(),
        io::ErrorKind::PermissionDenied => "KVM is forbidden to this user; join the group that owns the device (usually kvm), or give the container the device".into(),
        _ => error.to_string(),
    });
    kvm.map(OwnedFd::from).step("open /dev/kvm")
}

/// The root folder whose `/etc/resolv.conf` the guest gets. Nothing in it is opened here.
fn resolver_root(proc: &Proc, pod: Option<&Pod>) -> Result<OwnedFd> {
    let myself = proc.myself()?;
    pod.map_or(&myself, |pod| &pod.process)
        .open("root", OFlags::PATH)
        .step("find the pod's root folder")
}

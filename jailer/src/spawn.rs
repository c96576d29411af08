//! The processes between the jailer and the VMM.
//!
//! ```text
//! jailer ── worker ── [intermediate] ── VMM ── [DHCP server, where no launcher runs one]
//! ```
//!
//! The jailer keeps its privilege until the VMM runs, so that it can undo a failed launch. The
//! worker drops its own, and closes every descriptor of the host's, before it forks into the pod,
//! where the pod's processes can see it. The intermediate process is the middle of a double fork:
//! it exits at once, so that the pod's init adopts the VMM.

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use launcher::protocol::{self, Received};
use launcher::{Dns, GuestInterface, Responder};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitOptions};
use serde::{Deserialize, Serialize};

use crate::confine::{SpawnConfig, cpu_time};
use crate::error::{Context, Error, Result, bail};
use crate::privileges;
use crate::sys::{self, SignalSet};

const MAX_RESOLV_CONF_LEN: u64 = 64 * 1024;
/// From the fork to the VMM's `execve`. In between, the pod can stop our processes with a signal.
const START_TIMEOUT: Duration = Duration::from_secs(30);

/// What a forked process tells the jailer. The socket closes on exec, so if it closes after `Ready`
/// with no `Failed`, the VMM runs.
#[derive(Serialize, Deserialize)]
enum ChildMessage {
    /// Comes with a pidfd. The id is the one in the VMM's own PID namespace.
    Ready {
        inner_pid: u32,
    },
    Failed(String),
}

/// A VMM that has been started.
pub struct SpawnedVmm {
    pub pid: Pid,
    pub inner_pid: u32,
    pub pidfd: OwnedFd,
}

/// The input of the DHCP server that runs beside a VMM without a launcher.
pub struct DhcpServerConfig<'a> {
    pub interfaces: &'a [GuestInterface],
    pub taps: Vec<OwnedFd>,
    /// The root folder that holds the `/etc/resolv.conf` to pass on.
    pub root: OwnedFd,
}

/// Turns this very process into the VMM, as Firecracker's jailer does.
pub fn in_place(config: &SpawnConfig) -> Result<u8> {
    config.enter()?;
    config.drop_privileges()?;
    sys::close_others_then(&config.descriptors(), |closed| {
        let Err(error) = closed
            .context("close descriptors")
            .and_then(|()| config.exec(0));
        eprintln!("husk-jailer: {error}");
        1
    })
}

/// Starts the VMM in a new process. With `stays_parent`, that becomes a child of this one.
pub fn forked(
    config: &SpawnConfig,
    dhcp: Option<DhcpServerConfig>,
    stays_parent: bool,
) -> Result<SpawnedVmm> {
    let action = "start the VMM's process";
    if stays_parent {
        process::set_child_subreaper(Some(process::getpid())).context(action)?;
    }
    let (parent_socket, child_socket) = UnixStream::pair().context(action)?;
    rustix::net::sockopt::set_socket_passcred(&parent_socket, true).context(action)?;
    let parent_cpu_time = cpu_time();
    let Some(worker) = sys::fork().context(action)? else {
        let Err(error) = run_worker(config, dhcp, stays_parent, &child_socket, parent_cpu_time);
        sys::exit(report_failure(&child_socket, error));
    };
    drop(child_socket);

    let outcome = await_exec(&parent_socket);
    if outcome.is_err() {
        // The worker leads the process group of all that it has forked, unless it is not yet so far.
        let _ = process::kill_process(worker, Signal::KILL);
        let _ = process::kill_process_group(worker, Signal::KILL);
    }
    reap(worker);
    outcome
}

/// Reads reports until every process has closed its end, by running the VMM or by ending.
fn await_exec(parent_socket: &UnixStream) -> Result<SpawnedVmm> {
    let deadline = Instant::now() + START_TIMEOUT;
    let mut vmm = None;
    loop {
        let Received {
            message,
            mut descriptors,
            sender,
        } = match protocol::receive(parent_socket, Some(deadline)) {
            Ok(received) => received,
            Err(error) if error.kind() == io::ErrorKind::TimedOut => bail!(
                "the VMM's process did not start within {} s; the pod has stopped it, or is frozen",
                START_TIMEOUT.as_secs()
            ),
            Err(_) => break,
        };
        match (message, sender, descriptors.pop()) {
            (ChildMessage::Ready { inner_pid }, Some(sender), Some(pidfd)) => {
                vmm = Some(SpawnedVmm {
                    pid: sender.pid,
                    inner_pid,
                    pidfd,
                });
            }
            (ChildMessage::Failed(reason), ..) => return Err(Error(reason)),
            _ => {}
        }
    }
    vmm.ok_or_else(|| Error("the VMM's process was killed before it could start".into()))
}

fn report_failure(child_socket: &UnixStream, error: Error) -> i32 {
    // If the jailer is gone, there is nobody to tell.
    let _ = protocol::send(child_socket, &ChildMessage::Failed(error.0), &[]);
    1
}

fn reap(child: Pid) {
    let _ = retry_on_intr(|| process::waitpid(Some(child), WaitOptions::empty()));
}

fn run_worker(
    config: &SpawnConfig,
    dhcp: Option<DhcpServerConfig>,
    stays_parent: bool,
    child_socket: &UnixStream,
    parent_cpu_time: u64,
) -> Result<std::convert::Infallible> {
    process::setsid().context("start a session")?;
    config.enter()?;
    config.drop_privileges()?;

    let mut keep = config.descriptors();
    keep.push(child_socket.as_raw_fd());
    let dhcp = dhcp.map(
        |DhcpServerConfig {
             interfaces,
             taps,
             root,
         }| {
            let tap_numbers: Vec<_> = taps.iter().map(AsRawFd::as_raw_fd).collect();
            keep.extend(&tap_numbers);
            let dns = Dns::new(&resolv_conf(root).unwrap_or_default(), None);
            (Responder::new(interfaces, taps, dns), tap_numbers)
        },
    );
    sys::close_others_then(&keep, |closed| {
        let become_vmm = || {
            closed.context("close descriptors")?;
            let parent_cpu_time = parent_cpu_time + cpu_time();
            let action = "fork the VMM's process";
            if config.pod.is_some()
                && !stays_parent
                && let Some(intermediate) = sys::fork().context(action)?
            {
                reap(intermediate);
                return Ok(());
            }
            if sys::fork().context(action)?.is_some() {
                return Ok(());
            }
            let pidfd =
                process::pidfd_open(process::getpid(), PidfdFlags::empty()).context(action)?;
            if let Some((responder, taps)) = dhcp {
                start_dhcp(responder, taps, pidfd.as_fd())?;
            }
            let ready = ChildMessage::Ready {
                inner_pid: std::process::id(),
            };
            protocol::send(child_socket, &ready, &[pidfd.as_fd()]).context(action)?;
            config.exec(parent_cpu_time).map(drop)
        };
        become_vmm().map_or_else(|error| report_failure(child_socket, error), |()| 0)
    })
}

/// Forks a server that lives as long as the VMM.
///
/// It has to be in the pod's PID namespace, whose init ends last. A runtime that found it still in
/// the cgroup after that would leave the cgroup behind.
fn start_dhcp(responder: Responder, mut keep: Vec<RawFd>, vmm: BorrowedFd) -> Result<()> {
    let action = "start the DHCP server";
    if sys::fork().context(action)?.is_some() {
        return Ok(());
    }
    keep.push(vmm.as_raw_fd());
    sys::close_others_then(&keep, |closed| {
        let serve = || {
            closed.context(action)?;
            privileges::drop_spare_group()?;
            SignalSet::block_only(&[]).context(action)?;
            rustix::thread::set_name(c"husk-dhcp").context(action)?;
            responder.serve(vmm).context("serve DHCP")
        };
        serve()
            .inspect_err(|error| eprintln!("husk-jailer: {error}"))
            .is_err()
            .into()
    })
}

/// Reads the pod's file as the pod's user, with links resolved inside the pod.
fn resolv_conf(root: OwnedFd) -> io::Result<String> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = rustix::fs::openat2(
        root,
        "etc/resolv.conf",
        flags,
        Mode::empty(),
        ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS,
    )?;
    let mut bytes = Vec::new();
    std::fs::File::from(file)
        .take(MAX_RESOLV_CONF_LEN)
        .read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

impl SpawnedVmm {
    pub fn signal(&self, signal: Signal) {
        // It can only fail for a VMM that has already ended.
        let _ = process::pidfd_send_signal(&self.pidfd, signal);
    }

    /// Passes signals on until the VMM ends, and returns its status as a shell would.
    pub fn wait_forwarding_signals(&self, signals: &SignalSet) -> Result<u8> {
        loop {
            match process::waitpid(Some(self.pid), WaitOptions::NOHANG)
                .context("wait for the VMM")?
            {
                None => {}
                Some((_, status)) => match status
                    .exit_status()
                    .or(status.terminating_signal().map(|signal| 128 + signal))
                {
                    Some(status) => return Ok(status as u8),
                    None => bail!("the VMM ended in an unknown way"),
                },
            }
            if let Some(signal) =
                Signal::from_named_raw(signals.wait()).filter(|signal| *signal != Signal::CHILD)
            {
                self.signal(signal);
            }
        }
    }
}

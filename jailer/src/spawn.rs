//! The processes between the jailer and the VMM.
//!
//! ```text
//! jailer ── worker ── [go-between] ── VMM ── [DHCP server, where no launcher runs one]
//! ```
//!
//! The jailer keeps its privilege until the VMM runs, so that it can undo a failed launch. The
//! worker gives up its own, and every descriptor of the host's, before it forks into the pod, where
//! others can see it. The go-between leaves the VMM an orphan there, for the pod's init to adopt.

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use launcher::protocol::{self, Received};
use launcher::{Dns, GuestInterface, Responder};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitOptions};
use serde::{Deserialize, Serialize};

use crate::confine::{Plan, cpu_time};
use crate::error::{Error, Result, Step, refuse};
use crate::sys::{self, Signals};

const MAX_RESOLV_CONF_LEN: u64 = 64 * 1024;

/// What the worker and the VMM-to-be tell the jailer. After `Ready`, silence means that exec worked.
#[derive(Serialize, Deserialize)]
enum Report {
    /// Comes with a pidfd. The id is the one in the VMM's own PID namespace.
    Ready {
        inner_pid: u32,
    },
    Failed(String),
}

/// A VMM that has been started.
pub struct Vmm {
    pub pid: Pid,
    pub inner_pid: u32,
    pub pidfd: OwnedFd,
}

/// What a DHCP server beside the VMM serves.
pub struct Dhcp<'a> {
    pub interfaces: &'a [GuestInterface],
    pub taps: Vec<OwnedFd>,
    /// The root folder that holds the `/etc/resolv.conf` to pass on.
    pub root: OwnedFd,
}

/// Turns this very process into the VMM, as Firecracker's jailer does.
pub fn in_place(plan: &Plan) -> Result<u8> {
    plan.enter()?;
    plan.seal()?;
    sys::close_others_then(&plan.descriptors(), |closed| {
        let Err(error) = closed.step("close descriptors").and_then(|()| plan.exec(0));
        eprintln!("husk-jailer: {error}");
        1
    })
}

/// Starts the VMM in a new process. With `stay`, that becomes a child of this one.
pub fn forked(plan: &Plan, dhcp: Option<Dhcp>, stay: bool) -> Result<Vmm> {
    let step = "start the VMM's process";
    if stay {
        process::set_child_subreaper(Some(process::getpid())).step(step)?;
    }
    let (reports, reporter) = UnixStream::pair().step(step)?;
    rustix::net::sockopt::set_socket_passcred(&reports, true).step(step)?;
    let spent = cpu_time();
    let Some(worker) = sys::fork().step(step)? else {
        let Err(error) = work(plan, dhcp, stay, &reporter, spent);
        sys::exit(report_failure(&reporter, error));
    };
    drop(reporter);

    let mut outcome = Err(Error(
        "the VMM's process was killed before it could start".into(),
    ));
    while let Ok(Received {
        message,
        mut descriptors,
        sender,
    }) = protocol::receive(&reports, None)
    {
        outcome = match (message, sender, descriptors.pop()) {
            (Report::Ready { inner_pid }, Some(sender), Some(pidfd)) => Ok(Vmm {
                pid: sender.pid,
                inner_pid,
                pidfd,
            }),
            (Report::Failed(reason), ..) => Err(Error(reason)),
            _ => outcome,
        };
    }
    reap(worker);
    outcome
}

fn report_failure(reporter: &UnixStream, error: Error) -> i32 {
    // If the jailer is gone, there is nobody to tell.
    let _ = protocol::send(reporter, &Report::Failed(error.0), &[]);
    1
}

fn reap(child: Pid) {
    let _ = retry_on_intr(|| process::waitpid(Some(child), WaitOptions::empty()));
}

fn work(
    plan: &Plan,
    dhcp: Option<Dhcp>,
    stay: bool,
    reporter: &UnixStream,
    spent: u64,
) -> Result<std::convert::Infallible> {
    process::setsid().step("start a session")?;
    plan.enter()?;
    plan.seal()?;

    let mut keep = plan.descriptors();
    keep.push(reporter.as_raw_fd());
    let dhcp = dhcp.map(
        |Dhcp {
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
            closed.step("close descriptors")?;
            let spent = spent + cpu_time();
            let step = "fork the VMM's process";
            if plan.pod.is_some()
                && !stay
                && let Some(go_between) = sys::fork().step(step)?
            {
                reap(go_between);
                return Ok(());
            }
            if sys::fork().step(step)?.is_some() {
                return Ok(());
            }
            let pidfd = process::pidfd_open(process::getpid(), PidfdFlags::empty()).step(step)?;
            if let Some((responder, taps)) = dhcp {
                start_dhcp(responder, taps, pidfd.as_fd())?;
            }
            let ready = Report::Ready {
                inner_pid: std::process::id(),
            };
            protocol::send(reporter, &ready, &[pidfd.as_fd()]).step(step)?;
            plan.exec(spent).map(drop)
        };
        become_vmm().map_or_else(|error| report_failure(reporter, error), |()| 0)
    })
}

/// Forks a server that lives as long as the VMM.
///
/// It has to be in the pod's PID namespace, whose init ends last. A runtime that found it still in
/// the cgroup after that would leave the cgroup behind.
fn start_dhcp(responder: Responder, mut keep: Vec<RawFd>, vmm: BorrowedFd) -> Result<()> {
    let step = "start the DHCP server";
    if sys::fork().step(step)?.is_some() {
        return Ok(());
    }
    keep.push(vmm.as_raw_fd());
    sys::close_others_then(&keep, |closed| {
        let serve = || {
            closed.step(step)?;
            Signals::block_only(&[]).step(step)?;
            rustix::thread::set_name(c"husk-dhcp").step(step)?;
            responder.serve(vmm).step("serve DHCP")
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

impl Vmm {
    pub fn signal(&self, signal: Signal) {
        // It can only fail for a VMM that has already ended.
        let _ = process::pidfd_send_signal(&self.pidfd, signal);
    }

    /// Passes signals on until the VMM ends, and returns its status as a shell would.
    pub fn attend(&self, signals: &Signals) -> Result<u8> {
        loop {
            match process::waitpid(Some(self.pid), WaitOptions::NOHANG).step("wait for the VMM")? {
                None => {}
                Some((_, status)) => match status
                    .exit_status()
                    .or(status.terminating_signal().map(|signal| 128 + signal))
                {
                    Some(status) => return Ok(status as u8),
                    None => refuse!("the VMM ended in an unknown way"),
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

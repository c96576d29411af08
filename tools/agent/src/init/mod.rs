//! Process 1: prepares the guest, keeps the agent running, reaps orphans, and shuts down.
//!
//! The agent is a process of its own, so it waits for its children like any other program, and
//! if it crashes the kernel does not panic.

mod buttons;
mod filesystems;
pub mod modules;
mod root;

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use netlink::{LinkChange, Rtnetlink};
use protocol::command::ShutdownMode;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use rustix::system::{RebootCommand, reboot};
use signal_hook::consts::{SIGCHLD, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use crate::error::{Context, Error, Result};
use crate::sys;

pub const UNDER_INIT_FLAG: &str = "--under-init";

const LOOPBACK: u32 = 1;
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// From SIGTERM to SIGKILL at shutdown.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);
/// An agent that fails this many times in a row, each sooner than `MIN_HEALTHY_UPTIME`, cannot
/// start at all.
const MAX_FAILURES: u32 = 3;
const MIN_HEALTHY_UPTIME: Duration = Duration::from_secs(10);

pub fn run() -> ! {
    let mode = supervise().unwrap_or_else(|error| {
        // Nobody could reach or stop a guest that stayed up.
        eprintln!("husk-agent: {error}");
        ShutdownMode::Powerdown
    });
    end_processes();
    filesystems::unmount_all();
    let command = match mode {
        ShutdownMode::Reboot => RebootCommand::Restart,
        // A halted VM would hold its memory for ever.
        ShutdownMode::Powerdown | ShutdownMode::Halt => RebootCommand::PowerOff,
    };
    warn(reboot(command).context("stop the machine"));
    std::process::exit(1)
}

/// Asks init to shut down. The signals are BusyBox's, so its `poweroff` and `reboot` work too.
pub fn request(mode: ShutdownMode) -> io::Result<()> {
    let signal = match mode {
        ShutdownMode::Powerdown => Signal::USR2,
        ShutdownMode::Halt => Signal::USR1,
        ShutdownMode::Reboot => Signal::TERM,
    };
    Ok(kill_process(Pid::INIT, signal)?)
}

fn warn(outcome: Result<()>) {
    if let Err(error) = outcome {
        eprintln!("husk-agent: {error}");
    }
}

fn supervise() -> Result<ShutdownMode> {
    let signals = Signals::new([SIGCHLD, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, libc::SIGPWR]);
    let mut signals = signals.context("handle signals")?;
    filesystems::mount_all();
    modules::load_all();
    root::set_up()?;
    modules::stand_in_for_modprobe();
    warn(bring_up_loopback());
    // Ctrl-Alt-Del now arrives as SIGINT. This fails in a container, which has no keyboard.
    let _ = reboot(RebootCommand::CadOff);
    buttons::watch();
    let (mut agent, mut started, mut failures) = (start_agent()?, Instant::now(), 0);
    for signal in signals.forever() {
        match signal {
            SIGINT | SIGTERM => return Ok(ShutdownMode::Reboot),
            SIGCHLD => {}
            _ => break,
        }
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if pid != agent {
                continue;
            }
            let failed = status.exit_status().is_some_and(|code| code != 0);
            failures = if failed && started.elapsed() < MIN_HEALTHY_UPTIME {
                failures + 1
            } else {
                0
            };
            if failures == MAX_FAILURES {
                return Err(Error::new(
                    "the agent cannot start, so the guest stops; if its kernel lacks a module, see `husk run --modules`",
                ));
            }
            sleep(Duration::from_millis(500) * failures);
            (agent, started) = (start_agent()?, Instant::now());
        }
    }
    Ok(ShutdownMode::Powerdown)
}

fn bring_up_loopback() -> Result<()> {
    let up = LinkChange {
        up: Some(true),
        ..LinkChange::default()
    };
    Rtnetlink::open()
        .and_then(|mut netlink| netlink.change_link(LOOPBACK, up))
        .context("bring up lo")
}

fn start_agent() -> Result<Pid> {
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0("husk-agent")
        .arg(UNDER_INIT_FLAG)
        .stdin(Stdio::null());
    // The kernel sets HOME to / and TERM to its console's, which a command does not run on.
    command
        .env("PATH", std::env::var_os("PATH").unwrap_or(PATH.into()))
        .env_remove("TERM")
        .env_remove(protocol::modules::ROOT_VARIABLE);
    command.env(
        "HOME",
        if std::path::Path::new("/root").is_dir() {
            "/root"
        } else {
            "/"
        },
    );
    Ok(Pid::from_child(
        &command.spawn().context("start the agent")?,
    ))
}

fn end_processes() {
    for signal in [Signal::TERM, Signal::KILL] {
        sys::signal_all(signal);
        sys::signal_all(Signal::CONT);
        let deadline = Instant::now() + SHUTDOWN_GRACE;
        while Instant::now() < deadline {
            match wait(WaitOptions::NOHANG) {
                Err(Errno::CHILD) => return,
                Ok(Some(_)) => {}
                _ => sleep(Duration::from_millis(2)),
            }
        }
    }
}

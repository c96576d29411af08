//! `husk`: runs a VM as if it were a container, and talks to its guest.

mod api;
mod commands;
mod registry;
mod run;
mod session;
mod shutdown;
mod snapshot;
mod stdio;
mod terminal;
mod units;

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use commands::{console, control, copy, doctor, exec, forward, probe, render, report};
use registry::Target;

/// `run` and `exec` pass on a command's exit status, so their own failures keep out of its way.
const OWN_FAILURE: u8 = 125;

/// Runs a virtual machine as if it were a container, and talks to its guest.
#[derive(Parser)]
#[command(name = "husk", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "\
Examples:
  husk run --kernel vmlinuz --rootfs ./root -- uname -a
  husk run --name web --disk debian.qcow2 --user-data cloud.yaml
  husk exec --name web -- systemctl status
  husk probe --file /run/cluster-api/bootstrap-success.complete --equals success";

#[derive(Subcommand)]
enum Command {
    /// Start a VM, and stay in front of it until it ends
    Run(Box<run::Options>),
    /// Run a command in the guest
    Exec(exec::Options),
    /// Copy files to or from the guest
    Cp(copy::Options),
    /// Attach to the serial console; Ctrl-] detaches
    Console(console::Options),
    /// Forward local TCP ports to the guest
    PortForward(forward::Options),
    /// Check the guest, for a Kubernetes probe or a script
    Probe(probe::Options),
    /// Show a VM's state, health and guest
    Status(report::Query),
    /// List the VMs that `husk run` is running for this user
    #[command(visible_alias = "ls")]
    List(report::Format),
    /// Print a VM's recent events, and follow them until it ends
    Events(report::Query),
    /// Freeze a VM
    Pause(Target),
    /// Let a paused VM run again
    Resume(Target),
    /// Ask the guest to reboot
    Reboot(control::Reboot),
    /// Ask the guest to shut down, and stop the VM if it does not
    Stop(control::Stop),
    /// Save a VM's memory and disks, to start clones from
    Snapshot(snapshot::save::Options),
    /// Turn KubeVirt's manifests into plain Pods and StatefulSets
    Render(render::Options),
    /// Copy a containerDisk out of its image, in a rendered pod's init container
    #[command(hide = true)]
    Stage(render::Stage),
    /// Check that this host can run VMs, and say how to mend it
    Doctor(report::Format),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

impl Command {
    /// Gives the exit status.
    fn run(self) -> Result<u8> {
        let done = |outcome: Result<()>| outcome.map(|()| 0);
        match self {
            Self::Run(options) => run::run(*options),
            Self::Exec(options) => exec::run(options),
            Self::Cp(options) => done(copy::run(options)),
            Self::Console(options) => done(console::run(options)),
            Self::PortForward(options) => done(forward::run(options)),
            Self::Probe(options) => Ok(probe::run(&options)),
            Self::Status(query) => done(report::status(query)),
            Self::List(format) => done(report::list(format)),
            Self::Events(query) => done(report::events(query)),
            Self::Pause(target) => done(control::pause(&target)),
            Self::Resume(target) => done(control::resume(&target)),
            Self::Reboot(options) => done(control::reboot(&options)),
            Self::Stop(options) => done(control::stop(&options)),
            Self::Snapshot(options) => done(snapshot::save::run(&options)),
            Self::Render(options) => done(render::run(options)),
            Self::Stage(options) => done(render::stage(&options)),
            Self::Doctor(format) => doctor::run(format),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "husk", &mut script);
                done(terminal::print(&script).map_err(Into::into))
            }
        }
    }
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    let failure = if matches!(command, Command::Run(_) | Command::Exec(_)) {
        OWN_FAILURE
    } else {
        1
    };
    let outcome = command.run();
    terminal::restore();
    ExitCode::from(outcome.unwrap_or_else(|error| {
        // Whoever reads the output has had enough, as `head` does.
        let is_unread = error.chain().len() == 1
            && error
                .downcast_ref()
                .is_some_and(|e: &io::Error| e.kind() == ErrorKind::BrokenPipe);
        if !is_unread {
            terminal::complain(format_args!("{error:#}"));
        }
        error
            .downcast_ref()
            .map_or(failure, session::NotStarted::status)
    }))
}

#[test]
fn the_command_line_is_consistent() {
    Cli::command().debug_assert();
}

//! `husk`: runs a VM as if it were a container, and talks to its guest.

mod commands;
mod failure;
mod logger;
mod plain_name;
mod session;
mod stdio;
mod target;
mod terminal;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use commands::{
    background, console, control, copy, doctor, exec, forward, freeze, hotplug, images, migrate,
    probe, render, report, run, screen, snapshot,
};
use target::Target;

/// Runs a virtual machine as if it were a container, and talks to its guest.
#[derive(Parser)]
#[command(name = "husk", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "\
Examples:
  husk run --image debian:12 -v .:/src -w /src -p 8080:80 -- make test
  husk run --detach --name web --disk debian.qcow2 --user-data cloud.yaml
  husk exec web -- systemctl status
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
    /// Offer the VM's screen to a VNC viewer, on a local port
    Vnc(screen::Vnc),
    /// Save a picture of the VM's screen
    Screenshot(screen::Screenshot),
    /// Forward local TCP ports to the guest
    PortForward(forward::Options),
    /// Check the guest, for a Kubernetes probe or a script
    Probe(probe::Options),
    /// Show a VM's state, health and guest
    Status(report::Query),
    /// List the VMs that `husk run` is running for this user
    #[command(visible_alias = "ls")]
    List(report::List),
    /// Print the output of a VM that was started with --detach
    Logs(background::Logs),
    /// Wait for a detached VM to end, and exit with its status
    Wait(background::Recorded),
    /// Remove the output and the status of detached VMs, and free their names
    Rm(background::Remove),
    /// List, fetch and prune the OCI images of `husk run --image`
    Images(images::Options),
    /// Print a VM's recent events, and follow them until it ends
    Events(report::Query),
    /// Print a VM's metrics, in Prometheus's format
    Metrics(Target),
    /// Stop a VM's vCPUs and devices, until it is resumed
    Pause(Target),
    /// Let a paused VM run again
    Resume(Target),
    /// Have the guest flush and freeze its file systems, for a backup of its disks
    Freeze(freeze::Freeze),
    /// Let the guest write to its file systems again
    Thaw(freeze::Thaw),
    /// Add a disk, a CD-ROM drive, a folder or a network interface to a running VM
    Attach(Box<hotplug::Attach>),
    /// Remove a device from a running VM
    Detach(hotplug::Detach),
    /// Put a disc in a running VM's CD-ROM drive
    Insert(Box<hotplug::Insert>),
    /// Take the disc out of a running VM's CD-ROM drive
    Eject(hotplug::Eject),
    /// Change a running VM's vCPUs or memory, or grow its disks
    Resize(hotplug::Resize),
    /// Ask the guest to reboot
    Reboot(control::Reboot),
    /// Ask the guest to shut down, and stop the VM if it does not
    Stop(control::Stop),
    /// Save a VM's memory and disks, to start clones from
    Snapshot(snapshot::Options),
    /// Move a running VM to a `husk run --incoming`, on this host or another
    Migrate(migrate::Options),
    /// Print the processor features that a set of hosts have in common
    CpuBaseline(migrate::CpuBaseline),
    /// Turn KubeVirt's manifests into plain Pods and StatefulSets
    Render(render::Options),
    /// Copy a containerDisk out of its image, in a rendered pod's init container
    #[command(hide = true)]
    Stage(render::Stage),
    /// Check that this host can run VMs, and say how to mend it
    Doctor(doctor::Options),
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
            Self::Vnc(options) => done(screen::vnc(&options)),
            Self::Screenshot(options) => done(screen::screenshot(&options)),
            Self::PortForward(options) => done(forward::run(options)),
            Self::Probe(options) => Ok(probe::run(&options)),
            Self::Status(query) => done(report::status(query)),
            Self::List(options) => done(report::list(options)),
            Self::Logs(options) => done(background::logs(&options)),
            Self::Wait(vm) => background::wait(&vm),
            Self::Rm(options) => done(background::remove(&options)),
            Self::Images(options) => done(images::run(options)),
            Self::Events(query) => done(report::events(query)),
            Self::Metrics(target) => done(report::metrics(&target)),
            Self::Freeze(options) => done(freeze::freeze(&options)),
            Self::Thaw(options) => done(freeze::thaw(&options)),
            Self::Pause(target) => done(control::pause(&target)),
            Self::Resume(target) => done(control::resume(&target)),
            Self::Attach(options) => done(hotplug::attach(*options)),
            Self::Detach(options) => done(hotplug::detach(&options)),
            Self::Insert(options) => done(hotplug::insert(*options)),
            Self::Eject(options) => done(hotplug::eject(&options)),
            Self::Resize(options) => done(hotplug::resize(&options)),
            Self::Reboot(options) => done(control::reboot(&options)),
            Self::Stop(options) => done(control::stop(&options)),
            Self::Snapshot(options) => done(snapshot::run(&options)),
            Self::Migrate(options) => done(migrate::run(&options)),
            Self::CpuBaseline(options) => done(migrate::cpu_baseline(&options)),
            Self::Render(options) => done(render::run(options)),
            Self::Stage(options) => done(render::stage(&options)),
            Self::Doctor(options) => doctor::run(options),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "husk", &mut script);
                done(terminal::print(&script).map_err(Into::into))
            }
        }
    }
}

fn main() -> ExitCode {
    let words = Vec::from_iter(std::env::args_os());
    let parsed = plain_name::parse(&words).map_err(|error| run::add_hint(error, &words));
    let Cli { command } = parsed.unwrap_or_else(|error| error.exit());
    logger::install();
    let failure = match command {
        Command::Run(_) | Command::Exec(_) | Command::Wait(_) => failure::INTERNAL_STATUS,
        _ => 1,
    };
    let outcome = command.run();
    terminal::restore();
    ExitCode::from(outcome.unwrap_or_else(|error| failure::report(&error, failure)))
}

#[test]
fn the_command_line_is_consistent() {
    Cli::command().debug_assert();
}

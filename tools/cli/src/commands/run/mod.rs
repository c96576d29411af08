//! `husk run`: joins a VM of `husk-runner` to this process's terminal and signals.

mod cloud_init;
mod detach;
mod hints;
mod options;
mod plan;
mod signals;

use std::thread;

use anyhow::Result;
use client::Client;
use protocol::Exit;
use protocol::api::ExecRequest;
use runner::migration::Incoming;
use runner::run::{PreparedVm, RunSettings};
use runner::supervisor::{GuestCommand, SignalForwarder};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::SIGINT;

pub use hints::add_hint;
pub use options::Options;

use crate::session::{self, Session};
use crate::terminal::{self, RawMode, forward_keys};
use crate::{failure, logger, stdio};
use detach::Detached;
use signals::SignalRouter;

/// Gives the exit status.
pub fn run(options: Options) -> Result<u8> {
    if options.run_flags.detach && !options.run_flags.detached_child {
        return detach::start_child();
    }
    let mut detached = None;
    let outcome = run_here(options, &mut detached);
    let Some(detached) = detached else {
        return outcome;
    };
    // The error, too, belongs in the record.
    let status = outcome.unwrap_or_else(|error| failure::report(&error, failure::INTERNAL_STATUS));
    detached.finish(status).map(|()| status)
}

/// Runs the VM in this process. Sets `detached` once the output goes to a record.
fn run_here(mut options: Options, detached: &mut Option<Detached>) -> Result<u8> {
    let signals = SignalRouter::start()?;
    raise_descriptor_limit();
    let plan = options.plan()?;
    let Options {
        run_flags: flags,
        exec_flags,
        command,
        ..
    } = options;
    let command = (!command.is_empty()).then(|| -> Box<dyn GuestCommand> {
        Box::new(TerminalCommand {
            request: plan.process.apply_to(exec_flags.request(command)),
            is_interactive: exec_flags.interactive,
        })
    });
    let has_command = command.is_some();

    let read_key = |address| flags.key.read().map(|key| Incoming { address, key });
    let incoming = flags.incoming.map(read_key).transpose()?;

    let name_lock = plan.lock_name()?;
    let name = name_lock.vm.name.clone();
    signals.remove_on_exit(name_lock.folder.clone(), flags.pod_socket.clone());
    *detached = flags.detach.then(|| Detached::start(&name)).transpose()?;
    let parent = detached.as_ref().map(|detached| detached.parent.clone());
    let json_logs = flags.log_format == "json";
    if json_logs {
        logger::use_json(&name);
    }
    let settings = RunSettings {
        command,
        incoming,
        agent_timeout: flags.agent_timeout,
        timeout: flags.timeout,
        stops_by_signal: flags.detach,
        on_ready: parent.map(|parent| Box::new(move || parent.release()) as _),
        console: (!has_command).then(|| Box::new(stdio::STDOUT) as _),
        grace_period: flags.grace_period,
        pod_socket: flags.pod_socket,
        scratch_dir: flags.scratch_dir,
        vmm_log_level: flags.log_level,
        json_logs,
        is_quiet: flags.quiet,
    };
    let vm = PreparedVm::new(plan, name_lock, settings)?;
    signals.send_to(vm.supervisor());
    // Before the start, so that its notice does not land in the guest's first line.
    if !has_command {
        attach_stdin(&vm, &name, flags.quiet);
    }
    let ended = vm.run()?;
    terminal::restore();
    ended.exit_status()
}

/// Each image of each disk takes a few descriptors, and the usual soft limit is only 1024.
fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails, so does the first file that does not fit, with a message that names it.
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    );
}

/// Sends standard input to the serial port. On a terminal Ctrl-C goes there too, and Ctrl-] takes
/// its place.
fn attach_stdin(vm: &PreparedVm, name: &str, is_quiet: bool) {
    if terminal::is_in_background() {
        return;
    }
    let is_terminal = terminal::make_raw(RawMode::Input);
    if is_terminal && !is_quiet {
        log::info!(
            "this is the console of {name}; Ctrl-] shuts it down, and twice stops it at once"
        );
    }
    let (input, supervisor) = (vm.console_input(), vm.supervisor());
    thread::spawn(move || while forward_keys(&*input, is_terminal) && supervisor.signal(SIGINT) {});
}

/// The command after `--`, joined to this process's input and output.
struct TerminalCommand {
    request: ExecRequest,
    /// The stock agent takes input only in one piece, so for it the user has to ask with `-i`.
    is_interactive: bool,
}

impl GuestCommand for TerminalCommand {
    fn run(self: Box<Self>, api: &Client, on_start: &dyn Fn(SignalForwarder)) -> Result<Exit> {
        let Some(session) = Session::open(api, &self.request)? else {
            return session::run_buffered(api, self.request, self.is_interactive);
        };
        let handle = session.handle.clone();
        on_start(std::sync::Arc::new(move |signal| handle.signal(signal)));
        let exit = session.relay_until_exit(true);
        terminal::restore();
        exit
    }
}

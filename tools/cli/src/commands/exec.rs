//! `husk exec`

use std::thread;
use std::time::Duration;

use anyhow::Result;
use runner::facts::Facts;
use runner::supervisor::TIMEOUT_STATUS;
use runner::units;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use signal_hook::iterator::Signals;

use crate::session::{self, CommandHandle, Session};
use crate::target::Target;
use crate::terminal;

/// How long `husk exec` waits for its command after SIGTERM. Without a limit, a paused guest would
/// keep it for ever.
const TERMINATION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(after_help = "\
The exit status is the command's, or 128 + N if signal N killed it. Otherwise it is 124 after
--timeout, 125 if husk failed, 126 if the program cannot be run, and 127 if it does not exist.")]
/// The arguments of `husk exec`.
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// Give up on the command after this long
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    timeout: Option<Duration>,
    /// The program and its arguments; no shell reads them
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
    #[command(flatten)]
    exec_flags: session::Options,
}

pub fn run(options: Options) -> Result<u8> {
    if let Some(timeout) = options.timeout {
        thread::spawn(move || {
            thread::sleep(timeout);
            terminal::restore();
            log::error!("the command did not finish in {timeout:?}");
            // The agent ends a command whose connection closes.
            std::process::exit(TIMEOUT_STATUS.into());
        });
    }
    let vm = options.target.find_set_up()?;
    let request = options.exec_flags.request(options.command);
    let (request, api) = (Facts::of(&vm).process.apply_to(request), vm.api);
    let exit = match Session::open(&api, &request)? {
        Some(session) => {
            forward_signals(session.handle.clone())?;
            session.relay_until_exit(options.exec_flags.interactive)?
        }
        None => session::run_buffered(&api, request, options.exec_flags.interactive)?,
    };
    Ok(exit.shell_status())
}

/// Passes signals on to the command. A second Ctrl-C ends `husk exec` itself.
fn forward_signals(handle: CommandHandle) -> Result<()> {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH])?;
    thread::spawn(move || {
        let mut interrupted = false;
        for signal in signals.forever() {
            match signal {
                SIGINT if std::mem::replace(&mut interrupted, true) => {
                    terminal::exit_by_signal(signal)
                }
                SIGHUP | SIGTERM => drop(thread::spawn(move || {
                    thread::sleep(TERMINATION_TIMEOUT);
                    terminal::exit_by_signal(signal)
                })),
                _ => {}
            }
            handle.signal(signal);
        }
    });
    Ok(())
}

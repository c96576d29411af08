//! `husk exec`

use std::thread;
use std::time::Duration;

use anyhow::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use signal_hook::iterator::Signals;

use crate::registry::Target;
use crate::session::{self, Remote, Session};
use crate::{terminal, units};

/// How long a command has to end after SIGTERM. A paused guest would never say that it has.
const PATIENCE: Duration = Duration::from_secs(10);
/// As `timeout` has it.
const TIMED_OUT: i32 = 124;

#[derive(clap::Args)]
#[command(after_help = "\
The exit status is the command's, or 128 + N if signal N killed it. Otherwise it is 124 after
--timeout, 125 if husk failed, 126 if the program cannot be run, and 127 if it does not exist.")]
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
    how: session::Options,
}

pub fn run(options: Options) -> Result<u8> {
    let api = options.target.find()?.api;
    if let Some(timeout) = options.timeout {
        thread::spawn(move || {
            thread::sleep(timeout);
            terminal::restore();
            terminal::complain(format_args!("the command did not finish in {timeout:?}"));
            // The agent ends a command whose connection closes.
            std::process::exit(TIMED_OUT);
        });
    }
    let request = options.how.request(options.command);
    let exit = match Session::open(&api, &request)? {
        Some(session) => {
            forward_signals(session.remote.clone())?;
            session.attend(options.how.interactive)?
        }
        None => session::run_whole(&api, request, options.how.interactive)?,
    };
    Ok(exit.shell_status())
}

fn forward_signals(remote: Remote) -> Result<()> {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH])?;
    thread::spawn(move || {
        let mut interrupted = false;
        for signal in signals.forever() {
            match signal {
                SIGINT if std::mem::replace(&mut interrupted, true) => {
                    terminal::exit_by_signal(signal)
                }
                SIGHUP | SIGTERM => drop(thread::spawn(move || {
                    thread::sleep(PATIENCE);
                    terminal::exit_by_signal(signal)
                })),
                _ => {}
            }
            remote.signal(signal);
        }
    });
    Ok(())
}

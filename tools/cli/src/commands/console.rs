//! `husk console`

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;

use anyhow::{Context, Result};
use protocol::frame::read_payload;
use runner::registry::CONSOLE_SOCKET;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::target::Target;
use crate::terminal::{self, RawMode, forward_keys};

/// The arguments of `husk console`.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// Print the recent output, and do not attach
    #[arg(long)]
    history: bool,
    /// For programs: pass all bytes on, print no history, and end when the input does
    #[arg(long, conflicts_with = "history")]
    stdio: bool,
}

pub fn run(options: Options) -> Result<()> {
    let vm = options.target.find()?;
    vm.file(CONSOLE_SOCKET)?;
    let mut socket = vm
        .connect(CONSOLE_SOCKET)
        .with_context(|| format!("{} is {}, and has no console yet", vm.name, vm.state()))?;
    let history = read_history(&mut socket).context("the VM has ended")?;
    if options.history {
        return Ok(terminal::print(history)?);
    }
    if options.stdio {
        terminal::forward_input(socket.try_clone()?);
        while let Ok(Some(bytes)) = read_payload(&socket) {
            terminal::print(bytes)?;
        }
        return Ok(());
    }
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
    thread::spawn(move || signals.forever().next().map(terminal::exit_by_signal));
    let is_terminal = terminal::make_raw(RawMode::Input);
    if is_terminal {
        log::info!("attached to {}; Ctrl-] detaches", vm.name);
    }
    terminal::print(history)?;
    let keyboard = socket.try_clone()?;
    thread::spawn(move || {
        // After the end of piped input the output goes on, since the answers are yet to come.
        if forward_keys(&keyboard, true) {
            let _ = keyboard.shutdown(Shutdown::Both);
        }
    });
    while let Ok(Some(bytes)) = read_payload(&socket) {
        terminal::print(bytes)?;
    }
    if is_terminal {
        terminal::print("\n")?;
        log::info!("detached from {}", vm.name);
    }
    Ok(())
}

/// The console socket starts with the history, after its length.
fn read_history(socket: &mut UnixStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    let mut history = Vec::new();
    socket
        .take(u32::from_be_bytes(length).into())
        .read_to_end(&mut history)?;
    Ok(history)
}

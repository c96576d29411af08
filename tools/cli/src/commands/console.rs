//! `husk console`

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;

use anyhow::{Context, Result};
use protocol::frame::read_payload;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::registry::{self, CONSOLE_SOCKET, Target};
use crate::stdio;
use crate::terminal::{self, ESCAPE, Raw};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// Print the recent output, and do not attach
    #[arg(long)]
    history: bool,
}

pub fn run(options: Options) -> Result<()> {
    let vm = options.target.find()?;
    let mut socket =
        registry::with_short_path(&vm.file(CONSOLE_SOCKET)?, |path| UnixStream::connect(path))
            .with_context(|| format!("{} is {}, and has no console yet", vm.name, vm.state()))?;
    let history = read_history(&mut socket).context("the VM has ended")?;
    if options.history {
        return Ok(terminal::print(history)?);
    }
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
    thread::spawn(move || signals.forever().next().map(terminal::exit_by_signal));
    let is_terminal = terminal::make_raw(Raw::Input);
    if is_terminal {
        terminal::say(format_args!("attached to {}; Ctrl-] detaches", vm.name));
    }
    terminal::print(history)?;
    let keyboard = socket.try_clone()?;
    thread::spawn(move || {
        // After the end of piped input the output goes on, since the answers are yet to come.
        if pass_keys(&keyboard, true) {
            let _ = keyboard.shutdown(Shutdown::Both);
        }
    });
    while let Ok(Some(bytes)) = read_payload(&socket) {
        terminal::print(bytes)?;
    }
    if is_terminal {
        terminal::print("\n")?;
        terminal::say(format_args!("detached from {}", vm.name));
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

/// Copies standard input to the guest until it ends. Tells whether the escape key ended it.
pub fn pass_keys(mut guest: impl Write, has_escape: bool) -> bool {
    let (mut input, mut keys) = (stdio::INPUT, [0; 1024]);
    while let Ok(count @ 1..) = input.read(&mut keys) {
        let escape = keys[..count]
            .iter()
            .position(|&key| has_escape && key == ESCAPE);
        if guest.write_all(&keys[..escape.unwrap_or(count)]).is_err() || escape.is_some() {
            return escape.is_some();
        }
    }
    false
}

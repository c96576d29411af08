//! The user's terminal: raw mode, its size, and its keys.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, PoisonError};

use protocol::TerminalSize;
use rustix::stdio::{stdin, stdout};
use rustix::termios::{self, OptionalActions, Termios};

use crate::stdio;

/// Ctrl-], as in telnet and virsh.
const ESCAPE: u8 = 0x1d;

/// The terminal's settings from before raw mode.
static SAVED: Mutex<Option<Termios>> = Mutex::new(None);

/// Whether standard input is a terminal that another job has, so that using it would stop us.
pub fn is_in_background() -> bool {
    termios::tcgetpgrp(stdin()).is_ok_and(|group| group != rustix::process::getpgrp())
}

/// How much of the terminal's processing is turned off.
pub enum RawMode {
    /// Newlines in the output still return the cursor.
    Input,
    InputAndOutput,
}

/// Passes every key on unchanged until [`restore`]. Tells whether there is a terminal to do it to.
pub fn make_raw(extent: RawMode) -> bool {
    let (Ok(saved), false) = (termios::tcgetattr(stdin()), is_in_background()) else {
        return false;
    };
    let mut raw = saved.clone();
    raw.make_raw();
    if matches!(extent, RawMode::Input) {
        raw.output_modes = saved.output_modes;
    }
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        restore();
        report(panic);
    }));
    let mut slot = SAVED.lock().unwrap();
    slot.get_or_insert(saved);
    termios::tcsetattr(stdin(), OptionalActions::Now, &raw).is_ok()
}

/// Undoes [`make_raw`]. It can be called at any time, from any thread.
pub fn restore() {
    if let Some(saved) = SAVED.lock().unwrap_or_else(PoisonError::into_inner).take() {
        // This fails if the terminal has gone.
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &saved);
    }
}

/// Ends the process from any thread, with the status that the signal would have given.
pub fn exit_by_signal(signal: i32) -> ! {
    restore();
    std::process::exit(128 + signal)
}

/// The terminal's size, or 80 by 24 if there is none.
pub fn size() -> TerminalSize {
    let size = termios::tcgetwinsize(stdin()).or_else(|_| termios::tcgetwinsize(stdout()));
    match size {
        Ok(size) if size.ws_row > 0 => TerminalSize {
            rows: size.ws_row,
            columns: size.ws_col,
        },
        _ => TerminalSize {
            rows: 24,
            columns: 80,
        },
    }
}

/// Writes to standard output.
pub fn print(bytes: impl AsRef<[u8]>) -> io::Result<()> {
    stdio::STDOUT.put(bytes)
}

/// Copies standard input to the guest until it ends. Tells whether the escape key ended it.
pub fn forward_keys(mut guest: impl Write, has_escape: bool) -> bool {
    let (mut input, mut keys) = (stdio::STDIN, [0; 1024]);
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

/// Copies standard input to a socket in the background, and closes the socket at its end.
pub fn forward_input(socket: UnixStream) {
    std::thread::spawn(move || {
        forward_keys(&socket, false);
        socket.shutdown(Shutdown::Both)
    });
}

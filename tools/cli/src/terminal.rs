//! The user's terminal, and what `husk` says on it.

use std::fmt::Display;
use std::io;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::UNIX_EPOCH;

use protocol::TerminalSize;
use rustix::stdio::{stdin, stdout};
use rustix::termios::{self, OptionalActions, Termios};

use crate::stdio;

/// Ctrl-], as in telnet and virsh.
pub const ESCAPE: u8 = 0x1d;

static SAVED: Mutex<Option<Termios>> = Mutex::new(None);
/// The VM's id, once messages are to be JSON lines.
static JSON_ID: OnceLock<String> = OnceLock::new();

/// Whether standard input is a terminal that another job has, so that using it would stop us.
pub fn is_in_background() -> bool {
    termios::tcgetpgrp(stdin()).is_ok_and(|group| group != rustix::process::getpgrp())
}

pub enum Raw {
    /// Newlines in the output still return the cursor.
    Input,
    InputAndOutput,
}

/// Passes every key on unchanged until [`restore`]. Tells whether there is a terminal to do it to.
pub fn make_raw(extent: Raw) -> bool {
    let (Ok(saved), false) = (termios::tcgetattr(stdin()), is_in_background()) else {
        return false;
    };
    let mut raw = saved.clone();
    raw.make_raw();
    if matches!(extent, Raw::Input) {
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

pub fn print(bytes: impl AsRef<[u8]>) -> io::Result<()> {
    stdio::OUTPUT.put(bytes)
}

/// Makes text from the guest safe to show: it cannot move the cursor or pose as another line.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

pub fn speak_json(id: &str) {
    JSON_ID.get_or_init(|| id.into());
}

pub fn say(message: impl Display) {
    log("info", message);
}

pub fn complain(message: impl Display) {
    log("error", message);
}

fn log(level: &str, message: impl Display) {
    let line = match JSON_ID.get() {
        None => format!("husk: {message}\n"),
        Some(id) => {
            let now = UNIX_EPOCH + UNIX_EPOCH.elapsed().unwrap_or_default();
            let time = humantime::format_rfc3339_millis(now).to_string();
            let message = message.to_string();
            format!(
                "{}\n",
                serde_json::json!({ "time": time, "level": level, "id": id, "message": message })
            )
        }
    };
    let _ = stdio::ERRORS.put(line);
}

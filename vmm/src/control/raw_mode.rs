//! Lets every key reach the guest, when standard input is a terminal.

use rustix::stdio::stdin;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};

/// Dropping it puts the terminal back.
pub struct RawMode(Termios);

impl RawMode {
    pub fn enter() -> Option<Self> {
        let original = tcgetattr(stdin()).ok()?;
        let mut raw = original.clone();
        raw.make_raw();
        // The VMM's own log lines still need their carriage returns.
        raw.output_modes = original.output_modes;
        tcsetattr(stdin(), OptionalActions::Now, &raw)
            .ok()
            .map(|()| Self(original))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

//! Turns a command's error into a message and an exit status.

use std::io::{self, ErrorKind};

use runner::exec::SpawnError;
use runner::image::AlreadyReported;

/// The status when `run`, `exec` or `wait` itself fails. They pass on the exit status of a command,
/// so it is one that commands rarely use.
pub const INTERNAL_STATUS: u8 = 125;

/// Logs the error. Gives `status`, unless the error has one of its own.
pub fn report(error: &anyhow::Error, status: u8) -> u8 {
    // A reader that closes the pipe early, as `head` does, is not worth a message.
    let is_broken_pipe = error.chain().len() == 1
        && error
            .downcast_ref()
            .is_some_and(|e: &io::Error| e.kind() == ErrorKind::BrokenPipe);
    if !is_broken_pipe && !error.is::<AlreadyReported>() {
        log::error!("{error:#}");
    }
    error.downcast_ref().map_or(status, SpawnError::status)
}

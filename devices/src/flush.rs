//! Flushes a host file, and never reports success for data that was lost.

use std::fs::File;
use std::io;

/// Whether one file can still be flushed.
///
/// Linux drops the pages that it failed to write back, and reports that only once. The next flush
/// would succeed without them.
#[derive(Default)]
pub(crate) struct Flusher {
    has_failed: bool,
}

impl Flusher {
    pub fn flush(&mut self, file: &File) -> io::Result<()> {
        if self.has_failed {
            return Err(io::Error::other(
                "an earlier flush failed, so writes may have been lost",
            ));
        }
        file.sync_data().inspect_err(|error| {
            log::error!("cannot flush a file of the guest's: {error}");
            self.has_failed = true;
        })
    }
}

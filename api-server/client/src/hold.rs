//! Keeps a VM paused and unchanged across several requests.

use std::io::{self, BufRead, BufReader};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use spec::{HoldRequest, HoldStatus};

use crate::client::Client;
use crate::error::{Error, Result};

/// A hold on the VM. It is an open connection, so it ends when it is dropped or the process dies.
pub struct Hold {
    id: u64,
    owner: Client,
    connection: UnixStream,
}

impl Client {
    /// Pauses the VM, and has the VMM refuse other clients' changes. They are told the `reason`.
    pub fn hold(&self, reason: &str) -> Result<Hold> {
        self.take_hold(reason, false)
    }

    /// As [`Self::hold`], but the VM runs on until a live snapshot pauses it.
    pub fn hold_running(&self, reason: &str) -> Result<Hold> {
        self.take_hold(reason, true)
    }

    fn take_hold(&self, reason: &str, keep_running: bool) -> Result<Hold> {
        let reason = reason.into();
        let response = self.put(
            "/vm/hold",
            &HoldRequest {
                reason,
                keep_running,
            },
        )?;
        let connection = response.socket().try_clone()?;
        let mut line = String::new();
        BufReader::new(response.body()).read_line(&mut line)?;
        let status: HoldStatus = serde_json::from_str(&line).map_err(Error::bad_response)?;
        Ok(Hold {
            id: status.hold_id,
            owner: self.with_hold(status.hold_id),
            connection,
        })
    }
}

impl Hold {
    /// A client that may save the held VM. What it lends is closed when the hold ends.
    pub fn client(&self) -> &Client {
        &self.owner
    }

    /// Whether the VM has been held from the start until now. A forced stop ends a hold.
    pub fn is_intact(&self) -> bool {
        let current = self.owner.get::<HoldStatus>("/vm/hold");
        current.is_ok_and(|hold| hold.hold_id == self.id)
    }

    /// Ends the hold, from any thread. It returns once the VMM has cancelled the owner's job,
    /// closed what it lent, and resumed the VM if that was running before.
    pub fn release(&self) {
        // If this fails, the VMM has gone, and the hold with it.
        let _ = self.connection.shutdown(Shutdown::Write);
        let _ = io::copy(&mut &self.connection, &mut io::sink());
    }
}

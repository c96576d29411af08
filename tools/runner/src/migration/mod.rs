//! The host's side of live migration. The VMM is only ever lent a Unix socket, so the network and
//! its encryption are handled here.

mod address;
mod incoming;
mod key;
mod outgoing;
mod tunnel;

use client::Client;
use spec::{MigrationPhase, MigrationStatus};

use crate::units::MIB;
pub use address::Address;
pub use incoming::Incoming;
pub(crate) use incoming::{Listener, NewImages, copied_drives};
pub use key::Key;
pub use outgoing::Outgoing;

/// The status of the VMM's latest migration, if there has been one.
pub fn status(api: &Client) -> Option<MigrationStatus> {
    api.get("/migration").ok()
}

/// Ends the migration that is under way, which leaves the VM with its source.
pub fn cancel(api: &Client) -> client::Result<()> {
    api.request("DELETE", "/migration").call().map(drop)
}

/// Has the source take back a VM whose migration is unresolved.
pub fn roll_back(api: &Client) -> client::Result<()> {
    api.request("PUT", "/migration/rollback").call().map(drop)
}

/// One line on how far a migration has got, or on how it ended.
pub fn describe(status: &MigrationStatus) -> String {
    let (sent, left) = (status.transferred_bytes / MIB, status.remaining_bytes / MIB);
    let (peer, error) = (
        &status.connection,
        status.error.as_deref().unwrap_or_default(),
    );
    match (status.phase, status.throttle_percent) {
        (MigrationPhase::Waiting, _) => format!("waiting at {peer}"),
        (MigrationPhase::Completed, _) => "completed".into(),
        (MigrationPhase::Unresolved, _) => format!("unresolved: {error}"),
        (phase, _) if !phase.is_active() => format!("failed: {error}"),
        (_, 0) => format!("{sent} MiB copied, {left} MiB left"),
        (_, percent) => format!("{sent} MiB copied, {left} MiB left, vCPUs slowed by {percent}%"),
    }
}

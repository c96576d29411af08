//! Live migration: the two ends of the stream that moves a VM. `docs/migration-protocol.md` has the
//! protocol, and `control/migration` takes its steps in order.

mod config;
mod connection;
mod fingerprint;
mod source;
mod target;
mod throttle;
mod wire;

pub use connection::{Connection, Endpoint};
pub use fingerprint::SharedImages;
pub use source::{SavedVm, Source, StartError};
pub use target::{ReceivedVm, Target};

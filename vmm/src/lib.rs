//! Builds a VM on KVM and runs it.
//!
//! The thread that calls [`Control::run`] owns the machine. Every other thread goes through a
//! [`Handle`].

mod arch;
mod control;
mod error;
mod events;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod host;
mod irq;
mod machine;
mod memory;
mod plug;
pub mod seccomp;
mod snapshot;
mod sys;
mod threads;
mod vcpu;

pub use control::{Control, DeviceMetrics, Exit, Handle, Metrics, Options};
pub use devices::lock;
pub use devices::mmds::{Store as MmdsStore, StoreError as MmdsError};
pub use devices::platform::Channel;
pub use error::{Error, Result};
pub use events::Subscription;
pub use host::Host;
pub use snapshot::{SNAPSHOT_VERSION, snapshot_version};

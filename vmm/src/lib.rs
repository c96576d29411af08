//! Builds a VM on KVM and runs it.
//!
//! The thread that calls [`Control::run`] owns the machine. Every other thread goes through a
//! [`Handle`].

mod affinity;
mod arch;
mod control;
mod device_manager;
mod error;
mod events;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod host;
mod irq;
mod machine;
mod memory;
mod migration;
mod precopy;
mod progress;
pub mod seccomp;
mod snapshot;
mod state;
mod sys;
mod threads;
mod topology;
mod vcpu;

pub use control::{
    Control, DeviceMetrics, DiskMetrics, Exit, Handle, HoldGuard, JobResult, Metrics, Options,
};
pub use device_manager::{drive_id, filesystem_id, net_id, pmem_id};
pub use devices::event::Channel;
pub use devices::lock;
pub use devices::mmds::{Store as MmdsStore, StoreError as MmdsError};
pub use error::{Error, Result, kind_of};
pub use events::Subscription;
pub use host::HostResources;
pub use state::{VERSION as SNAPSHOT_VERSION, version as snapshot_version};

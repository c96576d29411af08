//! One virtio device on plain memory, with a driver in the same process.
//!
//! The device, its transport and its threads are the real ones. Only KVM is missing, so a device
//! starts in microseconds. Whatever goes wrong here panics.

pub mod catalog;
mod platform;
mod registers;
mod rig;
mod ring;
pub mod scsi;
mod step;
pub mod vsock;

pub use platform::TestPlatform;
pub use rig::{Recipe, Rig, Wiring, ram};
pub use ring::Part;
pub use step::{Address, Edit, Step, edit};

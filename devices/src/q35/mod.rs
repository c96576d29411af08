//! As much of Intel's Q35 chipset as OVMF needs. Only a machine that boots by UEFI has it.
//!
//! The operating system uses none of it: the ACPI tables point to the same devices as in any other
//! machine.

mod host_bridge;
mod lpc;

pub use host_bridge::{HostBridgeState, Q35HostBridge, Smram};
pub use lpc::{LpcBridge, LpcState};

//! A PC with as little legacy as Linux and SeaBIOS allow.

mod acpi;
mod board;
mod boot;
mod cmdline;
mod cpuid;
mod cpus;
mod entry;
mod firmware;
mod kernel;
mod layout;
mod mptable;
mod smbios;
mod vm;

pub use board::{Board, BoardState};
pub use boot::{Boot, Plan};
pub use cpus::{Cpus, VcpuState, explain_failure, supported_cpuid};
#[cfg(feature = "fuzzing")]
pub use kernel::load as load_kernel;
pub use layout::{Layout, PINS, mmio_place, pci_bar};
pub use vm::{VmState, pin_routes, set_up_vm};

/// The byte that makes a table's bytes add up to zero.
fn checksum(bytes: &[u8]) -> u8 {
    bytes
        .iter()
        .fold(0, |sum: u8, byte| sum.wrapping_sub(*byte))
}

//! A PC with as little legacy as Linux and the firmware allow.
//!
//! Nothing here knows the rest of the VMM. It is handed open files and plain descriptions.

mod acpi;
mod board;
mod boot;
mod clock;
mod cmdline;
mod cpu_model;
mod cpu_topology;
mod cpuid;
mod cpus;
mod description;
mod entry;
mod exit;
mod firmware;
mod kaslr;
mod kernel;
mod layout;
mod mptable;
mod msr;
mod payload;
mod smbios;
mod sys;
mod vm;

use devices::GuestRam;
use vm_memory::{Bytes, GuestAddress};

pub use board::{Board, BoardInputs};
pub use boot::{Boot, open_uefi_kernel, read_fw_cfg_files};
pub use clock::{Clocks, Tsc};
pub use cmdline::disables_io_apic;
pub use cpu_model::describe_host_cpu;
pub use cpus::{Cpus, VcpuState, supported_cpuid};
pub use description::{BootDrive, MachineDescription, PciDescription};
pub use exit::{ExitCounters, VcpuOutcome, run_vcpu};
pub use firmware::{KernelItems, open_variable_file};
#[cfg(feature = "fuzzing")]
pub use kernel::load as load_kernel;
pub use layout::{Layout, MemorySlots, PINS, Slot, intx_pin, mmio_slots, pci_bar};
pub use sys::{notify_paused, report_forbidden_calls};
pub use vm::{KvmState, ensure_smm, pin_routes, set_up_vm, tune_running_vm};

use crate::error::{Context, Result};

/// The architecture's number in ELF, which state files carry too.
pub const ELF_MACHINE: u16 = libc::EM_X86_64;

/// The byte that makes a table's bytes add up to zero.
fn checksum(bytes: &[u8]) -> u8 {
    bytes
        .iter()
        .fold(0, |sum: u8, byte| sum.wrapping_sub(*byte))
}

fn write(ram: &GuestRam, address: u64, bytes: &[u8]) -> Result<()> {
    ram.write_slice(bytes, GuestAddress(address))
        .context("guest memory is too small for the boot tables")
}

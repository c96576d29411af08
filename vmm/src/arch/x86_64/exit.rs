//! Runs a vCPU, and serves its exits.

use std::sync::atomic::{AtomicU64, Ordering};

use devices::bus::Buses;
use kvm_bindings::KVM_RUN_X86_SMM;
use kvm_ioctls::{VcpuExit, VcpuFd};

use super::cpuid;
use super::layout::KVM_PAGES;

/// Exits to the VMM: port reads and writes, then memory reads and writes.
pub type ExitCounters = [AtomicU64; 4];

/// Why a vCPU has stopped running the guest.
pub enum VcpuOutcome {
    /// A signal came. KVM finishes a pending exit first, so none is left half done.
    Interrupted,
    Reset,
    Failed(String),
}

pub fn run_vcpu(
    vcpu: &mut VcpuFd,
    buses: &Buses,
    exits: &ExitCounters,
    has_smm: bool,
) -> VcpuOutcome {
    let count = |kind: usize| exits[kind].fetch_add(1, Ordering::Relaxed);
    let failure = loop {
        match vcpu.run() {
            Ok(VcpuExit::IoIn(port, data)) => {
                count(0);
                buses.ports.read(port.into(), data);
            }
            Ok(VcpuExit::IoOut(port, data)) => {
                count(1);
                buses.ports.write(port.into(), data);
            }
            Ok(VcpuExit::MmioRead(address, data)) => {
                count(2);
                buses.memory.read(address, data);
            }
            // Only the flash lies this high, and it takes one byte at a time.
            Ok(VcpuExit::MmioWrite(address, &[byte]))
                if has_smm && (KVM_PAGES.end..1 << 32).contains(&address) =>
            {
                count(3);
                if u32::from(vcpu.get_kvm_run().flags) & KVM_RUN_X86_SMM != 0 {
                    buses.smm_memory.write(address, &[byte]);
                }
            }
            Ok(VcpuExit::MmioWrite(address, data)) => {
                count(3);
                buses.memory.write(address, data);
            }
            // The guest has had no chance to say so, and it would look like any other reboot.
            Ok(VcpuExit::Shutdown) => {
                log::warn!("a vCPU has had a triple fault, which resets the machine");
                return VcpuOutcome::Reset;
            }
            Ok(exit) => break format!("{exit:?}"),
            Err(error) if error.errno() == libc::EINTR => return VcpuOutcome::Interrupted,
            Err(error) if error.errno() == libc::EAGAIN => {}
            Err(error) => break error.to_string(),
        }
    };
    VcpuOutcome::Failed(explain_failure(vcpu, &failure))
}

fn explain_failure(vcpu: &VcpuFd, exit: &str) -> String {
    let address = vcpu.get_regs().map_or(0, |regs| regs.rip);
    let what = format!("KVM cannot run the guest's code at {address:#x} ({exit})");
    if cpuid::host_has_virtualization() {
        return what;
    }
    format!(
        "{what}. This processor has neither VT-x nor AMD-V, so its KVM is PVM, which runs only \
         kernels built for it. Use a machine with hardware virtualization, or turn on nested \
         virtualization for this one"
    )
}

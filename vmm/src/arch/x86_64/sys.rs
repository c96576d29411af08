//! The `unsafe` code that is particular to x86, behind safe interfaces.
#![allow(unsafe_code)]

use std::io::{self, Write};

use kvm_bindings::{kvm_reinject_control, kvm_xsave};
use kvm_ioctls::{VcpuFd, VmFd};
use libc::{c_int, c_void, siginfo_t};
use vmm_sys_util::ioctl::{ioctl_with_ref, ioctl_with_val};
use vmm_sys_util::signal::register_signal_handler;

pub fn set_xsave(vcpu: &VcpuFd, state: &kvm_xsave) -> Result<(), kvm_ioctls::Error> {
    // SAFETY: KVM reads past the struct only for features that a process must ask for, as we do not.
    unsafe { vcpu.set_xsave(state) }
}

/// Has KVM drop the timer ticks that the guest misses, instead of delivering them late.
pub fn disable_pit_reinjection(vm: &VmFd) -> io::Result<()> {
    const KVM_REINJECT_CONTROL: u64 = 0xae71;
    // SAFETY: The kernel reads one `kvm_reinject_control`.
    match unsafe { ioctl_with_ref(vm, KVM_REINJECT_CONTROL, &kvm_reinject_control::default()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Sets the TSC frequency with which the VM's vCPUs are created.
pub fn set_default_tsc_khz(vm: &VmFd, khz: u32) -> io::Result<()> {
    const KVM_SET_TSC_KHZ: u64 = 0xaea2;
    // SAFETY: The argument is a number, and no pointer.
    match unsafe { ioctl_with_val(vm, KVM_SET_TSC_KHZ, khz.into()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Tells the guest's watchdog why time has passed. A guest without kvmclock cannot be told.
pub fn notify_paused(vcpu: &VcpuFd) {
    let _ = vcpu.kvmclock_ctrl();
}

/// Makes a forbidden system call end the process with a message and its own status.
pub fn report_forbidden_calls() -> io::Result<()> {
    extern "C" fn on_forbidden(_: c_int, info: *mut siginfo_t, context: *mut c_void) {
        // SAFETY: The kernel passes both. For SIGSYS the call's number is the seventh `int`.
        let (call, argument) = unsafe {
            let registers = &(*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs;
            (
                info.cast::<c_int>().add(6).read(),
                registers[libc::REG_RSI as usize],
            )
        };
        let mut line = io::Cursor::new([0; 128]);
        let _ = writeln!(
            line,
            "husk-vmm: forbidden system call {call} (second argument {argument:#x})"
        );
        let _ = rustix::io::write(
            rustix::stdio::stderr(),
            &line.get_ref()[..line.position() as usize],
        );
        // SAFETY: It is safe to call from a signal handler.
        unsafe { libc::_exit(spec::ExitReason::ForbiddenSystemCall.status().into()) }
    }
    Ok(register_signal_handler(libc::SIGSYS, on_forbidden)?)
}

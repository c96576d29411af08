//! All of this crate's `unsafe`, behind safe interfaces.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering};

use devices::irq::Bell;
use kvm_bindings::{kvm_userspace_memory_region, kvm_xsave};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use libc::{c_int, c_void, siginfo_t};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use vmm_sys_util::signal::{SIGRTMIN, register_signal_handler};

use crate::memory::Mapping;

fn checked(result: libc::c_long) -> io::Result<c_int> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result as c_int)
    }
}

pub fn kvm_from(device: File) -> Kvm {
    // SAFETY: The descriptor is open, and its ownership passes on.
    unsafe { Kvm::from_raw_fd(device.into_raw_fd()) }
}

/// Shows `len` bytes from `offset` of `mapping` to the guest. A length of zero removes the slot.
///
/// The caller keeps the mapping for as long as a vCPU can run.
pub fn set_slot(
    vm: &VmFd,
    slot: u32,
    flags: u32,
    guest: u64,
    mapping: &Mapping,
    offset: u64,
    len: u64,
) -> io::Result<()> {
    assert!(offset + len <= mapping.size() as u64);
    let userspace_addr = mapping.as_ptr() as u64 + offset;
    let region = kvm_userspace_memory_region {
        slot,
        flags,
        guest_phys_addr: guest,
        memory_size: len,
        userspace_addr,
    };
    // SAFETY: The range lies in a mapping that holds guest memory and nothing else.
    Ok(unsafe { vm.set_user_memory_region(region) }?)
}

pub fn advise_huge_pages(mapping: &Mapping) -> io::Result<()> {
    // SAFETY: This advice changes no contents.
    Ok(unsafe {
        rustix::mm::madvise(
            mapping.as_ptr().cast(),
            mapping.size(),
            Advice::LinuxHugepage,
        )
    }?)
}

/// Lays the first `len` bytes of `file` over the start of `mapping`.
pub fn map_file_over(mapping: &Mapping, file: &File, len: usize) -> io::Result<()> {
    assert!(len <= mapping.size());
    let protection = ProtFlags::from_bits_retain(mapping.prot() as u32);
    let flags = MapFlags::SHARED | MapFlags::FIXED;
    // SAFETY: Only pages of the mapping are replaced, and nothing refers to their contents.
    unsafe { rustix::mm::mmap(mapping.as_ptr().cast(), len, protection, flags, file, 0) }?;
    Ok(())
}

pub fn set_xsave(vcpu: &VcpuFd, state: &kvm_xsave) -> Result<(), kvm_ioctls::Error> {
    // SAFETY: KVM reads past the struct only for features that a process must ask for, as we do not.
    unsafe { vcpu.set_xsave(state) }
}

/// A userfaultfd that also hears of pages that the balloon frees.
pub fn userfaultfd(device: Option<File>) -> io::Result<OwnedFd> {
    const IOC_NEW: u64 = 0xaa00;
    const API: u64 = 0xc018_aa3f;
    const EVENT_REMOVE: u64 = 1 << 3;
    let flags = libc::O_CLOEXEC | libc::O_NONBLOCK;
    let mut handshake = [0xaa, EVENT_REMOVE, 0];
    // SAFETY: The first call takes plain values and returns a new descriptor. The second reads and
    // writes the three words of a `uffdio_api`.
    unsafe {
        let faults = OwnedFd::from_raw_fd(checked(match device {
            Some(device) => libc::ioctl(device.as_raw_fd(), IOC_NEW, flags).into(),
            None => libc::syscall(libc::SYS_userfaultfd, flags),
        })?);
        checked(libc::ioctl(faults.as_raw_fd(), API, &mut handshake).into())?;
        Ok(faults)
    }
}

/// Leaves the missing pages of `mapping` to whoever reads `faults`.
pub fn register_missing_pages(faults: &OwnedFd, mapping: &Mapping) -> io::Result<()> {
    const REGISTER: u64 = 0xc020_aa00;
    const MODE_MISSING: u64 = 1;
    let mut request = [
        mapping.as_ptr() as u64,
        mapping.size() as u64,
        MODE_MISSING,
        0,
    ];
    // SAFETY: The kernel reads and writes the four words of a `uffdio_register`.
    checked(unsafe { libc::ioctl(faults.as_raw_fd(), REGISTER, &mut request) }.into()).map(drop)
}

thread_local! {
    static IMMEDIATE_EXIT: Cell<*mut u8> = const { Cell::new(ptr::null_mut()) };
}

/// Runs `body`, during which `kick` makes the vCPU's current or next `KVM_RUN` return `EINTR`.
pub fn with_kicks(mut vcpu: VcpuFd, body: impl FnOnce(&mut VcpuFd)) {
    IMMEDIATE_EXIT.set(&raw mut vcpu.get_kvm_run().immediate_exit);
    body(&mut vcpu);
    IMMEDIATE_EXIT.set(ptr::null_mut());
}

/// Does nothing if the thread has ended.
pub fn kick(thread: rustix::thread::Pid) {
    // SAFETY: The call takes plain values, and reaches only this process.
    unsafe {
        libc::syscall(
            libc::SYS_tgkill,
            libc::getpid(),
            thread.as_raw_pid(),
            SIGRTMIN(),
        )
    };
}

static STOP_SIGNAL: AtomicI32 = AtomicI32::new(0);
static STOP_BELL: OnceLock<Bell> = OnceLock::new();

/// Prepares for `kick`, and has the signals that ask a process to end ring `bell`.
pub fn handle_signals(bell: Bell) -> io::Result<()> {
    extern "C" fn on_kick(_: c_int, _: *mut siginfo_t, _: *mut c_void) {
        let flag = IMMEDIATE_EXIT.get();
        if !flag.is_null() {
            // SAFETY: `with_kicks` keeps the pointer set only while the vCPU's page is mapped.
            unsafe { flag.write_volatile(1) };
        }
    }
    extern "C" fn on_stop(signal: c_int, _: *mut siginfo_t, _: *mut c_void) {
        STOP_SIGNAL.store(signal, Ordering::SeqCst);
        STOP_BELL.get().into_iter().for_each(Bell::ring);
    }
    extern "C" fn on_file_too_large(_: c_int, _: *mut siginfo_t, _: *mut c_void) {}

    STOP_BELL.get_or_init(|| bell);
    register_signal_handler(SIGRTMIN(), on_kick)?;
    // The write then fails, and is dealt with as a full disk is.
    register_signal_handler(libc::SIGXFSZ, on_file_too_large)?;
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
        register_signal_handler(signal, on_stop)?;
    }
    Ok(())
}

pub fn stop_signal() -> Option<c_int> {
    Some(STOP_SIGNAL.load(Ordering::SeqCst)).filter(|signal| *signal != 0)
}

/// Ends the process as `signal` would have. It returns only in the init of a PID namespace.
pub fn die_by(signal: c_int) {
    // SAFETY: Both calls take plain values.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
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

//! The `unsafe` code that any architecture needs, behind safe interfaces.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering};

use devices::dirty::RegionBitmap;
use devices::irq::EventNotifier;
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use libc::{c_int, c_void, siginfo_t};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{FileOffset, MmapRegion};
use vmm_sys_util::signal::{SIGRTMIN, register_signal_handler};

pub const PAGE: usize = 4096;
pub const HUGE_PAGE: usize = 2 << 20;

/// A region of guest memory as the VMM has mapped it.
pub type Mapping = MmapRegion<Option<RegionBitmap>>;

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

/// Addresses that are set aside for a [`Mapping`], which does not unmap itself. Dropping this does.
pub struct Reservation(Range<usize>);

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: By the rule of `map_aligned`, nothing refers to the range any more.
        let _ = unsafe { rustix::mm::munmap(self.0.start as *mut c_void, self.0.len()) };
    }
}

/// Maps `len` bytes on the boundary of a huge page, without which KVM cannot give the guest any. Linux
/// aligns only some mappings by itself, and none before 6.7.
///
/// The reservation must outlive the mapping.
pub fn map_aligned(
    len: usize,
    alignment: usize,
    flags: c_int,
    file: Option<FileOffset>,
    bitmap: Option<RegionBitmap>,
) -> io::Result<(Mapping, Reservation)> {
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    let (fd, offset) =
        (file.as_ref()).map_or((-1, 0), |file| (file.file().as_raw_fd(), file.start()));
    let (room, unbacked) = (
        len.next_multiple_of(alignment) + alignment,
        MapFlags::PRIVATE | MapFlags::NORESERVE,
    );
    // SAFETY: The first call takes addresses that nothing uses, and the second replaces only those.
    // The builder is given the range that was just mapped.
    unsafe {
        let base = rustix::mm::mmap_anonymous(ptr::null_mut(), room, ProtFlags::empty(), unbacked)?;
        let reservation = Reservation(base as usize..base as usize + room);
        let start = base.map_addr(|address| address.next_multiple_of(alignment));
        if libc::mmap(
            start,
            len,
            protection,
            flags | libc::MAP_FIXED,
            fd,
            offset as i64,
        ) != start
        {
            return Err(io::Error::last_os_error());
        }
        let mut builder = MmapRegionBuilder::new_with_bitmap(len, bitmap)
            .with_mmap_prot(protection)
            .with_mmap_flags(flags)
            .with_raw_mmap_pointer(start.cast());
        if let Some(file) = file {
            builder = builder.with_file_offset(file);
        }
        Ok((builder.build().map_err(io::Error::other)?, reservation))
    }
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

/// Puts fresh private pages of zeroes in the place of `range` of `mapping`.
pub fn map_zeroes_over(mapping: &Mapping, range: Range<usize>, advice: Advice) -> io::Result<()> {
    assert!(range.start <= range.end && range.end <= mapping.size());
    let start = mapping.as_ptr().wrapping_add(range.start).cast();
    let protection = ProtFlags::from_bits_retain(mapping.prot() as u32);
    let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
    // SAFETY: Only pages of the mapping are replaced, and nothing refers to their contents.
    unsafe {
        rustix::mm::mmap_anonymous(start, range.len(), protection, flags)?;
        // A kernel without transparent huge pages refuses advice about them.
        let _ = rustix::mm::madvise(start, range.len(), advice);
    }
    Ok(())
}

/// Sets the low bit of one of `flags` for each page from `offset` on that is in host memory.
pub fn resident_pages(mapping: &Mapping, offset: usize, flags: &mut [u8]) -> io::Result<()> {
    let len = flags.len() * PAGE;
    assert!(offset + len <= mapping.size());
    let start = mapping.as_ptr().wrapping_add(offset).cast();
    // SAFETY: The kernel writes one byte for each page of the range, and reads none of them.
    checked(unsafe { libc::mincore(start, len, flags.as_mut_ptr()) }.into()).map(drop)
}

/// The processor time that a thread of this process has used.
pub fn thread_time(thread: rustix::thread::Pid) -> io::Result<std::time::Duration> {
    // This is how the kernel numbers the clock of one thread, as `pthread_getcpuclockid` does.
    const PER_THREAD_SCHEDULER_CLOCK: i32 = 6;
    let clock = !thread.as_raw_pid() << 3 | PER_THREAD_SCHEDULER_CLOCK;
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: The kernel writes one `timespec`.
    checked(unsafe { libc::clock_gettime(clock, &mut time) }.into())?;
    Ok(std::time::Duration::new(
        time.tv_sec as u64,
        time.tv_nsec as u32,
    ))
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
static STOP_NOTIFIER: OnceLock<EventNotifier> = OnceLock::new();

/// Prepares for `kick`, and has the signals that ask a process to end wake `notifier`.
pub fn handle_signals(notifier: EventNotifier) -> io::Result<()> {
    extern "C" fn on_kick(_: c_int, _: *mut siginfo_t, _: *mut c_void) {
        let flag = IMMEDIATE_EXIT.get();
        if !flag.is_null() {
            // SAFETY: `with_kicks` keeps the pointer set only while the vCPU's page is mapped.
            unsafe { flag.write_volatile(1) };
        }
    }
    extern "C" fn on_stop(signal: c_int, _: *mut siginfo_t, _: *mut c_void) {
        STOP_SIGNAL.store(signal, Ordering::SeqCst);
        if let Some(notifier) = STOP_NOTIFIER.get() {
            notifier.signal();
        }
    }
    extern "C" fn on_file_too_large(_: c_int, _: *mut siginfo_t, _: *mut c_void) {}

    STOP_NOTIFIER.get_or_init(|| notifier);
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

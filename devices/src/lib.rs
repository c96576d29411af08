//! The devices of a VM.
//!
//! Nothing here touches KVM or opens a path. A device is given open files, and reaches the rest of
//! the VMM through the traits in [`irq`] and [`platform`], so it can be tested on heap memory.
//!
//! The guest is hostile. No value of its choosing may cause a panic, size an allocation, or make a
//! vCPU wait for a reader on the host.

mod backlog;
pub mod bus;
pub mod disk;
pub mod irq;
pub mod legacy;
pub mod mmds;
pub mod pci;
pub mod platform;
mod rate;
mod sys;
pub mod virtio;

use std::sync::{Mutex, MutexGuard};

pub use sys::{Buffers, attach_tap};

/// Guest memory. The bitmap, if there is one, records the pages that devices write.
pub type GuestRam = vm_memory::GuestMemoryMmap<Option<vm_memory::bitmap::AtomicBitmap>>;

/// Locks a mutex that cannot be poisoned, since a panic ends the process.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

/// Fills `buffer` from the host's random number generator.
pub fn fill_random(mut buffer: &mut [u8]) -> std::io::Result<()> {
    while !buffer.is_empty() {
        let flags = rustix::rand::GetRandomFlags::empty();
        let filled = rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut *buffer, flags))?;
        buffer = &mut buffer[filled..];
    }
    Ok(())
}

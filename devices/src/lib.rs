//! The devices of a VM.
//!
//! Nothing here touches KVM or opens a path. A device is given open files, and reaches the rest of
//! the VMM through the traits in [`irq`] and [`event`], so it can be tested on heap memory.
//!
//! The guest is hostile. No value of its choosing may cause a panic, size an allocation, or make a
//! vCPU wait for a reader on the host.

pub mod acpi;
mod backlog;
pub mod bus;
pub mod device;
pub mod dirty;
pub mod disk;
pub mod display;
pub mod event;
pub mod flash;
mod flush;
pub mod irq;
pub mod legacy;
pub mod mmds;
pub mod pci;
pub mod q35;
mod rate;
mod scsi;
pub mod state;
mod sys;
pub mod thread;
pub mod virtio;
pub mod watchdog;

use std::sync::{Mutex, MutexGuard};

pub use sys::{Buffers, attach_tap};

/// Guest memory. The bitmap, if there is one, records the pages that devices write.
pub type GuestRam = vm_memory::GuestMemoryMmap<Option<dirty::RegionBitmap>>;

/// Shows a range of guest memory to the vCPUs, or hides it, by adding or removing its slot in KVM.
pub type SetVisible = Box<dyn Fn(bool) + Send + Sync>;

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

/// Memory for a test, from address 0.
#[cfg(test)]
fn test_ram(len: usize) -> std::sync::Arc<GuestRam> {
    let mapping = vm_memory::mmap::MmapRegionBuilder::new_with_bitmap(len, None)
        .with_mmap_prot(libc::PROT_READ | libc::PROT_WRITE);
    let region =
        vm_memory::GuestRegionMmap::new(mapping.build().unwrap(), vm_memory::GuestAddress(0));
    GuestRam::from_regions(vec![region.unwrap()])
        .unwrap()
        .into()
}

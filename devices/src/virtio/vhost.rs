//! Handing queues to a vhost back end, and taking them back.

use std::sync::atomic::Ordering;

use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_queue::QueueT;
use vm_memory::bitmap::Bitmap;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::{Fault, Virtqueue};
use crate::GuestRam;
use crate::irq::Bell;

/// How a back end wants to be told where a ring is.
#[derive(Clone, Copy)]
pub enum Addresses {
    Guest,
    Host,
}

pub fn share_memory(backend: &impl VhostBackend, ram: &GuestRam) -> Result<(), Fault> {
    let describe = |region: &vm_memory::GuestRegionMmap<_>| VhostUserMemoryRegionInfo {
        guest_phys_addr: region.start_addr().0,
        memory_size: region.len(),
        userspace_addr: region.as_ptr() as u64,
        mmap_offset: region.file_offset().map_or(0, |file| file.start()),
        mmap_handle: region
            .file_offset()
            .map_or(-1, |file| std::os::fd::AsRawFd::as_raw_fd(file.file())),
    };
    backend.set_mem_table(&ram.iter().map(describe).collect::<Vec<_>>())?;
    Ok(())
}

/// Kick the queue once the back end runs it, as requests may be waiting from before a pause.
pub fn hand_over(
    backend: &impl VhostBackend,
    index: usize,
    queue: &Virtqueue,
    addresses: Addresses,
) -> Result<(), Fault> {
    let ring = &queue.ring;
    let address = |guest: u64| match addresses {
        Addresses::Guest => Ok(guest),
        Addresses::Host => queue
            .ram
            .get_host_address(GuestAddress(guest))
            .map(|host| host as u64),
    };
    let layout = VringConfigData {
        queue_max_size: ring.max_size(),
        queue_size: ring.size(),
        flags: 0,
        desc_table_addr: address(ring.desc_table())?,
        used_ring_addr: address(ring.used_ring())?,
        avail_ring_addr: address(ring.avail_ring())?,
        log_addr: None,
    };
    backend.set_vring_num(index, ring.size())?;
    backend.set_vring_addr(index, &layout)?;
    backend.set_vring_base(index, ring.next_avail())?;
    // A driver that polls has no vector, but the back end still needs a bell to ring.
    let call = queue.direct_bell().map_or_else(Bell::new, Ok)?;
    backend.set_vring_call(index, call.event())?;
    Ok(backend.set_vring_kick(index, queue.kick.event())?)
}

pub fn take_back(
    backend: &impl VhostBackend,
    index: usize,
    queue: &mut Virtqueue,
) -> Result<(), Fault> {
    queue
        .ring
        .set_next_avail(backend.get_vring_base(index)? as u16);
    let used = queue.ring.used_idx(&*queue.ram, Ordering::Acquire)?;
    queue.ring.set_next_used(used.0);
    // The back end keeps no log of what it wrote.
    queue
        .ram
        .iter()
        .for_each(|region| region.bitmap().mark_dirty(0, region.len() as usize));
    Ok(())
}

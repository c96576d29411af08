//! Handing queues to a vhost back end, and taking them back.

use std::sync::atomic::Ordering;

use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_queue::QueueT;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::{DeviceError, Virtqueue};
use crate::GuestRam;

/// Has the back end log its writes to the used ring too.
const VHOST_VRING_F_LOG: u32 = 1;

/// How a back end wants to be told where a ring is.
#[derive(Clone, Copy)]
pub enum Addresses {
    Guest,
    Host,
}

pub fn share_memory(backend: &impl VhostBackend, ram: &GuestRam) -> Result<(), DeviceError> {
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
pub fn start_vring(
    backend: &impl VhostBackend,
    index: usize,
    queue: &mut Virtqueue,
    addresses: Addresses,
    is_logged: bool,
) -> Result<(), DeviceError> {
    let call = queue.call_eventfd()?;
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
        flags: if is_logged { VHOST_VRING_F_LOG } else { 0 },
        desc_table_addr: address(ring.desc_table())?,
        used_ring_addr: address(ring.used_ring())?,
        avail_ring_addr: address(ring.avail_ring())?,
        log_addr: is_logged.then(|| ring.used_ring()),
    };
    backend.set_vring_num(index, ring.size())?;
    backend.set_vring_addr(index, &layout)?;
    backend.set_vring_base(index, ring.next_avail())?;
    backend.set_vring_call(index, call.eventfd())?;
    Ok(backend.set_vring_kick(index, queue.kick.eventfd())?)
}

pub fn stop_vring(
    backend: &impl VhostBackend,
    index: usize,
    queue: &mut Virtqueue,
) -> Result<(), DeviceError> {
    queue
        .ring
        .set_next_avail(backend.get_vring_base(index)? as u16);
    let used = queue.ring.used_idx(&*queue.ram, Ordering::Acquire)?;
    queue.ring.set_next_used(used.0);
    Ok(())
}

//! A virtqueue with no safeguards: fast enough to measure a VMM, and free to break every rule.

use alloc::vec::Vec;
use core::sync::atomic::{Ordering, fence};

use virtio_drivers::transport::{DeviceStatus, DeviceType, Transport as _};
use virtio_drivers::{BufferDirection, Hal, PAGE_SIZE};

use crate::machine::{Machine, Transport};
use crate::sys::{Physical, peek, poke};

pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const INDIRECT: u16 = 4;

const VERSION_1: u64 = 1 << 32;
const EVENT_IDX: u64 = 1 << 29;
const BLOCK_FLUSH: u64 = 1 << 9;

/// Zeroed memory that is never given back.
pub fn allocate(len: usize) -> u64 {
    Physical::dma_alloc(len.div_ceil(PAGE_SIZE), BufferDirection::Both).0
}

/// A started virtio device whose rings the caller drives by itself.
pub struct Device {
    pub transport: Transport,
    pub rings: Vec<Ring>,
}

impl Device {
    /// Starts the first device of a kind, with its first `queues` queues.
    pub fn start(machine: &Machine, kind: DeviceType, queues: u16) -> Self {
        let mut transport = machine.open(kind, 0);
        let mut status = DeviceStatus::ACKNOWLEDGE | DeviceStatus::DRIVER;
        transport.set_status(DeviceStatus::empty());
        transport.set_status(DeviceStatus::ACKNOWLEDGE);
        transport.set_status(status);
        // Without it, a disk must make every write durable.
        let own = if kind == DeviceType::Block {
            BLOCK_FLUSH
        } else {
            0
        };
        let features = transport.read_device_features() & (VERSION_1 | EVENT_IDX | own);
        transport.write_driver_features(features);
        status |= DeviceStatus::FEATURES_OK;
        transport.set_status(status);
        let rings = (0..queues)
            .map(|index| Ring::new(&mut transport, index, features & EVENT_IDX != 0))
            .collect();
        transport.set_status(status | DeviceStatus::DRIVER_OK);
        Self { transport, rings }
    }

    /// Shows the device what was offered on a queue, and kicks it if it wants that.
    pub fn publish(&mut self, queue: usize) {
        let ring = &mut self.rings[queue];
        let (old, new) = (
            core::mem::replace(&mut ring.published, ring.offered),
            ring.offered,
        );
        if old == new {
            return;
        }
        poke(ring.available + 2, new);
        fence(Ordering::SeqCst);
        let wanted = match ring.event_index {
            true => {
                let event: u16 = peek(ring.used + 4 + 8 * u64::from(ring.size));
                new.wrapping_sub(event).wrapping_sub(1) < new.wrapping_sub(old)
            }
            false => peek::<u16>(ring.used) & 1 == 0,
        };
        if wanted {
            self.transport.notify(queue as u16);
        }
    }

    pub fn needs_reset(&self) -> bool {
        self.transport
            .get_status()
            .contains(DeviceStatus::DEVICE_NEEDS_RESET)
    }
}

/// The driver's side of one split virtqueue.
pub struct Ring {
    pub size: u16,
    pub descriptors: u64,
    available: u64,
    used: u64,
    event_index: bool,
    pub offered: u16,
    published: u16,
    pub taken: u16,
}

impl Ring {
    fn new(transport: &mut Transport, index: u16, event_index: bool) -> Self {
        let size = transport.max_queue_size(index).min(256);
        let [descriptors, available, used] = [(); 3].map(|()| allocate(PAGE_SIZE));
        // This guest polls, so it asks for no interrupts.
        poke(available, 1_u16);
        transport.queue_set(index, size, descriptors, available, used);
        Self {
            size: size as u16,
            descriptors,
            available,
            used,
            event_index,
            offered: 0,
            published: 0,
            taken: 0,
        }
    }

    /// With `NEXT`, the descriptor leads to the one after it.
    pub fn describe(&self, index: u16, address: u64, len: usize, flags: u16) {
        let descriptor = self.descriptors + 16 * u64::from(index);
        poke(descriptor, address);
        poke(
            descriptor + 8,
            len as u64 | u64::from(flags) << 32 | u64::from(index + 1) << 48,
        );
    }

    pub fn offer(&mut self, head: u16) {
        poke(
            self.available + 4 + 2 * u64::from(self.offered % self.size),
            head,
        );
        self.offered = self.offered.wrapping_add(1);
    }

    /// The head and length of the next used chain.
    pub fn take(&mut self) -> Option<(u16, usize)> {
        (peek::<u16>(self.used + 2) != self.taken).then(|| {
            let element: u64 = peek(self.used + 4 + 8 * u64::from(self.taken % self.size));
            self.taken = self.taken.wrapping_add(1);
            (element as u16, (element >> 32) as usize)
        })
    }
}

pub fn write_bytes(address: u64, bytes: &[u8]) {
    (address..)
        .zip(bytes)
        .for_each(|(address, byte)| poke(address, *byte));
}

/// The header of a packet on a vsock stream from the guest's `port` to the host's.
pub struct VsockPacket {
    pub guest_cid: u64,
    pub ports: (u32, u32),
    pub op: u16,
    pub len: usize,
    pub window: u32,
    pub forwarded: u32,
}

impl VsockPacket {
    pub const LEN: usize = 44;
    pub const REQUEST: u16 = 1;
    pub const RESET: u16 = 3;
    pub const DATA: u16 = 5;
    pub const CREDIT_UPDATE: u16 = 6;
    pub const CREDIT_REQUEST: u16 = 7;

    pub fn write(&self, address: u64) {
        let kind_and_op = 1 | u32::from(self.op) << 16;
        let words = [
            self.ports.0,
            self.ports.1,
            self.len as u32,
            kind_and_op,
            0,
            self.window,
            self.forwarded,
        ];
        poke(address, self.guest_cid);
        poke(address + 8, 2_u64);
        (address + 16..)
            .step_by(4)
            .zip(words)
            .for_each(|(address, word)| poke(address, word));
    }
}

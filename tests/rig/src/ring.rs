//! The driver's side of a split virtqueue.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use devices::GuestRam;
use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE, VRING_USED_F_NO_NOTIFY};
use vm_memory::{Bytes, GuestAddress};

pub const SIZE: u16 = 32;
pub const MAX_QUEUES: u64 = 8;
/// All the rings lie below this address.
pub const RINGS_END: u64 = MAX_QUEUES * STRIDE;
pub const RAM_LEN: u64 = RINGS_END + MAX_QUEUES * SIZE as u64 * BUFFER_LEN;

const STRIDE: u64 = 0x800;
/// Each descriptor has a buffer of its own.
const BUFFER_LEN: u64 = 128 << 10;

/// One descriptor of a request: bytes for the device, or room for its answer.
#[derive(Clone, Copy, Debug)]
pub enum Part<'a> {
    Readable(&'a [u8]),
    Writable(usize),
}

/// The driver's side of one split virtqueue, which checks what the device puts in it.
pub struct Ring {
    ram: Arc<GuestRam>,
    queue: u64,
    has_event_index: bool,
    free: Vec<u16>,
    /// By head: each descriptor, and the room that it gave the device.
    in_flight: BTreeMap<u16, Vec<(u16, usize)>>,
    next_available: u16,
    next_used: u16,
}

impl Ring {
    pub fn new(ram: Arc<GuestRam>, queue: u64, has_event_index: bool) -> Self {
        ram.write_slice(&[0; STRIDE as usize], GuestAddress(queue * STRIDE))
            .unwrap();
        Self {
            ram,
            queue,
            has_event_index,
            free: (0..SIZE).collect(),
            in_flight: BTreeMap::new(),
            next_available: 0,
            next_used: 0,
        }
    }

    /// Of the descriptors, the available ring and the used ring.
    pub fn addresses(&self) -> [u64; 3] {
        [0, 0x200, 0x300].map(|offset| self.queue * STRIDE + offset)
    }

    fn buffer(&self, descriptor: u16) -> GuestAddress {
        GuestAddress(
            RINGS_END + (self.queue * u64::from(SIZE) + u64::from(descriptor)) * BUFFER_LEN,
        )
    }

    /// Builds a chain and returns its head, if there are descriptors enough.
    pub fn chain(&mut self, parts: &[Part<'_>]) -> Option<u16> {
        let first = self.free.len().checked_sub(parts.len())?;
        let descriptors = self.free.split_off(first);
        let mut rooms = Vec::new();
        for (position, (part, &index)) in parts.iter().zip(&descriptors).enumerate() {
            let (len, room, flags) = match *part {
                Part::Readable(bytes) => {
                    self.ram.write_slice(bytes, self.buffer(index)).unwrap();
                    (bytes.len(), 0, 0)
                }
                Part::Writable(len) => (len, len, VRING_DESC_F_WRITE),
            };
            let next = descriptors.get(position + 1).copied();
            let flags = flags | next.map_or(0, |_| VRING_DESC_F_NEXT);
            let address = self.buffer(index).0;
            self.describe(index, address, len as u32, flags as u16, next.unwrap_or(0));
            rooms.push((index, room));
        }
        let head = *descriptors.first()?;
        self.in_flight.insert(head, rooms);
        Some(head)
    }

    pub fn describe(&self, index: u16, address: u64, len: u32, flags: u16, next: u16) {
        let rest = u64::from(len) | u64::from(flags) << 32 | u64::from(next) << 48;
        let place = self.addresses()[0] + 16 * u64::from(index % SIZE);
        self.ram
            .write_obj([address, rest], GuestAddress(place))
            .unwrap();
    }

    /// Makes `head` available, and says whether the device wants a kick for it.
    pub fn announce(&mut self, head: u16) -> bool {
        let [_, available, used] = self.addresses();
        let position = self.next_available;
        self.next_available = position.wrapping_add(1);
        self.store(available + 4 + 2 * u64::from(position % SIZE), head);
        self.store(available + 2, self.next_available);
        fence(Ordering::SeqCst);
        if self.has_event_index {
            self.load(used + 4 + 8 * u64::from(SIZE)) == position
        } else {
            u32::from(self.load(used)) & VRING_USED_F_NO_NOTIFY == 0
        }
    }

    /// What the device wrote into the next chain that it has used, or how it broke the rules.
    pub fn take(&mut self) -> Option<Result<Vec<u8>, &'static str>> {
        let used = self.addresses()[2];
        if self.load(used + 2) == self.next_used {
            return None;
        }
        let element = GuestAddress(used + 4 + 8 * u64::from(self.next_used % SIZE));
        self.next_used = self.next_used.wrapping_add(1);
        let [head, len]: [u32; 2] = self.ram.read_obj(element).unwrap();
        let Some(chain) = self.in_flight.remove(&(head as u16)) else {
            return Some(Err("it used a chain that it did not have"));
        };
        let mut written = Vec::new();
        for (index, room) in chain {
            let mut piece = vec![0; room.min(len as usize - written.len())];
            self.ram.read_slice(&mut piece, self.buffer(index)).unwrap();
            written.extend(piece);
            self.free.push(index);
        }
        let fits = written.len() == len as usize;
        Some(fits.then_some(written).ok_or("it wrote more than fits"))
    }

    fn load(&self, address: u64) -> u16 {
        self.ram
            .load(GuestAddress(address), Ordering::Acquire)
            .unwrap()
    }

    fn store(&self, address: u64, value: u16) {
        self.ram
            .store(value, GuestAddress(address), Ordering::Release)
            .unwrap();
    }
}

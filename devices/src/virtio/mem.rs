//! virtio-mem: a range of memory that the guest plugs and unplugs in blocks, as the host asks.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_MEM;
use vm_memory::GuestAddress;
use zerocopy::{FromBytes, IntoBytes};

use super::poller::Poller;
use super::worker::{Backend, Worker};
use super::{DeviceCapabilities, DeviceContext, DeviceError, VirtioDevice, Virtqueue};
use crate::state::{State, Versioned};
use crate::thread::ThreadRole;
use crate::{GuestRam, sys};

const F_UNPLUGGED_INACCESSIBLE: u64 = 1 << 1;

const PLUG: u16 = 0;
const UNPLUG: u16 = 1;
const UNPLUG_ALL: u16 = 2;
const STATE: u16 = 3;

const ACK: u16 = 0;
const NACK: u16 = 1;
const ERROR: u16 = 3;

const PLUGGED: u16 = 0;
const UNPLUGGED: u16 = 1;
const MIXED: u16 = 2;

/// Adds or removes the KVM memory slot for these guest addresses.
pub type SetSlotEnabled = Box<dyn Fn(Range<u64>, bool) -> io::Result<()> + Send>;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Request {
    kind: u16,
    _padding: [u16; 3],
    address: u64,
    blocks: u16,
    _reserved: [u16; 3],
}

/// The saved state of a [`Mem`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct MemState {
    requested: u64,
    plugged: Vec<bool>,
}

impl Versioned for MemState {}

/// How many bytes the host has asked for, and how many the guest has plugged.
#[derive(Default)]
struct Sizes {
    requested: AtomicU64,
    plugged: AtomicU64,
}

/// A device that adds memory to a running guest, and takes it away again.
pub struct Mem {
    worker: Worker<MemBackend>,
    context: Arc<DeviceContext>,
    settings: spec::MemoryHotplug,
    start: u64,
    sizes: Arc<Sizes>,
}

impl Mem {
    /// The range from `start` is part of guest memory, with no slot enabled yet.
    pub fn new(
        context: Arc<DeviceContext>,
        config: spec::MemoryHotplug,
        start: u64,
        set_slot_enabled: SetSlotEnabled,
        saved: Option<MemState>,
    ) -> io::Result<Self> {
        let sizes = Arc::<Sizes>::default();
        let mut blocks = MemBackend {
            start,
            block_len: bytes(config.block_size_mib),
            per_slot: (config.slot_size_mib / config.block_size_mib) as usize,
            plugged: vec![false; (config.total_size_mib / config.block_size_mib) as usize],
            sizes: sizes.clone(),
            set_slot_enabled,
        };
        if let Some(saved) = saved {
            sizes.requested.store(saved.requested, Ordering::SeqCst);
            let plugged = (0..blocks.plugged.len())
                .zip(saved.plugged)
                .filter(|block| block.1);
            plugged
                .into_iter()
                .try_for_each(|(block, _)| blocks.set(block, true))?;
        }
        let worker = Worker::spawn(&context, context.name.clone(), blocks)?;
        Ok(Self {
            worker,
            context,
            settings: config,
            start,
            sizes,
        })
    }

    pub fn request(&self, size_mib: u32) -> io::Result<()> {
        let spec::MemoryHotplug {
            total_size_mib: total,
            block_size_mib: block,
            ..
        } = self.settings;
        if size_mib > total || !size_mib.is_multiple_of(block) {
            let rule = format!("requested_size_mib must be a multiple of {block}, up to {total}");
            return Err(io::Error::other(rule));
        }
        self.sizes
            .requested
            .store(bytes(size_mib), Ordering::SeqCst);
        self.context.config_changed();
        Ok(())
    }

    pub fn status(&self) -> spec::MemoryHotplugStatus {
        let mib = |size: &AtomicU64| (size.load(Ordering::SeqCst) >> 20) as u32;
        spec::MemoryHotplugStatus {
            total_size_mib: self.settings.total_size_mib,
            slot_size_mib: self.settings.slot_size_mib,
            block_size_mib: self.settings.block_size_mib,
            plugged_size_mib: mib(&self.sizes.plugged),
            requested_size_mib: mib(&self.sizes.requested),
        }
    }
}

fn bytes(mib: u32) -> u64 {
    u64::from(mib) << 20
}

impl VirtioDevice for Mem {
    fn capabilities(&self) -> DeviceCapabilities {
        DeviceCapabilities::new(VIRTIO_ID_MEM, F_UNPLUGGED_INACCESSIBLE, vec![256])
    }

    fn config(&self) -> Vec<u8> {
        let (block, total) = (
            bytes(self.settings.block_size_mib),
            bytes(self.settings.total_size_mib),
        );
        let [plugged, requested] =
            [&self.sizes.plugged, &self.sizes.requested].map(|size| size.load(Ordering::SeqCst));
        [block, 0, self.start, total, total, plugged, requested]
            .map(u64::to_le_bytes)
            .concat()
    }

    fn start(&mut self, features: u64, queues: Vec<Virtqueue>) {
        self.worker.start(features, queues);
    }

    fn stop(&mut self) -> Vec<Virtqueue> {
        self.worker.stop()
    }

    /// Plugged memory outlasts a reset of the device.
    fn reset(&mut self) {}

    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        let plugged = self.worker.call(|blocks, _| blocks.plugged.clone())?;
        state.put(
            id,
            &MemState {
                requested: self.sizes.requested.load(Ordering::SeqCst),
                plugged,
            },
        );
        Ok(())
    }
}

/// Answers the guest's requests to plug and unplug blocks.
struct MemBackend {
    start: u64,
    block_len: u64,
    per_slot: usize,
    plugged: Vec<bool>,
    sizes: Arc<Sizes>,
    set_slot_enabled: SetSlotEnabled,
}

impl MemBackend {
    fn address(&self, block: usize) -> u64 {
        self.start + block as u64 * self.block_len
    }

    /// Changes a block that is in the other state.
    fn set(&mut self, block: usize, plugged: bool) -> io::Result<()> {
        let first = block - block % self.per_slot;
        let slot = first..first + self.per_slot;
        if !slot
            .clone()
            .any(|other| other != block && self.plugged[other])
        {
            (self.set_slot_enabled)(self.address(slot.start)..self.address(slot.end), plugged)?;
        }
        self.plugged[block] = plugged;
        let change = if plugged {
            self.block_len
        } else {
            self.block_len.wrapping_neg()
        };
        self.sizes.plugged.fetch_add(change, Ordering::SeqCst);
        Ok(())
    }

    fn unplug(&mut self, blocks: Range<usize>, ram: &GuestRam) -> io::Result<()> {
        for block in blocks {
            if self.plugged[block] {
                self.set(block, false)?;
                sys::release_guest_pages(
                    ram,
                    GuestAddress(self.address(block)),
                    self.block_len as usize,
                )?;
            }
        }
        Ok(())
    }

    fn blocks_of(&self, request: &Request) -> Option<Range<usize>> {
        let offset = request.address.checked_sub(self.start)?;
        let first = (offset / self.block_len) as usize;
        let blocks = first..first + usize::from(request.blocks);
        let valid = offset.is_multiple_of(self.block_len) && blocks.end <= self.plugged.len();
        (valid && !blocks.is_empty()).then_some(blocks)
    }

    /// Returns the response's type and state.
    fn answer(&mut self, request: &Request, ram: &GuestRam) -> io::Result<(u16, u16)> {
        if request.kind == UNPLUG_ALL {
            return self.unplug(0..self.plugged.len(), ram).map(|()| (ACK, 0));
        }
        let Some(mut blocks) = self.blocks_of(request) else {
            return Ok((ERROR, 0));
        };
        let states = &self.plugged[blocks.clone()];
        let state = match (states.contains(&true), states.contains(&false)) {
            (true, true) => MIXED,
            (true, false) => PLUGGED,
            (false, _) => UNPLUGGED,
        };
        let after =
            self.sizes.plugged.load(Ordering::SeqCst) + blocks.len() as u64 * self.block_len;
        match (request.kind, state) {
            (PLUG, UNPLUGGED) if after > self.sizes.requested.load(Ordering::SeqCst) => {
                Ok((NACK, 0))
            }
            (PLUG, UNPLUGGED) => blocks
                .try_for_each(|block| self.set(block, true))
                .map(|()| (ACK, 0)),
            (UNPLUG, PLUGGED) => self.unplug(blocks, ram).map(|()| (ACK, 0)),
            (STATE, _) => Ok((ACK, state)),
            _ => Ok((ERROR, 0)),
        }
    }
}

impl Backend for MemBackend {
    const ROLE: ThreadRole = ThreadRole::Memory;

    fn process(&mut self, queues: &mut [Virtqueue], _: &mut Poller) -> Result<(), DeviceError> {
        while let Some(chain) = queues[0].pop()? {
            let request = chain
                .readable
                .read_value(0)
                .ok_or(DeviceError::guest("a memory request is short"))?;
            let (kind, state) = self.answer(&request, &queues[0].ram)?;
            let written = chain.writable.write(0, [kind, 0, 0, 0, state].as_bytes());
            queues[0].complete(chain.head, written)?;
        }
        Ok(())
    }
}

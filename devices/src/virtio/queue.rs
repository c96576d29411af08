//! A split virtqueue, as a backend sees it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::time::Duration;

use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::DeviceError;
use super::context::VirtioInterrupt;
use crate::irq::EventNotifier;
use crate::{Buffers, GuestRam};

/// The most chains taken before the worker looks at its other duties.
const ROUND: u16 = 256;
const MAX_DESCRIPTORS: usize = 1024;

/// One request: what the driver wrote, and the room that it left for the answer.
pub(super) struct Chain {
    pub head: u16,
    pub readable: Buffers<'static>,
    pub writable: Buffers<'static>,
}

/// Totals of one queue. Only its worker adds to them.
#[derive(Default)]
pub struct QueueCounters {
    pub requests: AtomicU64,
    pub bytes_from_guest: AtomicU64,
    pub bytes_to_guest: AtomicU64,
    pub interrupts: AtomicU64,
    /// Of a drive's queue: its reads, writes, flushes and discards.
    pub disk: [DiskCounters; 4],
}

/// Totals of one kind of request that a disk has carried out.
#[derive(Default)]
pub struct DiskCounters {
    pub requests: AtomicU64,
    pub bytes: AtomicU64,
    /// From when each was taken until it was answered.
    pub nanoseconds: AtomicU64,
}

impl DiskCounters {
    pub(super) fn count(&self, bytes: usize, time: Duration) {
        add(&self.requests, 1);
        add(&self.bytes, bytes);
        add(&self.nanoseconds, time.as_nanos() as usize);
    }
}

fn add(counter: &AtomicU64, amount: usize) {
    counter.store(
        counter.load(Ordering::Relaxed) + amount as u64,
        Ordering::Relaxed,
    );
}

/// Why the backend last stopped taking requests. It decides whether new ones should wake the
/// worker.
#[derive(Clone, Copy, PartialEq)]
enum Stopped {
    /// It waits for something else, such as a rate limit, so new requests change nothing.
    ByChoice,
    Empty,
    RoundOver,
}

/// One queue of a started device, owned by the worker that serves it.
pub struct Virtqueue {
    pub(super) ring: Queue,
    pub(super) ram: Arc<GuestRam>,
    pub(super) kick: EventNotifier,
    /// What a vhost back end signals when KVM cannot turn that into an interrupt by itself.
    pub(super) relay: Option<EventNotifier>,
    index: usize,
    interrupt: Arc<dyn VirtioInterrupt>,
    pub(super) counters: Arc<QueueCounters>,
    /// How many more chains the backend may take in this round.
    budget: u16,
    stopped: Stopped,
    /// The used index when an interrupt was last considered.
    signalled: u16,
}

impl Virtqueue {
    pub(super) fn new(
        index: usize,
        ring: Queue,
        ram: Arc<GuestRam>,
        kick: EventNotifier,
        interrupt: Arc<dyn VirtioInterrupt>,
        counters: Arc<QueueCounters>,
    ) -> Self {
        let (signalled, stopped) = (ring.next_used(), Stopped::ByChoice);
        Self {
            ring,
            ram,
            kick,
            relay: None,
            index,
            interrupt,
            counters,
            budget: ROUND,
            stopped,
            signalled,
        }
    }

    /// The next request. The backend is called again when there are more.
    pub(super) fn pop(&mut self) -> Result<Option<Chain>, DeviceError> {
        if !self.ring.ready() {
            return Ok(None);
        }
        if self.budget == 0 {
            self.stopped = Stopped::RoundOver;
            return Ok(None);
        }
        let Some(descriptors) = self.ring.iter(&*self.ram)?.next() else {
            self.stopped = Stopped::Empty;
            return Ok(None);
        };
        self.budget -= 1;
        // Only a driver that submits a head again while it is in flight can get here.
        if self.outstanding() > self.ring.size() {
            return Err(DeviceError::guest(
                "more requests are in flight than the queue has entries",
            ));
        }

        let mut chain = Chain {
            head: descriptors.head_index(),
            readable: Buffers::in_guest(self.ram.clone(), false),
            writable: Buffers::in_guest(self.ram.clone(), true),
        };
        let mut ended = false;
        for descriptor in descriptors.take(MAX_DESCRIPTORS) {
            let writable = descriptor.is_write_only();
            if !writable && !chain.writable.is_empty() {
                return Err(DeviceError::guest(
                    "a readable descriptor follows a writable one",
                ));
            }
            let buffers = if writable {
                &mut chain.writable
            } else {
                &mut chain.readable
            };
            buffers
                .push_guest(descriptor.addr(), descriptor.len() as usize)
                .ok_or(DeviceError::guest(
                    "a descriptor points outside guest memory",
                ))?;
            ended = !descriptor.has_next();
        }
        if !ended {
            return Err(DeviceError::guest(
                "a descriptor chain is broken, too long, or a loop",
            ));
        }
        add(&self.counters.bytes_from_guest, chain.readable.len());
        Ok(Some(chain))
    }

    /// Chains taken and not yet completed.
    fn outstanding(&self) -> u16 {
        self.ring.next_avail().wrapping_sub(self.ring.next_used())
    }

    /// Whether the driver can add nothing until a chain is completed.
    pub(super) fn is_fully_taken(&self) -> bool {
        self.outstanding() >= self.ring.size()
    }

    /// Leaves the last `count` chains to be taken again.
    pub(super) fn put_back(&mut self, count: usize) {
        self.ring
            .set_next_avail(self.ring.next_avail().wrapping_sub(count as u16));
    }

    /// Has the backend called again at once, after the worker's other duties.
    pub(super) fn end_round(&mut self) {
        self.stopped = Stopped::RoundOver;
    }

    pub(super) fn complete(&mut self, head: u16, written: usize) -> Result<(), DeviceError> {
        self.complete_together([(head, written)])
    }

    /// The driver sees all of these or none, which `Queue::add_used` cannot promise.
    pub(super) fn complete_together(
        &mut self,
        chains: impl IntoIterator<Item = (u16, usize)>,
    ) -> Result<(), DeviceError> {
        let (used, mut next) = (self.ring.used_ring(), self.ring.next_used());
        for (head, written) in chains {
            let element = GuestAddress(used + 4 + 8 * u64::from(next % self.ring.size()));
            self.ram
                .write_obj(u64::from(head) | (written as u64) << 32, element)?;
            next = next.wrapping_add(1);
            add(&self.counters.bytes_to_guest, written);
        }
        add(&self.counters.requests, 1);
        self.ring.set_next_used(next);
        Ok(self
            .ram
            .store(next, GuestAddress(used + 2), Ordering::Release)?)
    }

    /// Interrupts the guest if there are completions that it wants to hear of.
    pub(super) fn signal(&mut self) -> Result<(), DeviceError> {
        let new = self.ring.next_used();
        let old = std::mem::replace(&mut self.signalled, new);
        if old == new {
            return Ok(());
        }
        // The used index must be visible before we read whether the driver wants an interrupt.
        fence(Ordering::SeqCst);
        let field = |offset: u64| {
            self.ram.load::<u16>(
                GuestAddress(self.ring.avail_ring() + offset),
                Ordering::Relaxed,
            )
        };
        let wanted = if self.ring.event_idx_enabled() {
            let event = field(4 + 2 * u64::from(self.ring.size()))?;
            new.wrapping_sub(event).wrapping_sub(1) < new.wrapping_sub(old)
        } else {
            u32::from(field(0)?) & VRING_AVAIL_F_NO_INTERRUPT == 0
        };
        if wanted {
            add(&self.counters.interrupts, 1);
            self.interrupt.queue_used(self.index);
        }
        Ok(())
    }

    /// The eventfd with which a vhost back end asks for an interrupt. An INTx interrupt must also
    /// set the ISR register, so it goes through the worker.
    pub(super) fn call_eventfd(&mut self) -> io::Result<EventNotifier> {
        Ok(match self.interrupt.irqfd(self.index) {
            Some(irqfd) => irqfd,
            None => self.relay.insert(EventNotifier::new()?).clone(),
        })
    }

    pub(super) fn relay_interrupt(&self) {
        if self.relay.as_ref().is_some_and(EventNotifier::clear) {
            self.interrupt.queue_used(self.index);
        }
    }

    pub(super) fn driver_index(&self) -> Result<u16, DeviceError> {
        Ok(self.ring.avail_idx(&*self.ram, Ordering::Acquire)?.0)
    }

    pub(super) fn has_more(&self) -> Result<bool, DeviceError> {
        Ok(self.driver_index()? != self.ring.next_avail())
    }

    pub(super) fn begin_round(&mut self) {
        (self.budget, self.stopped) = (ROUND, Stopped::ByChoice);
    }

    pub(super) fn was_used(&self) -> bool {
        self.budget != ROUND || self.signalled != self.ring.next_used()
    }

    /// Whether the backend would now find something that it asked for.
    pub(super) fn has_work(&self) -> Result<bool, DeviceError> {
        Ok(match self.stopped {
            Stopped::ByChoice => false,
            Stopped::Empty => self.has_more()?,
            Stopped::RoundOver => true,
        })
    }

    pub(super) fn suppress_kicks(&mut self) -> Result<(), DeviceError> {
        if self.ring.ready() {
            self.ring.disable_notification(&*self.ram)?;
        }
        Ok(())
    }

    /// Asks for a kick with the next request, if the backend waits for one.
    pub(super) fn request_kick(&mut self) -> Result<(), DeviceError> {
        if self.stopped == Stopped::Empty {
            self.ring.enable_notification(&*self.ram)?;
        }
        Ok(())
    }
}

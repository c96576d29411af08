//! Serves one queue pair from the VMM.

use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use event_manager::EventSet;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;

use super::announce::GuestMac;
use super::receive::Receiver;
use super::{HEADER_LEN, follow_offloads};
use crate::lock;
use crate::mmds::Stack;
use crate::rate::Limiter;
use crate::thread::ThreadRole;
use crate::virtio::poller::Poller;
use crate::virtio::worker::Backend;
use crate::virtio::{DeviceError, Virtqueue, has_feature};

/// The most frames moved one way before the other way has its turn.
const FRAMES_PER_TURN: usize = 64;

/// So many frames for the guest, with no answer and no longer gap between them, are a flood.
const FLOOD_FRAMES: usize = 32;
const FLOOD_GAP: Duration = Duration::from_micros(250);

/// The rate limiters of an interface, which all its pairs share.
#[derive(Default)]
pub struct Limits {
    pub rx: Limiter,
    pub tx: Limiter,
}

/// Moves frames between one queue pair and one queue of the tap.
pub struct Pair {
    tap: Arc<File>,
    /// A socket has no offloads to set, and unlike a tap it can be full.
    is_socket: bool,
    tap_readable: bool,
    receiver: Receiver,
    limits: Arc<Mutex<Limits>>,
    guest_mac: Arc<GuestMac>,
    mmds: Option<Arc<Mutex<Stack>>>,
    deadline: Option<Instant>,
    unanswered: usize,
    last_received: Instant,
}

impl Pair {
    pub fn new(
        tap: Arc<File>,
        is_socket: bool,
        limits: Arc<Mutex<Limits>>,
        guest_mac: Arc<GuestMac>,
        mmds: Option<Arc<Mutex<Stack>>>,
    ) -> Self {
        Self {
            tap,
            is_socket,
            tap_readable: true,
            receiver: Receiver::default(),
            limits,
            guest_mac,
            mmds,
            deadline: None,
            unanswered: 0,
            last_received: Instant::now(),
        }
    }

    fn wake_at(&mut self, deadline: Option<Instant>) {
        self.deadline = self.deadline.into_iter().chain(deadline).min();
    }

    fn admits(&mut self, direction: fn(&mut Limits) -> &mut Limiter) -> bool {
        let mut limits = lock(&self.limits);
        let limiter = direction(&mut limits);
        let (admitted, deadline) = (limiter.admits(), limiter.deadline());
        drop(limits);
        self.wake_at(deadline);
        admitted
    }

    /// Returns whether any frame went out.
    fn transmit(&mut self, queue: &mut Virtqueue) -> Result<bool, DeviceError> {
        for sent in 0..FRAMES_PER_TURN {
            let next = if self.admits(|limits| &mut limits.tx) {
                queue.pop()?
            } else {
                None
            };
            let Some(chain) = next else {
                return Ok(sent != 0);
            };
            let frame = chain.readable.slice(HEADER_LEN..usize::MAX);
            self.guest_mac.learn_from(&frame);
            if !self
                .mmds
                .as_ref()
                .is_some_and(|mmds| lock(mmds).intercept(&frame))
            {
                match chain.readable.write_to(&*self.tap, None) {
                    // The frame stays in the queue until epoll says that there is room.
                    Err(error) if self.is_socket && error.kind() == io::ErrorKind::WouldBlock => {
                        queue.put_back(1);
                        return Ok(sent != 0);
                    }
                    // As on a wire, a frame that is malformed or meets a dead link is simply lost.
                    Err(error) => log::debug!("a frame from the guest was dropped: {error}"),
                    Ok(_) => {}
                }
                lock(&self.limits).tx.charge(frame.len());
            }
            queue.complete(chain.head, 0)?;
        }
        queue.end_round();
        Ok(true)
    }

    fn receive(&mut self, queue: &mut Virtqueue) -> Result<(), DeviceError> {
        for _ in 0..FRAMES_PER_TURN {
            if !self.receiver.make_room(queue)? {
                return Ok(());
            }
            if let Some(mmds) = self.mmds.clone() {
                let mut mmds = lock(&mmds);
                if let Some(frame) = mmds.next_frame() {
                    self.receiver
                        .hold([&[0; HEADER_LEN], frame.as_slice()].concat());
                    continue;
                }
                self.wake_at(mmds.deadline());
            }
            if !self.tap_readable || !self.admits(|limits| &mut limits.rx) {
                return Ok(());
            }
            match self.receiver.read(&self.tap, queue)? {
                Some(len) => {
                    self.unanswered += 1;
                    lock(&self.limits).rx.charge(len.saturating_sub(HEADER_LEN));
                }
                None => self.tap_readable = false,
            }
        }
        queue.end_round();
        Ok(())
    }
}

impl Backend for Pair {
    const ROLE: ThreadRole = ThreadRole::Net;

    fn prepare(&mut self, poller: &mut Poller) -> io::Result<()> {
        let mut events = EventSet::IN;
        events.set(EventSet::OUT, self.is_socket);
        poller.watch(&*self.tap, 0, events)
    }

    fn host_event(&mut self, _: u32, _: EventSet, _: &mut Poller) {
        self.tap_readable = true;
    }

    fn start(&mut self, features: u64, _: &mut [Virtqueue]) -> Result<(), DeviceError> {
        self.receiver.mergeable = has_feature(features, VIRTIO_NET_F_MRG_RXBUF);
        if !self.is_socket {
            follow_offloads(&self.tap, features)?;
        }
        Ok(())
    }

    fn process(&mut self, queues: &mut [Virtqueue], _: &mut Poller) -> Result<(), DeviceError> {
        self.deadline = None;
        // The host often answers within the write, so look before epoll says so.
        let has_sent = self.transmit(&mut queues[1])?;
        self.tap_readable |= has_sent;
        if has_sent || self.last_received.elapsed() > FLOOD_GAP {
            self.unanswered = 0;
        }
        let before = self.unanswered;
        self.receive(&mut queues[0])?;
        if self.unanswered != before {
            self.last_received = Instant::now();
        }
        Ok(())
    }

    fn is_flooded(&self) -> bool {
        self.unanswered >= FLOOD_FRAMES
    }

    fn stop(&mut self, queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        self.receiver.stop(&mut queues[0]);
        Ok(())
    }

    fn deadline(&self) -> Option<Instant> {
        self.deadline
    }
}

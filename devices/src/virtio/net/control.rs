//! The control queue, on which the driver says how many queue pairs it uses.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use virtio_bindings::virtio_net::*;

use crate::sys;
use crate::thread::ThreadRole;
use crate::virtio::poller::Poller;
use crate::virtio::worker::Backend;
use crate::virtio::{DeviceError, Virtqueue};

/// The tap's queues, and how many of them the guest uses.
pub struct TapQueues {
    taps: Vec<Arc<File>>,
    active: AtomicU16,
}

impl TapQueues {
    pub fn new(taps: Vec<Arc<File>>, active: u16) -> Self {
        Self {
            taps,
            active: active.into(),
        }
    }

    pub fn first(&self) -> &File {
        &self.taps[0]
    }

    pub fn active(&self) -> u16 {
        self.active.load(Ordering::Relaxed)
    }

    pub fn set_active(&self, pairs: u16) {
        self.active.store(pairs, Ordering::Relaxed);
    }

    /// Keeps the host from steering flows to queues that nobody reads.
    fn steer(&self) {
        for (index, tap) in (0..).zip(&self.taps).skip(1) {
            // It fails when the queue is already as wanted.
            let _ = sys::set_tap_queue_enabled(tap, index < self.active());
        }
    }
}

/// The backend of the control queue.
pub struct ControlQueue(pub Arc<TapQueues>);

impl Backend for ControlQueue {
    const ROLE: ThreadRole = ThreadRole::Net;

    fn start(&mut self, _: u64, _: &mut [Virtqueue]) -> Result<(), DeviceError> {
        self.0.steer();
        Ok(())
    }

    fn process(&mut self, queues: &mut [Virtqueue], _: &mut Poller) -> Result<(), DeviceError> {
        const SET_PAIRS: [u8; 2] = [
            VIRTIO_NET_CTRL_MQ as u8,
            VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET as u8,
        ];
        while let Some(chain) = queues[0].pop()? {
            let status = match (
                chain.readable.read_value(0),
                chain.readable.read_value::<u16>(2),
            ) {
                (Some(SET_PAIRS), Some(pairs))
                    if (1..=self.0.taps.len()).contains(&pairs.into()) =>
                {
                    self.0.set_active(pairs);
                    self.0.steer();
                    VIRTIO_NET_OK
                }
                _ => VIRTIO_NET_ERR,
            };
            queues[0].complete(chain.head, chain.writable.write(0, &[status as u8]))?;
        }
        Ok(())
    }
}

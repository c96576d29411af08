//! Has the host kernel serve one queue pair.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use vhost::VhostBackend;
use vhost::vhost_kern::VhostKernBackend;
use virtio_queue::QueueT;

use super::follow_offloads;
use crate::platform::Role;
use crate::virtio::poller::Poller;
use crate::virtio::vhost::{Addresses, hand_over, share_memory, take_back};
use crate::virtio::worker::Backend;
use crate::virtio::{Fault, Virtqueue};
use crate::{GuestRam, sys};

pub struct VhostPair {
    device: File,
    tap: Arc<File>,
    ram: Arc<GuestRam>,
}

impl VhostPair {
    pub fn new(device: File, tap: Arc<File>) -> io::Result<Self> {
        let pair = Self {
            device,
            tap,
            ram: Arc::default(),
        };
        // A lent descriptor is still set up from before a reboot. A fresh one refuses this.
        let _ = pair.reset_owner();
        pair.set_owner().map_err(io::Error::other)?;
        Ok(pair)
    }
}

impl AsRawFd for VhostPair {
    fn as_raw_fd(&self) -> RawFd {
        self.device.as_raw_fd()
    }
}

impl VhostKernBackend for VhostPair {
    type AS = Arc<GuestRam>;

    fn mem(&self) -> &Self::AS {
        &self.ram
    }
}

impl Backend for VhostPair {
    const ROLE: Role = Role::Net;
    const OFFLOADED: bool = true;

    fn start(&mut self, features: u64, queues: &mut [Virtqueue]) -> Result<(), Fault> {
        self.ram = queues[0].ram.clone();
        follow_offloads(&self.tap, features)?;
        self.set_features(features & self.get_features()?)?;
        share_memory(self, &self.ram)?;
        for (index, queue) in queues
            .iter()
            .enumerate()
            .filter(|(_, queue)| queue.ring.ready())
        {
            hand_over(self, index, queue, Addresses::Guest)?;
            sys::set_vhost_net_backend(&self.device, index, Some(&self.tap))?;
            queue.kick.ring();
        }
        Ok(())
    }

    fn process(&mut self, _: &mut [Virtqueue], _: &mut Poller) -> Result<(), Fault> {
        Ok(())
    }

    fn stop(&mut self, queues: &mut [Virtqueue]) -> Result<(), Fault> {
        // Both queues must be stopped even if one of them cannot be read back.
        (0..2).try_for_each(|index| sys::set_vhost_net_backend(&self.device, index, None))?;
        let mut ready = queues
            .iter_mut()
            .enumerate()
            .filter(|(_, queue)| queue.ring.ready());
        ready.try_for_each(|(index, queue)| take_back(self, index, queue))
    }
}

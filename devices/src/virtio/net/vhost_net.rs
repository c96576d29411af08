//! Has the host kernel serve one queue pair.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use vhost::VhostBackend;
use vhost::vhost_kern::VhostKernBackend;
use virtio_queue::QueueT;

use super::follow_offloads;
use crate::dirty::DirtyBitmap;
use crate::thread::ThreadRole;
use crate::virtio::poller::Poller;
use crate::virtio::vhost::{Addresses, share_memory, start_vring, stop_vring};
use crate::virtio::worker::Backend;
use crate::virtio::{DeviceError, Virtqueue};
use crate::{GuestRam, sys};

/// Has vhost-net mark the pages that it writes.
const VHOST_F_LOG_ALL: u32 = 26;

/// A queue pair that vhost-net serves. The worker only starts and stops it.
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
    const ROLE: ThreadRole = ThreadRole::Net;
    const OFFLOADED: bool = true;

    fn start(&mut self, features: u64, queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        self.ram = queues[0].ram.clone();
        follow_offloads(&self.tap, features)?;
        share_memory(self, &self.ram)?;
        let log = DirtyBitmap::of(&self.ram);
        if let Some(log) = log {
            self.set_log_base(log.host_address(), None)?;
        }
        let log_all = u64::from(log.is_some()) << VHOST_F_LOG_ALL;
        self.set_features(features & self.get_features()? | log_all)?;
        for (index, queue) in queues
            .iter_mut()
            .enumerate()
            .filter(|(_, queue)| queue.ring.ready())
        {
            start_vring(self, index, queue, Addresses::Guest, log.is_some())?;
            sys::set_vhost_net_backend(&self.device, index, Some(&self.tap))?;
            queue.kick.signal();
        }
        Ok(())
    }

    fn process(&mut self, _: &mut [Virtqueue], _: &mut Poller) -> Result<(), DeviceError> {
        Ok(())
    }

    fn stop(&mut self, queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        // Both queues must be stopped even if one of them cannot be read back.
        (0..2).try_for_each(|index| sys::set_vhost_net_backend(&self.device, index, None))?;
        let mut ready = queues
            .iter_mut()
            .enumerate()
            .filter(|(_, queue)| queue.ring.ready());
        ready.try_for_each(|(index, queue)| stop_vring(self, index, queue))
    }
}

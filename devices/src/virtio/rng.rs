//! virtio-rng.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::poller::Poller;
use super::worker::{Backend, Worker};
use super::{DeviceState, Fault, Link, Profile, VirtioDevice, Virtqueue};
use crate::rate::Limiter;

/// A device may fill less than it is offered.
const MOST_PER_REQUEST: usize = 64 << 10;

pub struct Rng(Worker<Source>);

impl Rng {
    pub fn new(link: Arc<Link>, config: &spec::Entropy) -> io::Result<Self> {
        Worker::spawn(
            &link,
            link.name.clone(),
            Source(Limiter::new(config.rate_limiter)),
        )
        .map(Self)
    }
}

impl VirtioDevice for Rng {
    fn profile(&self) -> Profile {
        Profile::new(VIRTIO_ID_RNG, 0, vec![256])
    }

    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn start(&mut self, features: u64, queues: Vec<Virtqueue>) {
        self.0.start(features, queues);
    }

    fn stop(&mut self) -> Vec<Virtqueue> {
        self.0.stop()
    }

    fn reset(&mut self) {}

    fn save(&self) -> io::Result<DeviceState> {
        Ok(DeviceState::Rng)
    }
}

struct Source(Limiter);

impl Backend for Source {
    fn process(&mut self, queues: &mut [Virtqueue], _: &mut Poller) -> Result<(), Fault> {
        while self.0.admits()
            && let Some(chain) = queues[0].pop()?
        {
            let mut bytes = vec![0; chain.writable.len().min(MOST_PER_REQUEST)];
            crate::fill_random(&mut bytes)?;
            self.0.charge(bytes.len());
            queues[0].complete(chain.head, chain.writable.write(0, &bytes))?;
        }
        Ok(())
    }

    fn deadline(&self) -> Option<Instant> {
        self.0.deadline()
    }
}

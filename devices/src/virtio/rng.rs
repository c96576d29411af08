//! virtio-rng.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::poller::Poller;
use super::worker::{Backend, Worker};
use super::{DeviceCapabilities, DeviceContext, DeviceError, VirtioDevice, Virtqueue};
use crate::rate::Limiter;
use crate::state::State;

/// A device may fill less than it is offered.
const MAX_REQUEST_LEN: usize = 64 << 10;

/// A device that gives the guest the host's random numbers.
pub struct Rng(Worker<RngBackend>);

impl Rng {
    pub fn new(context: Arc<DeviceContext>, config: &spec::Entropy) -> io::Result<Self> {
        Worker::spawn(
            &context,
            context.name.clone(),
            RngBackend(Limiter::new(config.rate_limiter)),
        )
        .map(Self)
    }
}

impl VirtioDevice for Rng {
    fn capabilities(&self) -> DeviceCapabilities {
        DeviceCapabilities::new(VIRTIO_ID_RNG, 0, vec![256])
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

    fn save(&self, _: &str, _: &mut State) -> io::Result<()> {
        Ok(())
    }
}

struct RngBackend(Limiter);

impl Backend for RngBackend {
    fn process(&mut self, queues: &mut [Virtqueue], _: &mut Poller) -> Result<(), DeviceError> {
        while self.0.admits()
            && let Some(chain) = queues[0].pop()?
        {
            let mut bytes = vec![0; chain.writable.len().min(MAX_REQUEST_LEN)];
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

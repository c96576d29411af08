//! virtio 1.x devices.
//!
//! A [`VirtioDevice`] is the half that vCPUs see, behind a transport. Its queues are served by one
//! or more backends, each on a worker thread.

pub mod balloon;
pub mod block;
pub mod console;
mod context;
mod drive;
pub mod fs;
pub mod mem;
pub mod net;
pub mod pmem;
mod poller;
mod queue;
pub mod rng;
pub mod scsi;
pub mod tablet;
pub mod transport;
mod vhost;
mod vhost_user;
pub mod vsock;
mod worker;

use std::any::Any;
use std::borrow::Cow;
use std::{fmt, io};

use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

pub use context::{DeviceContext, PollWindow};
pub use drive::ImageDrive;
pub use queue::{QueueCounters, Virtqueue};

use crate::disk::Image;
use crate::state::State;

/// What a virtio device offers to the guest's driver. It never changes.
pub struct DeviceCapabilities {
    pub device_id: u32,
    pub features: u64,
    pub queue_sizes: Vec<u16>,
}

impl DeviceCapabilities {
    /// Adds the ring features, which every device served by a worker has.
    fn new(device_id: u32, own_features: u64, queue_sizes: Vec<u16>) -> Self {
        let rings = [
            VIRTIO_F_VERSION_1,
            VIRTIO_RING_F_EVENT_IDX,
            VIRTIO_RING_F_INDIRECT_DESC,
        ];
        Self {
            device_id,
            features: own_features | features(&rings),
            queue_sizes,
        }
    }
}

/// A virtio device, apart from its transport.
///
/// Pause, reset and snapshot are all made of `start` and `stop`, which strictly alternate.
pub trait VirtioDevice: Any + Send {
    fn capabilities(&self) -> DeviceCapabilities;

    /// The device-specific configuration space.
    fn config(&self) -> Vec<u8>;

    fn write_config(&mut self, _offset: u64, _data: &[u8]) {}

    /// Takes every queue that the device offers. Those that the driver left off stay empty for ever.
    fn start(&mut self, features: u64, queues: Vec<Virtqueue>);

    /// Gives the queues back, in order. Afterwards no I/O is in flight, and guest memory is left
    /// alone.
    fn stop(&mut self) -> Vec<Virtqueue>;

    /// Forgets all that the driver has said. The device is stopped.
    fn reset(&mut self);

    /// Makes the guest's writes durable. The device is stopped.
    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    /// The image of a drive that the VMM serves itself.
    fn image(&mut self) -> Option<&mut Image> {
        None
    }

    /// Why the device can never be saved, if that is so. `save` is then not called.
    fn save_blocker(&self) -> Option<&'static str> {
        None
    }

    /// Adds what a restore needs beyond the configuration and the queues. The device is stopped.
    fn save(&self, id: &str, state: &mut State) -> io::Result<()>;
}

/// An error that a device cannot carry on from. The device then waits for the guest to reset it.
#[derive(Debug)]
pub struct DeviceError(Cow<'static, str>);

impl DeviceError {
    const fn guest(mistake: &'static str) -> Self {
        Self(Cow::Borrowed(mistake))
    }
}

impl<E: std::error::Error> From<E> for DeviceError {
    fn from(error: E) -> Self {
        Self(error.to_string().into())
    }
}

impl fmt::Display for DeviceError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// The mask of these feature bits.
fn features(bits: &[u32]) -> u64 {
    bits.iter().fold(0, |mask, bit| mask | 1 << bit)
}

fn has_feature(features: u64, bit: u32) -> bool {
    features & 1 << bit != 0
}

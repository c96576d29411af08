//! A drive that another process serves, over vhost-user.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use vhost::VhostBackend;
use vhost::vhost_user::message::VhostUserConfigFlags;
use vhost::vhost_user::{Frontend, VhostUserFrontend, VhostUserProtocolFeatures};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use super::{CONFIG_LEN, CONFIG_QUEUE_COUNT, QUEUE_SIZE};
use crate::state::State;
use crate::virtio::vhost_user::{self, Connection, VhostUserBackend};
use crate::virtio::worker::Worker;
use crate::virtio::{
    DeviceCapabilities, DeviceContext, DeviceError, VirtioDevice, Virtqueue, features,
};

/// A disk whose queues are served by another process.
pub struct VhostUserBlock {
    worker: Worker<VhostUserBackend>,
    context: Arc<DeviceContext>,
    features: u64,
    queues: u16,
    config: Vec<u8>,
}

impl VhostUserBlock {
    /// Guest memory must be backed by a file.
    pub fn new(
        context: Arc<DeviceContext>,
        config: &spec::Drive,
        socket: UnixStream,
    ) -> io::Result<Self> {
        let queues = config.num_queues.unwrap_or(1);
        let connection = Connection::new(socket, queues)?;
        let (offered, mut space) = connection
            .with_timeout(|frontend| Ok((negotiate(frontend, queues)?, read_config(frontend)?)))?;
        space[CONFIG_QUEUE_COUNT..][..2].copy_from_slice(&queues.to_le_bytes());

        // Only features that need nothing of the VMM.
        let passed_on = features(&[
            VIRTIO_BLK_F_SIZE_MAX,
            VIRTIO_BLK_F_SEG_MAX,
            VIRTIO_BLK_F_RO,
            VIRTIO_BLK_F_BLK_SIZE,
            VIRTIO_BLK_F_FLUSH,
            VIRTIO_BLK_F_TOPOLOGY,
            VIRTIO_BLK_F_MQ,
            VIRTIO_BLK_F_DISCARD,
            VIRTIO_BLK_F_WRITE_ZEROES,
        ]);
        let features =
            DeviceCapabilities::new(VIRTIO_ID_BLOCK, passed_on, Vec::new()).features & offered;
        let backend = VhostUserBackend::new(connection);
        let worker = Worker::spawn(&context, context.name.clone(), backend)?;
        Ok(Self {
            worker,
            context,
            features,
            queues,
            config: space,
        })
    }

    /// Reads the capacity again, and tells the guest.
    pub fn refresh(&mut self) -> io::Result<()> {
        let space = self
            .worker
            .call(|backend, _| backend.connection.with_timeout(read_config))??;
        self.config[..8].copy_from_slice(&space[..8]);
        self.context.config_changed();
        Ok(())
    }
}

/// Returns the back end's features.
fn negotiate(frontend: &mut Frontend, queues: u16) -> Result<u64, DeviceError> {
    frontend.set_owner()?;
    let wanted = VhostUserProtocolFeatures::CONFIG | VhostUserProtocolFeatures::MQ;
    let (_, offered) = vhost_user::negotiate(frontend, wanted)?;
    if queues > 1 && frontend.get_queue_num()? < queues.into() {
        return Err(io::Error::other(format!("it has fewer than {queues} queues")).into());
    }
    Ok(offered)
}

fn read_config(frontend: &mut Frontend) -> Result<Vec<u8>, DeviceError> {
    let flags = VhostUserConfigFlags::WRITABLE;
    let (_, mut space) = frontend.get_config(0, CONFIG_LEN as u32, flags, &[0; CONFIG_LEN])?;
    space.resize(CONFIG_LEN, 0);
    Ok(space)
}

impl VirtioDevice for VhostUserBlock {
    fn capabilities(&self) -> DeviceCapabilities {
        let queue_sizes = vec![QUEUE_SIZE; self.queues.into()];
        DeviceCapabilities {
            device_id: VIRTIO_ID_BLOCK,
            features: self.features,
            queue_sizes,
        }
    }

    fn config(&self) -> Vec<u8> {
        self.config.clone()
    }

    fn start(&mut self, features: u64, queues: Vec<Virtqueue>) {
        self.worker.start(features, queues);
    }

    fn stop(&mut self) -> Vec<Virtqueue> {
        self.worker.stop()
    }

    fn reset(&mut self) {}

    fn save_blocker(&self) -> Option<&'static str> {
        Some("a vhost-user drive cannot be saved, as its state is in its back end")
    }

    fn save(&self, _: &str, _: &mut State) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

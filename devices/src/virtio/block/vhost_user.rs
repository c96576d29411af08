//! A drive that another process serves, over vhost-user.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use event_manager::EventSet;
use vhost::VhostBackend;
use vhost::vhost_user::message::VhostUserConfigFlags;
use vhost::vhost_user::{
    Frontend, VhostUserFrontend, VhostUserProtocolFeatures, VhostUserVirtioFeatures,
};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_queue::QueueT;

use super::{CONFIG_LEN, CONFIG_QUEUE_COUNT, QUEUE_SIZE};
use crate::platform::Role;
use crate::virtio::poller::Poller;
use crate::virtio::vhost::{Addresses, hand_over, share_memory, take_back};
use crate::virtio::worker::{Backend, Worker};
use crate::virtio::{DeviceState, Fault, Link, Profile, VirtioDevice, Virtqueue, features};

const PROTOCOL: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
/// A back end that takes longer than this over one message is cut off.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct VhostUserBlock {
    worker: Worker<Remote>,
    link: Arc<Link>,
    features: u64,
    queues: u16,
    config: Vec<u8>,
}

impl VhostUserBlock {
    /// Guest memory must be backed by a file.
    pub fn new(link: Arc<Link>, config: &spec::Drive, socket: UnixStream) -> io::Result<Self> {
        let queues = config.num_queues.unwrap_or(1);
        let frontend = Frontend::from_stream(socket.try_clone()?, queues.into());
        let mut remote = Remote {
            frontend,
            socket,
            hung_up: false,
        };
        let (offered, mut space) = remote
            .converse(|frontend| Ok((negotiate(frontend, queues)?, read_config(frontend)?)))
            .map_err(|fault| {
                io::Error::other(format!("its vhost-user back end failed: {fault}"))
            })?;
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
        let features = Profile::new(VIRTIO_ID_BLOCK, passed_on, Vec::new()).features & offered;
        let worker = Worker::spawn(&link, link.name.clone(), remote)?;
        Ok(Self {
            worker,
            link,
            features,
            queues,
            config: space,
        })
    }

    /// Reads the capacity again, and tells the guest.
    pub fn refresh(&mut self) -> io::Result<()> {
        let space = self.worker.call(|remote, _| remote.converse(read_config))?;
        let space = space.map_err(|fault| io::Error::other(fault.to_string()))?;
        self.config[..8].copy_from_slice(&space[..8]);
        self.link.config_changed();
        Ok(())
    }
}

/// Returns the back end's features.
fn negotiate(frontend: &mut Frontend, queues: u16) -> Result<u64, Fault> {
    frontend.set_owner()?;
    let offered = frontend.get_features()?;
    let wanted = VhostUserProtocolFeatures::CONFIG | VhostUserProtocolFeatures::MQ;
    let protocol = frontend.get_protocol_features()? & wanted;
    frontend.set_protocol_features(protocol)?;
    if queues > 1 && frontend.get_queue_num()? < queues.into() {
        return Err(io::Error::other(format!("it has fewer than {queues} queues")).into());
    }
    Ok(offered)
}

fn read_config(frontend: &mut Frontend) -> Result<Vec<u8>, Fault> {
    let flags = VhostUserConfigFlags::WRITABLE;
    let (_, mut space) = frontend.get_config(0, CONFIG_LEN as u32, flags, &[0; CONFIG_LEN])?;
    space.resize(CONFIG_LEN, 0);
    Ok(space)
}

impl VirtioDevice for VhostUserBlock {
    fn profile(&self) -> Profile {
        let queue_sizes = vec![QUEUE_SIZE; self.queues.into()];
        Profile {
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

    fn save(&self) -> io::Result<DeviceState> {
        Err(io::Error::other(
            "a vhost-user drive cannot be saved, as its state is in its back end",
        ))
    }
}

struct Remote {
    frontend: Frontend,
    socket: UnixStream,
    hung_up: bool,
}

impl Remote {
    /// The `vhost` crate retries through a socket's time-out, so a watchdog ends the wait instead.
    fn converse<T>(
        &mut self,
        talk: impl FnOnce(&mut Frontend) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let (done, finished) = std::sync::mpsc::channel::<()>();
        let (socket, frontend) = (&self.socket, &mut self.frontend);
        std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, move || {
                if finished.recv_timeout(PATIENCE)
                    == Err(std::sync::mpsc::RecvTimeoutError::Timeout)
                {
                    let _ = socket.shutdown(std::net::Shutdown::Both);
                }
            })?;
            let result = talk(frontend);
            drop(done);
            result
        })
    }
}

impl Backend for Remote {
    const ROLE: Role = Role::Disk;
    const OFFLOADED: bool = true;

    fn prepare(&mut self, poller: &mut Poller) -> io::Result<()> {
        poller.watch(&self.socket, 0, EventSet::READ_HANG_UP)
    }

    fn host_event(&mut self, _: u32, _: EventSet, _: &mut Poller) {
        self.hung_up = true;
    }

    fn start(&mut self, features: u64, queues: &mut [Virtqueue]) -> Result<(), Fault> {
        self.converse(|frontend| {
            frontend.set_features(features | PROTOCOL)?;
            share_memory(frontend, &queues[0].ram)?;
            for (index, queue) in queues
                .iter()
                .enumerate()
                .filter(|(_, queue)| queue.ring.ready())
            {
                hand_over(frontend, index, queue, Addresses::Host)?;
                frontend.set_vring_enable(index, true)?;
                queue.kick.ring();
            }
            Ok(())
        })
    }

    fn process(&mut self, _: &mut [Virtqueue], _: &mut Poller) -> Result<(), Fault> {
        self.trouble()
            .map_or(Ok(()), |trouble| Err(io::Error::other(trouble).into()))
    }

    fn stop(&mut self, queues: &mut [Virtqueue]) -> Result<(), Fault> {
        self.converse(|frontend| {
            let mut ready = queues
                .iter_mut()
                .enumerate()
                .filter(|(_, queue)| queue.ring.ready());
            ready.try_for_each(|(index, queue)| take_back(frontend, index, queue))
        })
    }

    fn trouble(&self) -> Option<String> {
        self.hung_up
            .then(|| "the vhost-user back end has gone".into())
    }
}

//! virtio-fs. Another process, such as virtiofsd, serves the files: the VMM never sees a request.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use vhost::VhostBackend;
use vhost::vhost_user::{VhostUserFrontend, VhostUserProtocolFeatures};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;

use super::vhost_user::{Connection, VhostUserBackend, negotiate};
use super::worker::Worker;
use super::{DeviceCapabilities, DeviceContext, VirtioDevice, Virtqueue};
use crate::state::{State, Versioned};

const QUEUE_SIZE: u16 = 1024;
/// One for urgent requests, and one for the rest, which is all that virtiofsd has.
const QUEUES: u16 = 2;
/// virtiofsd saves some tens of bytes for each file that the guest has in its cache.
const MAX_STATE_LEN: usize = 128 << 20;

/// The saved state of an [`Fs`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct FsState {
    /// Which files the guest knows and has open, in the back end's own format.
    backend: ByteBuf,
}

impl Versioned for FsState {}

/// A connection to a back end, which may have served the VM before its last reboot.
pub struct FsSocket {
    pub stream: UnixStream,
    pub is_new: bool,
}

/// A folder of the host's that the guest can mount.
pub struct Fs {
    worker: Worker<VhostUserBackend>,
    connection: Connection,
    protocol: VhostUserProtocolFeatures,
    features: u64,
    tag: String,
}

impl Fs {
    /// Guest memory must be backed by a file.
    pub fn new(
        context: Arc<DeviceContext>,
        config: &spec::Filesystem,
        socket: FsSocket,
        saved: Option<FsState>,
    ) -> io::Result<Self> {
        let connection = Connection::new(socket.stream, QUEUES)?;
        let (protocol, offered) = connection.with_timeout(|frontend| {
            // A back end refuses a second owner, even if it is the same one.
            if socket.is_new {
                frontend.set_owner()?;
            }
            let wanted =
                VhostUserProtocolFeatures::DEVICE_STATE | VhostUserProtocolFeatures::RESET_DEVICE;
            negotiate(frontend, wanted)
        })?;
        if !socket.is_new {
            reset_backend(&connection, protocol)?;
        }
        if let Some(saved) = saved {
            if !protocol.contains(VhostUserProtocolFeatures::DEVICE_STATE) {
                return Err(io::Error::new(
                    io::ErrorKind::Unsupported,
                    "its vhost-user back end cannot load saved state",
                ));
            }
            connection.load_state(&saved.backend)?;
        }
        let backend = VhostUserBackend::new(connection.clone());
        Ok(Self {
            worker: Worker::spawn(&context, context.name.clone(), backend)?,
            connection,
            protocol,
            features: DeviceCapabilities::new(VIRTIO_ID_FS, 0, Vec::new()).features & offered,
            tag: config.tag.clone(),
        })
    }
}

/// Has the back end close the guest's files. One that cannot be told does so at the next mount.
fn reset_backend(connection: &Connection, protocol: VhostUserProtocolFeatures) -> io::Result<()> {
    if protocol.contains(VhostUserProtocolFeatures::RESET_DEVICE) {
        connection.with_timeout(|frontend| Ok(frontend.reset_device()?))?;
    }
    Ok(())
}

impl VirtioDevice for Fs {
    fn capabilities(&self) -> DeviceCapabilities {
        DeviceCapabilities {
            device_id: VIRTIO_ID_FS,
            features: self.features,
            queue_sizes: vec![QUEUE_SIZE; QUEUES.into()],
        }
    }

    fn config(&self) -> Vec<u8> {
        let mut config = Vec::from(self.tag.as_bytes());
        config.resize(spec::limits::FILESYSTEM_TAG, 0);
        config.extend(u32::from(QUEUES - 1).to_le_bytes());
        config
    }

    fn start(&mut self, features: u64, queues: Vec<Virtqueue>) {
        self.worker.start(features, queues);
    }

    fn stop(&mut self) -> Vec<Virtqueue> {
        self.worker.stop()
    }

    fn reset(&mut self) {
        let protocol = self.protocol;
        // A back end that has gone is reported when the driver starts the device again.
        self.worker
            .post(move |backend, _| drop(reset_backend(&backend.connection, protocol)));
    }

    fn save_blocker(&self) -> Option<&'static str> {
        if !self
            .protocol
            .contains(VhostUserProtocolFeatures::DEVICE_STATE)
        {
            return Some("its vhost-user back end cannot save its state; use a newer virtiofsd");
        }
        (self.connection.has_hung_up()).then_some("its vhost-user back end has gone")
    }

    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        // A reset may still be on its way to the back end.
        self.worker.call(|_, _| ())?;
        let backend = self.connection.save_state(MAX_STATE_LEN)?.into();
        state.put(id, &FsState { backend });
        Ok(())
    }
}

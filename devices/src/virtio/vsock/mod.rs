//! virtio-vsock, carried over Unix sockets as Firecracker does it.
//!
//! A host client connects to the listener, sends `CONNECT <port>\n`, and reads `OK <port>\n`.
//! A guest that connects to a port of the host reaches whatever the [`Connector`] gives.

mod connection;
mod muxer;
mod packet;

use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;

use muxer::Muxer;

use super::worker::Worker;
use super::{DeviceCapabilities, DeviceContext, VirtioDevice, Virtqueue};
use crate::state::{State, Versioned};

/// Connects to the host's side of a port, without blocking.
pub type Connector = Box<dyn Fn(u32) -> io::Result<UnixStream> + Send>;

/// The saved state of a [`Vsock`]. Connections are not in it: a restored guest is told that they
/// are gone.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct VsockState {
    next_host_port: u32,
    /// Nothing in the guest will answer a connection, so none must be left waiting.
    #[serde(default)]
    lacks_driver: bool,
}

impl Versioned for VsockState {}

/// A device that carries stream sockets between the guest and the host.
pub struct Vsock {
    worker: Worker<Muxer>,
    guest_cid: u64,
}

impl Vsock {
    /// `listener` must be non-blocking.
    pub fn new(
        context: Arc<DeviceContext>,
        guest_cid: u32,
        listener: UnixListener,
        dialer: Connector,
        saved: Option<VsockState>,
    ) -> io::Result<Self> {
        let muxer = Muxer::new(context.clone(), guest_cid.into(), listener, dialer, saved);
        Ok(Self {
            worker: Worker::spawn(&context, context.name.clone(), muxer)?,
            guest_cid: guest_cid.into(),
        })
    }

    /// Treats `stream` as a host client that has asked for `port`.
    pub fn connect(&self, port: u32, stream: UnixStream) {
        self.worker
            .post(move |muxer, poller| muxer.connect_to_guest(port, stream, poller));
    }
}

impl VirtioDevice for Vsock {
    fn capabilities(&self) -> DeviceCapabilities {
        DeviceCapabilities::new(VIRTIO_ID_VSOCK, 0, vec![256; 3])
    }

    fn config(&self) -> Vec<u8> {
        self.guest_cid.to_le_bytes().into()
    }

    fn start(&mut self, features: u64, queues: Vec<Virtqueue>) {
        self.worker.start(features, queues);
    }

    fn stop(&mut self) -> Vec<Virtqueue> {
        self.worker.stop()
    }

    fn reset(&mut self) {
        self.worker.post(Muxer::reset);
    }

    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        state.put(id, &self.worker.call(|muxer, _| muxer.save())?);
        Ok(())
    }
}

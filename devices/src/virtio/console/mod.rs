//! virtio-console, with several ports.

mod port;
mod ports;

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_CONSOLE;

pub use port::{Endpoint, Port};
use ports::ConsoleBackend;

use super::worker::Worker;
use super::{DeviceCapabilities, DeviceContext, VirtioDevice, Virtqueue};
use crate::state::{State, Versioned};

const F_MULTIPORT: u32 = 1;

/// The saved state of a [`Console`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct ConsoleState {
    /// Control messages that wait for a buffer.
    outbox: Vec<Vec<u8>>,
    /// For each port: is the driver ready for it, and has the guest opened it?
    ports: Vec<(bool, bool)>,
}

impl Versioned for ConsoleState {}

/// A set of byte streams to the guest: terminals, and named ports.
pub struct Console {
    worker: Worker<ConsoleBackend>,
    count: usize,
}

impl Console {
    pub fn new(
        context: Arc<DeviceContext>,
        ports: Vec<Port>,
        saved: Option<ConsoleState>,
    ) -> io::Result<Self> {
        let count = ports.len();
        let worker = Worker::spawn(
            &context,
            context.name.clone(),
            ConsoleBackend::new(context.clone(), ports, saved),
        )?;
        Ok(Self { worker, count })
    }

    /// Makes `stream` the client of a port that has no endpoint. It is closed at once unless the
    /// guest has that port open.
    pub fn attach(&self, name: String, stream: UnixStream) {
        self.worker
            .post(move |ports, poller| ports.attach(&name, stream, poller));
    }
}

impl VirtioDevice for Console {
    fn capabilities(&self) -> DeviceCapabilities {
        DeviceCapabilities::new(
            VIRTIO_ID_CONSOLE,
            1 << F_MULTIPORT,
            vec![128; 2 * (self.count + 1)],
        )
    }

    fn config(&self) -> Vec<u8> {
        [0, self.count as u32, 0].map(u32::to_le_bytes).concat()
    }

    fn start(&mut self, features: u64, queues: Vec<Virtqueue>) {
        self.worker.start(features, queues);
    }

    fn stop(&mut self) -> Vec<Virtqueue> {
        self.worker.stop()
    }

    fn reset(&mut self) {
        self.worker.post(ConsoleBackend::reset);
    }

    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        state.put(id, &self.worker.call(|ports, _| ports.save())?);
        Ok(())
    }
}

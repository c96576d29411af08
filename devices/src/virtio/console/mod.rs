//! virtio-console, with several ports.

mod port;
mod ports;

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_CONSOLE;

pub use port::{Endpoint, Port};
use ports::Ports;

use super::worker::Worker;
use super::{DeviceState, Link, Profile, VirtioDevice, Virtqueue};

const F_MULTIPORT: u32 = 1;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct ConsoleState {
    /// Control messages that wait for a buffer.
    outbox: Vec<Vec<u8>>,
    /// For each port: is the driver ready for it, and has the guest opened it?
    ports: Vec<(bool, bool)>,
}

pub struct Console {
    worker: Worker<Ports>,
    count: usize,
}

impl Console {
    pub fn new(link: Arc<Link>, ports: Vec<Port>, saved: Option<ConsoleState>) -> io::Result<Self> {
        let count = ports.len();
        let worker = Worker::spawn(
            &link,
            link.name.clone(),
            Ports::new(link.clone(), ports, saved),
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
    fn profile(&self) -> Profile {
        Profile::new(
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
        self.worker.post(Ports::reset);
    }

    fn save(&self) -> io::Result<DeviceState> {
        self.worker
            .call(|ports, _| DeviceState::Console(ports.save()))
    }
}

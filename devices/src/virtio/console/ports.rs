//! The control queues, on which the driver and the device tell each other about ports.

use std::collections::VecDeque;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use event_manager::EventSet;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{ConsoleState, Endpoint, F_MULTIPORT, Port};
use crate::event::{Channel, MachineEvent};
use crate::thread::ThreadRole;
use crate::virtio::poller::Poller;
use crate::virtio::worker::Backend;
use crate::virtio::{DeviceContext, DeviceError, Virtqueue, has_feature};

const CONTROL_RX: usize = 2;
const CONTROL_TX: usize = 3;

const DEVICE_READY: u16 = 0;
const DEVICE_ADD: u16 = 1;
const PORT_READY: u16 = 3;
const CONSOLE_PORT: u16 = 4;
const PORT_OPEN: u16 = 6;
const PORT_NAME: u16 = 7;

/// With this many messages waiting for a buffer, the driver's own are left unread.
const OUTBOX_LIMIT: usize = 256;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Message {
    port: u32,
    event: u16,
    value: u16,
}

fn message(port: usize, event: u16, value: u16) -> Vec<u8> {
    Message {
        port: port as u32,
        event,
        value,
    }
    .as_bytes()
    .to_vec()
}

/// Serves all ports of a console, and its control queues.
pub struct ConsoleBackend {
    context: Arc<DeviceContext>,
    ports: Vec<Port>,
    outbox: VecDeque<Vec<u8>>,
    multiport: bool,
}

impl ConsoleBackend {
    pub fn new(
        context: Arc<DeviceContext>,
        mut ports: Vec<Port>,
        saved: Option<ConsoleState>,
    ) -> Self {
        let mut outbox = VecDeque::new();
        if let Some(saved) = saved {
            outbox = saved.outbox.into();
            for (port, flags) in ports.iter_mut().zip(saved.ports) {
                (port.driver_ready, port.guest_open) = flags;
            }
        }
        Self {
            context,
            ports,
            outbox,
            multiport: false,
        }
    }

    pub fn save(&self) -> ConsoleState {
        let ports = self
            .ports
            .iter()
            .map(|port| (port.driver_ready, port.guest_open))
            .collect();
        ConsoleState {
            outbox: self.outbox.clone().into(),
            ports,
        }
    }

    pub fn reset(&mut self, poller: &mut Poller) {
        self.outbox.clear();
        for index in 0..self.ports.len() {
            self.set_guest_open(index, false);
            self.ports[index].driver_ready = false;
            self.ports[index].drop_finished_client(false, poller);
        }
    }

    pub fn attach(&mut self, name: &str, stream: UnixStream, poller: &mut Poller) {
        let fits = |port: &Port| {
            port.name.as_deref() == Some(name)
                && port.guest_open
                && matches!(port.endpoint, Endpoint::None)
        };
        if let Some(index) = self.ports.iter().position(fits) {
            self.ports[index].connect(stream, index as u32, poller);
        }
    }

    fn set_guest_open(&mut self, index: usize, open: bool) {
        let port = &mut self.ports[index];
        port.guest_open = open;
        match (&port.endpoint, &port.name) {
            (Endpoint::None, Some(name)) if open => {
                self.context
                    .events
                    .report(MachineEvent::GuestConnected(Channel::Port(name.clone())));
            }
            (Endpoint::None, _) => port.dismiss_client(),
            _ => {}
        }
    }

    fn handle_control_message(
        &mut self,
        Message {
            port: index,
            event,
            value,
        }: Message,
    ) {
        let index = index as usize;
        match (event, value, self.ports.get_mut(index)) {
            (DEVICE_READY, 1, _) => {
                self.outbox
                    .extend((0..self.ports.len()).map(|port| message(port, DEVICE_ADD, 0)));
            }
            (PORT_READY, 1, Some(port)) => {
                (port.driver_ready, port.announced) = (true, None);
                if port.is_terminal {
                    self.outbox.push_back(message(index, CONSOLE_PORT, 1));
                }
                if let Some(name) = &port.name {
                    self.outbox
                        .push_back([&message(index, PORT_NAME, 1), name.as_bytes()].concat());
                }
            }
            (PORT_OPEN, _, Some(_)) => self.set_guest_open(index, value == 1),
            _ => {}
        }
    }

    fn announce(&mut self, queue: &mut Virtqueue) -> Result<(), DeviceError> {
        for (index, port) in self.ports.iter_mut().enumerate() {
            let connected = port.is_connected();
            if port.driver_ready
                && port.announced != Some(connected)
                && self.outbox.len() < OUTBOX_LIMIT
            {
                port.announced = Some(connected);
                self.outbox
                    .push_back(message(index, PORT_OPEN, connected.into()));
            }
        }
        while let Some(message) = self.outbox.front()
            && let Some(chain) = queue.pop()?
        {
            queue.complete(chain.head, chain.writable.write(0, message))?;
            self.outbox.pop_front();
        }
        Ok(())
    }
}

impl Backend for ConsoleBackend {
    const ROLE: ThreadRole = ThreadRole::Socket;

    fn prepare(&mut self, poller: &mut Poller) -> io::Result<()> {
        self.ports.iter().try_for_each(|port| port.watch(poller))
    }

    fn host_event(&mut self, token: u32, events: EventSet, _: &mut Poller) {
        let port = &mut self.ports[token as usize];
        port.record_events(events);
        port.flush();
    }

    fn start(&mut self, features: u64, _: &mut [Virtqueue]) -> Result<(), DeviceError> {
        self.multiport = has_feature(features, F_MULTIPORT);
        // A driver without control queues has the first port, always open.
        self.ports[0].guest_open |= !self.multiport;
        Ok(())
    }

    fn process(
        &mut self,
        queues: &mut [Virtqueue],
        poller: &mut Poller,
    ) -> Result<(), DeviceError> {
        let usable = if self.multiport { self.ports.len() } else { 1 };
        let first_queue = |port: usize| if port == 0 { 0 } else { 2 * port + 2 };
        // What the guest wrote before it closed a port must get out first.
        for (index, port) in self.ports.iter_mut().enumerate().take(usable) {
            port.transmit(&mut queues[first_queue(index) + 1])?;
        }
        while self.multiport
            && self.outbox.len() < OUTBOX_LIMIT
            && let Some(chain) = queues[CONTROL_TX].pop()?
        {
            let message = chain.readable.read_value(0);
            self.handle_control_message(
                message.ok_or(DeviceError::guest("a console control message is short"))?,
            );
            queues[CONTROL_TX].complete(chain.head, 0)?;
        }
        for (index, port) in self.ports.iter_mut().enumerate().take(usable) {
            port.receive(&mut queues[first_queue(index)], index as u32, poller)?;
            port.transmit(&mut queues[first_queue(index) + 1])?;
        }
        let held_back = self.outbox.len() >= OUTBOX_LIMIT;
        if self.multiport {
            self.announce(&mut queues[CONTROL_RX])?;
        }
        if held_back && self.outbox.len() < OUTBOX_LIMIT {
            queues[CONTROL_TX].end_round();
        }
        Ok(())
    }

    fn has_unsent(&self) -> bool {
        self.ports.iter().any(Port::has_unsent)
    }

    fn stop(&mut self, _: &mut [Virtqueue]) -> Result<(), DeviceError> {
        self.ports.iter_mut().for_each(Port::flush);
        Ok(())
    }
}

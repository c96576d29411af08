//! Shares the device's queues among connections.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, Read};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use event_manager::EventSet;
use zerocopy::IntoBytes;

use super::connection::{Connection, Phase};
use super::packet::*;
use super::{Connector, VsockState};
use crate::event::{Channel, MachineEvent};
use crate::thread::ThreadRole;
use crate::virtio::poller::Poller;
use crate::virtio::worker::Backend;
use crate::virtio::{DeviceContext, DeviceError, Virtqueue};

const RX: usize = 0;
const TX: usize = 1;
const EVENTS: usize = 2;

const LISTENER: u32 = 0;
const FIRST_HOST_PORT: u32 = 1 << 30;

const MAX_CONNECTIONS: usize = 1024;
/// Host clients that have not named a port yet. One more pushes out the oldest.
const MAX_HANDSHAKES: usize = 64;
/// How much the guest may send ahead of the host's reading. Only so many connections get the large
/// window, which with a quarter more for reading ahead bounds the memory of them all to 39 MiB.
const LARGE_WINDOW: u32 = 256 << 10;
const SMALL_WINDOW: u32 = 16 << 10;
const LARGE_WINDOWS: usize = 64;
/// With this many reset packets waiting for buffers, the guest's packets are left in their queue.
const MAX_PENDING_RESETS: usize = 256;

/// A restored guest must drop its old connections before it hears of new ones, or it would drop
/// those too.
enum TransportReset {
    Unannounced,
    /// The guest has acted once it gives the event's buffer back, which moves its index.
    Announced {
        driver_index: u16,
        patience_ends: Instant,
    },
    Done,
}

/// The backend of the vsock device. It owns every connection.
pub struct Muxer {
    context: Arc<DeviceContext>,
    guest_cid: u64,
    listener: UnixListener,
    dialer: Connector,
    /// Both by epoll token. A handshake holds as much of its `CONNECT` line as has come.
    handshakes: BTreeMap<u32, (UnixStream, Vec<u8>)>,
    connections: BTreeMap<u32, Connection>,
    /// Clients that have just named a port. Whether the guest has a driver to answer them is known
    /// only in `after_events`.
    callers: Vec<(u32, UnixStream)>,
    tokens: BTreeMap<PortPair, u32>,
    /// Connections with something for the guest. They take turns from `last_served` on.
    waiting: BTreeSet<u32>,
    last_served: u32,
    pending_resets: VecDeque<PortPair>,

    last_token: u32,
    next_host_port: u32,
    has_driver: bool,
    restore: TransportReset,
}

impl Muxer {
    pub fn new(
        context: Arc<DeviceContext>,
        guest_cid: u64,
        listener: UnixListener,
        dialer: Connector,
        saved: Option<VsockState>,
    ) -> Self {
        Self {
            context,
            guest_cid,
            listener,
            dialer,
            handshakes: BTreeMap::new(),
            connections: BTreeMap::new(),
            callers: Vec::new(),
            tokens: BTreeMap::new(),
            waiting: BTreeSet::new(),
            last_served: 0,
            pending_resets: VecDeque::new(),

            last_token: LISTENER,
            has_driver: saved.as_ref().is_some_and(|saved| !saved.lacks_driver),
            restore: if saved.is_some() {
                TransportReset::Unannounced
            } else {
                TransportReset::Done
            },
            next_host_port: saved.map_or(FIRST_HOST_PORT, |saved| saved.next_host_port),
        }
    }

    pub fn save(&self) -> VsockState {
        VsockState {
            next_host_port: self.next_host_port,
            lacks_driver: !self.has_driver,
        }
    }

    pub fn reset(&mut self, poller: &mut Poller) {
        for token in self.connections.keys().copied().collect::<Vec<_>>() {
            self.update(token, poller, |connection| {
                connection.phase = Phase::Draining
            });
        }
        self.pending_resets.clear();
        (self.has_driver, self.restore) = (false, TransportReset::Done);
    }

    pub fn connect_to_guest(&mut self, port: u32, stream: UnixStream, poller: &mut Poller) {
        let ports = loop {
            let ports = PortPair {
                host: self.next_host_port,
                guest: port,
            };
            self.next_host_port = FIRST_HOST_PORT | (ports.host.wrapping_add(1) % FIRST_HOST_PORT);
            if !self.tokens.contains_key(&ports) {
                break ports;
            }
        };
        if self.has_driver {
            self.add(stream, ports, Phase::Requesting, poller);
        }
    }

    fn watch(&mut self, stream: &UnixStream, poller: &mut Poller) -> Option<u32> {
        loop {
            self.last_token = self.last_token % (Poller::WAKE - 1) + 1;
            let token = self.last_token;
            if !self.connections.contains_key(&token) && !self.handshakes.contains_key(&token) {
                stream.set_nonblocking(true).ok()?;
                return poller
                    .watch(stream, token, Poller::STREAM)
                    .ok()
                    .map(|()| token);
            }
        }
    }

    fn add(
        &mut self,
        stream: UnixStream,
        ports: PortPair,
        phase: Phase,
        poller: &mut Poller,
    ) -> Option<u32> {
        if self.connections.len() >= MAX_CONNECTIONS {
            log::warn!("a vsock connection is refused, as {MAX_CONNECTIONS} are open");
            return None;
        }
        let token = self.watch(&stream, poller)?;
        let large = self
            .connections
            .values()
            .filter(|other| other.window == LARGE_WINDOW)
            .count();
        let window = if large < LARGE_WINDOWS {
            LARGE_WINDOW
        } else {
            SMALL_WINDOW
        };
        self.tokens.insert(ports, token);
        self.connections
            .insert(token, Connection::new(stream, ports, phase, window));
        self.waiting.insert(token);
        Some(token)
    }

    /// Changes a connection, and keeps the books on it.
    fn update<R>(
        &mut self,
        token: u32,
        poller: &mut Poller,
        change: impl FnOnce(&mut Connection) -> R,
    ) -> Option<R> {
        let connection = self.connections.get_mut(&token)?;

        let result = change(connection);

        if connection.wants_buffer() {
            self.waiting.insert(token);
        } else {
            self.waiting.remove(&token);
        }
        // The guest may use the ports again while the old connection drains.
        if connection.phase == Phase::Draining && self.tokens.get(&connection.ports) == Some(&token)
        {
            self.tokens.remove(&connection.ports);
        }
        if connection.is_finished() {
            poller.unwatch(&connection.stream);
            self.connections.remove(&token);
        }
        Some(result)
    }

    fn accept(&mut self, poller: &mut Poller) {
        while let Ok((stream, _)) = self.listener.accept() {
            if self.handshakes.len() == MAX_HANDSHAKES
                && let Some((_, (oldest, _))) = self.handshakes.pop_first()
            {
                poller.unwatch(&oldest);
            }
            if let Some(token) = self.watch(&stream, poller) {
                self.handshakes.insert(token, (stream, Vec::new()));
                self.read_handshake(token, poller);
            }
        }
    }

    /// Reads byte by byte, since what follows the line belongs to the guest.
    fn read_handshake(&mut self, token: u32, poller: &mut Poller) {
        let Some((mut stream, mut line)) = self.handshakes.remove(&token) else {
            return;
        };
        while line.len() < 32 && !line.ends_with(b"\n") {
            let mut byte = [0];
            match stream.read(&mut byte) {
                Ok(1) => line.extend(byte),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.handshakes.insert(token, (stream, line));
                    return;
                }
                _ => break,
            }
        }
        poller.unwatch(&stream);
        if self.callers.len() < MAX_CONNECTIONS
            && let Some(port) = requested_port(&line)
        {
            self.callers.push((port, stream));
        }
    }

    fn transmit(&mut self, queue: &mut Virtqueue, poller: &mut Poller) -> Result<(), DeviceError> {
        while self.pending_resets.len() < MAX_PENDING_RESETS
            && let Some(chain) = queue.pop()?
        {
            let header: Header = chain
                .readable
                .read_value(0)
                .ok_or(DeviceError::guest("a vsock packet has no header"))?;
            let payload = chain
                .readable
                .slice(HEADER_LEN..HEADER_LEN + header.len as usize);
            if payload.len() != header.len as usize {
                return Err(DeviceError::guest(
                    "a vsock packet is shorter than its header says",
                ));
            }
            if (header.source_cid, header.target_cid) == (self.guest_cid, HOST_CID) {
                let ports = PortPair {
                    host: header.target_port,
                    guest: header.source_port,
                };
                let token = match self.tokens.get(&ports) {
                    _ if header.kind != STREAM => None,
                    None if header.op == REQUEST => self.connect_to_host(ports, poller),
                    known => known.copied(),
                };
                match token {
                    Some(token) => {
                        self.update(token, poller, |to| to.guest_packet(&header, &payload));
                    }
                    None if header.op == RESET => {}
                    None => self.pending_resets.push_back(ports),
                }
            }
            queue.complete(chain.head, 0)?;
        }
        Ok(())
    }

    fn connect_to_host(&mut self, ports: PortPair, poller: &mut Poller) -> Option<u32> {
        let Ok(stream) = (self.dialer)(ports.host) else {
            self.context
                .events
                .report(MachineEvent::GuestConnected(Channel::Vsock(ports.host)));
            return None;
        };
        self.add(stream, ports, Phase::Responding, poller)
    }

    fn receive(&mut self, queue: &mut Virtqueue, poller: &mut Poller) -> Result<(), DeviceError> {
        while !(self.pending_resets.is_empty() && self.waiting.is_empty())
            && let Some(chain) = queue.pop()?
        {
            let payload = chain.writable.slice(HEADER_LEN..usize::MAX);
            if payload.is_empty() {
                return Err(DeviceError::guest(
                    "a vsock receive buffer has no room for data",
                ));
            }
            let refusal = self.pending_resets.pop_front().map(|ports| {
                (
                    ports,
                    Header {
                        op: RESET,
                        ..Header::default()
                    },
                )
            });
            let packet = refusal.or_else(|| {
                self.last_served = *self
                    .waiting
                    .range(self.last_served + 1..)
                    .chain(&self.waiting)
                    .next()?;
                self.update(self.last_served, poller, |from| {
                    Some((from.ports, from.next_packet(&payload)?))
                })?
            });
            let Some((ports, header)) = packet else {
                queue.put_back(1);
                continue;
            };
            let header = Header {
                source_cid: HOST_CID,
                target_cid: self.guest_cid,
                source_port: ports.host,
                target_port: ports.guest,
                kind: STREAM,
                ..header
            };
            chain.writable.write(0, header.as_bytes());
            queue.complete(chain.head, HEADER_LEN + header.len as usize)?;
        }
        Ok(())
    }

    fn announce_restore(&mut self, queue: &mut Virtqueue) -> Result<(), DeviceError> {
        const TRANSPORT_RESET: [u8; 4] = [0; 4];
        self.restore = match self.restore {
            TransportReset::Unannounced => match queue.pop()? {
                Some(chain) => {
                    let driver_index = queue.driver_index()?;
                    queue.complete(chain.head, chain.writable.write(0, &TRANSPORT_RESET))?;
                    TransportReset::Announced {
                        driver_index,
                        patience_ends: Instant::now() + Duration::from_secs(5),
                    }
                }
                None => TransportReset::Done,
            },
            TransportReset::Announced {
                driver_index,
                patience_ends,
            } if queue.driver_index()? == driver_index && Instant::now() < patience_ends => {
                return Ok(());
            }
            _ => TransportReset::Done,
        };
        Ok(())
    }
}

fn requested_port(line: &[u8]) -> Option<u32> {
    let (verb, port) = str::from_utf8(line)
        .ok()?
        .strip_suffix('\n')?
        .split_once(' ')?;
    port.trim()
        .parse()
        .ok()
        .filter(|_| verb.eq_ignore_ascii_case("CONNECT"))
}

impl Backend for Muxer {
    const ROLE: ThreadRole = ThreadRole::Socket;

    fn prepare(&mut self, poller: &mut Poller) -> io::Result<()> {
        poller.watch(&self.listener, LISTENER, EventSet::IN)
    }

    fn host_event(&mut self, token: u32, events: EventSet, poller: &mut Poller) {
        if token == LISTENER {
            self.accept(poller);
        } else if self
            .update(token, poller, |connection| connection.host_event(events))
            .is_none()
        {
            self.read_handshake(token, poller);
        }
    }

    fn after_events(&mut self, poller: &mut Poller) {
        for (port, stream) in std::mem::take(&mut self.callers) {
            self.connect_to_guest(port, stream, poller);
        }
    }

    fn start(&mut self, _: u64, _: &mut [Virtqueue]) -> Result<(), DeviceError> {
        self.has_driver = true;
        Ok(())
    }

    fn process(
        &mut self,
        queues: &mut [Virtqueue],
        poller: &mut Poller,
    ) -> Result<(), DeviceError> {
        self.announce_restore(&mut queues[EVENTS])?;
        self.transmit(&mut queues[TX], poller)?;
        let held_back = self.pending_resets.len() == MAX_PENDING_RESETS;
        if matches!(self.restore, TransportReset::Done) {
            self.receive(&mut queues[RX], poller)?;
        }
        if held_back && self.pending_resets.len() < MAX_PENDING_RESETS {
            queues[TX].end_round();
        }
        Ok(())
    }

    fn has_unsent(&self) -> bool {
        self.connections
            .values()
            .any(|connection| !connection.backlog.is_empty())
    }

    fn deadline(&self) -> Option<Instant> {
        // The guest's answer brings no kick, as other event buffers are still waiting.
        matches!(self.restore, TransportReset::Announced { .. })
            .then(|| Instant::now() + Duration::from_millis(1))
    }
}

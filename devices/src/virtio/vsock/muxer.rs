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
use super::{Dialer, VsockState};
use crate::platform::{Channel, Report, Role};
use crate::virtio::poller::Poller;
use crate::virtio::worker::Backend;
use crate::virtio::{Fault, Link, Virtqueue};

const RX: usize = 0;
const TX: usize = 1;
const EVENTS: usize = 2;

const LISTENER: u32 = 0;
const FIRST_HOST_PORT: u32 = 1 << 30;

const MAX_CONNECTIONS: usize = 1024;
/// Host clients that have not named a port yet. One more pushes out the oldest.
const MAX_CALLERS: usize = 64;
/// How much the guest may send ahead of the host's reading. Only so many connections get the large
/// window, which with a quarter more for reading ahead bounds the memory of them all to 39 MiB.
const LARGE_WINDOW: u32 = 256 << 10;
const SMALL_WINDOW: u32 = 16 << 10;
const LARGE_WINDOWS: usize = 64;
/// With this many refusals waiting for buffers, the guest's packets are left in their queue.
const MAX_REFUSALS: usize = 256;

/// A restored guest must drop its old connections before it hears of new ones, or it would drop
/// those too.
enum Restore {
    Unannounced,
    /// The guest has acted once it gives the event's buffer back, which moves its index.
    Announced {
        driver_index: u16,
        patience_ends: Instant,
    },
    Done,
}

pub struct Muxer {
    link: Arc<Link>,
    guest_cid: u64,
    listener: UnixListener,
    dialer: Dialer,
    /// Both by token. A caller has the start of its line.
    callers: BTreeMap<u32, (UnixStream, Vec<u8>)>,
    connections: BTreeMap<u32, Connection>,
    tokens: BTreeMap<Ports, u32>,
    /// Connections with something for the guest. They take turns from `last_served` on.
    waiting: BTreeSet<u32>,
    last_served: u32,
    refusals: VecDeque<Ports>,

    last_token: u32,
    next_host_port: u32,
    has_driver: bool,
    restore: Restore,
}

impl Muxer {
    pub fn new(
        link: Arc<Link>,
        guest_cid: u64,
        listener: UnixListener,
        dialer: Dialer,
        saved: Option<VsockState>,
    ) -> Self {
        Self {
            link,
            guest_cid,
            listener,
            dialer,
            callers: BTreeMap::new(),
            connections: BTreeMap::new(),
            tokens: BTreeMap::new(),
            waiting: BTreeSet::new(),
            last_served: 0,
            refusals: VecDeque::new(),

            last_token: LISTENER,
            has_driver: saved.is_some(),
            restore: if saved.is_some() {
                Restore::Unannounced
            } else {
                Restore::Done
            },
            next_host_port: saved.map_or(FIRST_HOST_PORT, |saved| saved.next_host_port),
        }
    }

    pub fn save(&self) -> VsockState {
        VsockState {
            next_host_port: self.next_host_port,
        }
    }

    pub fn reset(&mut self, poller: &mut Poller) {
        for token in self.connections.keys().copied().collect::<Vec<_>>() {
            self.update(token, poller, |connection| {
                connection.phase = Phase::Draining
            });
        }
        self.refusals.clear();
        (self.has_driver, self.restore) = (false, Restore::Done);
    }

    pub fn connect_to_guest(&mut self, port: u32, stream: UnixStream, poller: &mut Poller) {
        let ports = loop {
            let ports = Ports {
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
            if !self.connections.contains_key(&token) && !self.callers.contains_key(&token) {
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
        ports: Ports,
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
            if self.callers.len() == MAX_CALLERS
                && let Some((_, (oldest, _))) = self.callers.pop_first()
            {
                poller.unwatch(&oldest);
            }
            if let Some(token) = self.watch(&stream, poller) {
                self.callers.insert(token, (stream, Vec::new()));
                self.hear_caller(token, poller);
            }
        }
    }

    /// Reads byte by byte, since what follows the line belongs to the guest.
    fn hear_caller(&mut self, token: u32, poller: &mut Poller) {
        let Some((mut stream, mut line)) = self.callers.remove(&token) else {
            return;
        };
        while line.len() < 32 && !line.ends_with(b"\n") {
            let mut byte = [0];
            match stream.read(&mut byte) {
                Ok(1) => line.extend(byte),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.callers.insert(token, (stream, line));
                    return;
                }
                _ => break,
            }
        }
        poller.unwatch(&stream);
        if let Some(port) = requested_port(&line) {
            self.connect_to_guest(port, stream, poller);
        }
    }

    fn transmit(&mut self, queue: &mut Virtqueue, poller: &mut Poller) -> Result<(), Fault> {
        while self.refusals.len() < MAX_REFUSALS
            && let Some(chain) = queue.pop()?
        {
            let header: Header = chain
                .readable
                .read_value(0)
                .ok_or(Fault::guest("a vsock packet has no header"))?;
            let payload = chain
                .readable
                .slice(HEADER_LEN..HEADER_LEN + header.len as usize);
            if payload.len() != header.len as usize {
                return Err(Fault::guest(
                    "a vsock packet is shorter than its header says",
                ));
            }
            if (header.source_cid, header.target_cid) == (self.guest_cid, HOST_CID) {
                let ports = Ports {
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
                    None => self.refusals.push_back(ports),
                }
            }
            queue.complete(chain.head, 0)?;
        }
        Ok(())
    }

    fn connect_to_host(&mut self, ports: Ports, poller: &mut Poller) -> Option<u32> {
        let Ok(stream) = (self.dialer)(ports.host) else {
            self.link
                .platform
                .report(Report::Knock(Channel::Vsock(ports.host)));
            return None;
        };
        self.add(stream, ports, Phase::Responding, poller)
    }

    fn receive(&mut self, queue: &mut Virtqueue, poller: &mut Poller) -> Result<(), Fault> {
        while !(self.refusals.is_empty() && self.waiting.is_empty())
            && let Some(chain) = queue.pop()?
        {
            let payload = chain.writable.slice(HEADER_LEN..usize::MAX);
            if payload.is_empty() {
                return Err(Fault::guest("a vsock receive buffer has no room for data"));
            }
            let refusal = self.refusals.pop_front().map(|ports| {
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

    fn announce_restore(&mut self, queue: &mut Virtqueue) -> Result<(), Fault> {
        const TRANSPORT_RESET: [u8; 4] = [0; 4];
        self.restore = match self.restore {
            Restore::Unannounced => match queue.pop()? {
                Some(chain) => {
                    let driver_index = queue.driver_index()?;
                    queue.complete(chain.head, chain.writable.write(0, &TRANSPORT_RESET))?;
                    Restore::Announced {
                        driver_index,
                        patience_ends: Instant::now() + Duration::from_secs(5),
                    }
                }
                None => Restore::Done,
            },
            Restore::Announced {
                driver_index,
                patience_ends,
            } if queue.driver_index()? == driver_index && Instant::now() < patience_ends => {
                return Ok(());
            }
            _ => Restore::Done,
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
    const ROLE: Role = Role::Socket;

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
            self.hear_caller(token, poller);
        }
    }

    fn start(&mut self, _: u64, _: &mut [Virtqueue]) -> Result<(), Fault> {
        self.has_driver = true;
        Ok(())
    }

    fn process(&mut self, queues: &mut [Virtqueue], poller: &mut Poller) -> Result<(), Fault> {
        self.announce_restore(&mut queues[EVENTS])?;
        self.transmit(&mut queues[TX], poller)?;
        let held_back = self.refusals.len() == MAX_REFUSALS;
        if matches!(self.restore, Restore::Done) {
            self.receive(&mut queues[RX], poller)?;
        }
        if held_back && self.refusals.len() < MAX_REFUSALS {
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
        matches!(self.restore, Restore::Announced { .. })
            .then(|| Instant::now() + Duration::from_millis(1))
    }
}

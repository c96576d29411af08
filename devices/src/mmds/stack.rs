//! The network stack of the metadata service. With smoltcp, it answers ARP and TCP as a host on the
//! guest's link would.

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::socket::tcp;
use smoltcp::time::{Duration, Instant as StackTime};
use smoltcp::wire::{EthernetAddress, IpCidr};

use super::Store;
use super::service::{MAX_REQUEST_LEN, Service};
use crate::Buffers;
use crate::backlog::Backlog;

const DEFAULT_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);
const MAC: EthernetAddress = EthernetAddress([0x06, 0x01, 0x23, 0x45, 0x67, 0x01]);
const FRAME_LEN: usize = 1514;
const MAX_CONNECTIONS: usize = 32;
const MAX_QUEUED_FRAMES: usize = 64;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// One TCP socket, with its partial request and unsent response.
struct Connection {
    handle: SocketHandle,
    has_had_peer: bool,
    request: Vec<u8>,
    response: Backlog,
    closing: bool,
}

/// The metadata service on one network interface. The device hands it the guest's frames, and takes
/// its frames for the guest.
pub struct Stack {
    address: Ipv4Addr,
    epoch: Instant,
    frames: FrameQueues,
    interface: Interface,
    sockets: SocketSet<'static>,
    connections: Vec<Connection>,
    service: Service,
    next_poll: Option<Instant>,
}

impl Stack {
    pub fn new(store: Arc<Mutex<Store>>, config: &spec::MmdsConfig) -> Self {
        let (address, mut frames) = (
            config.ipv4_address.unwrap_or(DEFAULT_ADDRESS),
            FrameQueues::default(),
        );
        let mut interface = Interface::new(Config::new(MAC.into()), &mut frames, StackTime::ZERO);
        // With a prefix of zero the guest is a neighbour, whatever its address.
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(address.into(), 0)]));
        Self {
            address,
            epoch: Instant::now(),
            frames,
            interface,
            sockets: SocketSet::new(Vec::new()),
            connections: Vec::new(),
            service: Service::new(store, config),
            next_poll: None,
        }
    }

    /// Takes a frame from the guest if it is for the service, and says whether it was.
    pub(crate) fn intercept(&mut self, frame: &Buffers<'_>) -> bool {
        let target = match frame.read_value::<[u8; 2]>(12) {
            Some([0x08, 0x00]) => frame.read_value(30),
            Some([0x08, 0x06]) => frame.read_value(38),
            _ => None,
        };
        if target != Some(self.address.octets()) {
            return false;
        }
        // A guest with no route of its own to the service sends to its gateway.
        let mut frame = frame.to_vec(FRAME_LEN + MAX_REQUEST_LEN);
        frame[..6].copy_from_slice(&MAC.0);
        self.frames.received = Some(frame);
        self.poll();
        self.frames.received = None;
        true
    }

    /// The next frame for the guest.
    pub(crate) fn next_frame(&mut self) -> Option<Vec<u8>> {
        if self.frames.sent.is_empty() && self.next_poll.is_some_and(|due| due <= Instant::now()) {
            self.poll();
        }
        self.frames.sent.pop_front()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.next_poll
    }

    fn poll(&mut self) {
        let now = StackTime::from_micros(self.epoch.elapsed().as_micros() as i64);
        self.listen();
        self.interface
            .poll(now, &mut self.frames, &mut self.sockets);
        for connection in &mut self.connections {
            connection.serve(self.sockets.get_mut(connection.handle), &mut self.service);
        }
        self.interface
            .poll(now, &mut self.frames, &mut self.sockets);
        let delay = self.interface.poll_delay(now, &self.sockets);
        self.next_poll = delay.map(|delay| Instant::now() + std::time::Duration::from(delay));
    }

    /// Drops finished connections, and keeps one socket listening while there is room.
    fn listen(&mut self) {
        self.connections.retain(|connection| {
            let socket = self.sockets.get::<tcp::Socket>(connection.handle);
            // After a handshake that is reset, smoltcp listens again but keeps the old window, with
            // which the next client could make it panic.
            let open = socket.is_open() && !(connection.has_had_peer && socket.is_listening());
            if !open {
                self.sockets.remove(connection.handle);
            }
            open
        });
        let listens = |connection: &Connection| {
            self.sockets
                .get::<tcp::Socket>(connection.handle)
                .is_listening()
        };
        if self.connections.len() < MAX_CONNECTIONS && !self.connections.iter().any(listens) {
            let buffer = || tcp::SocketBuffer::new(vec![0; MAX_REQUEST_LEN]);
            let mut socket = tcp::Socket::new(buffer(), buffer());
            socket.listen(80).expect("the socket is new");
            socket.set_timeout(Some(IDLE_TIMEOUT));
            socket.set_nagle_enabled(false);
            // With a hop limit of 1, a router in the guest cannot forward metadata to another machine.
            socket.set_hop_limit(Some(1));
            let (handle, response) = (self.sockets.add(socket), Backlog::default());
            self.connections.push(Connection {
                handle,
                has_had_peer: false,
                request: Vec::new(),
                response,
                closing: false,
            });
        }
    }
}

impl Connection {
    fn serve(&mut self, socket: &mut tcp::Socket<'_>, service: &mut Service) {
        self.has_had_peer |= !socket.is_listening();
        if !socket.may_send() {
            return;
        }
        loop {
            let _ = self.response.flush(|bytes| match socket.send_slice(bytes) {
                Ok(sent @ 1..) => Ok(sent),
                _ => Err(std::io::ErrorKind::WouldBlock.into()),
            });
            if !self.response.is_empty() {
                return;
            }
            if self.closing {
                return socket.close();
            }
            let mut chunk = [0; MAX_REQUEST_LEN];
            let len = socket
                .recv_slice(&mut chunk[self.request.len()..])
                .unwrap_or(0);
            self.request.extend(&chunk[self.request.len()..][..len]);
            match service.respond(&self.request) {
                Some(response) => {
                    self.response.push(&response.bytes);
                    self.request.drain(..response.consumed.unwrap_or(0));
                    self.closing = response.consumed.is_none();
                }
                None if socket.may_recv() => return,
                None => self.closing = true,
            }
        }
    }
}

/// What smoltcp sees as its Ethernet device: one frame from the guest, and the frames for it.
#[derive(Default)]
struct FrameQueues {
    received: Option<Vec<u8>>,
    sent: VecDeque<Vec<u8>>,
}

struct ReceiveToken(Vec<u8>);
struct TransmitToken<'a>(&'a mut VecDeque<Vec<u8>>);

impl phy::Device for FrameQueues {
    type RxToken<'a> = ReceiveToken;
    type TxToken<'a> = TransmitToken<'a>;

    fn receive(&mut self, now: StackTime) -> Option<(ReceiveToken, TransmitToken<'_>)> {
        self.received
            .take()
            .map(ReceiveToken)
            .zip(self.transmit(now))
    }

    fn transmit(&mut self, _: StackTime) -> Option<TransmitToken<'_>> {
        (self.sent.len() < MAX_QUEUED_FRAMES).then_some(TransmitToken(&mut self.sent))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ethernet;
        capabilities.max_transmission_unit = FRAME_LEN;
        // A guest with checksum offload leaves that work to the device.
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}

impl phy::RxToken for ReceiveToken {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for TransmitToken<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        let mut frame = vec![0; len];
        let result = fill(&mut frame);
        self.0.push_back(frame);
        result
    }
}

#[cfg(test)]
mod tests {
    use etherparse::{PacketBuilder, TcpHeader};

    use super::*;

    const GUEST_MAC: [u8; 6] = [6, 0, 0, 0, 0, 2];
    const SERVICE: [u8; 4] = [169, 254, 7, 7];
    const SYN: u8 = 2;
    const RST: u8 = 4;

    /// Returns how many frames came back.
    fn send(stack: &mut Stack, mut frame: Vec<u8>) -> usize {
        assert!(stack.intercept(&Buffers::from(&mut frame[..])));
        std::iter::from_fn(|| stack.next_frame()).count()
    }

    fn arp(host: u8) -> Vec<u8> {
        let (all, request) = (&[0xff; 6][..], &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1]);
        [
            all,
            &GUEST_MAC,
            request,
            &GUEST_MAC,
            &[10, 0, 0, host],
            all,
            &SERVICE,
        ]
        .concat()
    }

    fn segment(host: u8, flags: u8, sequence: u32, payload: &[u8]) -> Vec<u8> {
        let mut header = TcpHeader::new(1000, 80, sequence, 1000);
        [header.syn, header.rst] = [SYN, RST].map(|flag| flags & flag != 0);
        let packet = PacketBuilder::ethernet2(GUEST_MAC, MAC.0).ipv4([10, 0, 0, host], SERVICE, 1);
        let mut frame = Vec::new();
        packet
            .tcp_header(header)
            .write(&mut frame, payload)
            .unwrap();
        frame
    }

    #[test]
    fn a_handshake_that_is_reset_leaves_nothing_to_the_next() {
        let config = spec::MmdsConfig {
            ipv4_address: Some(SERVICE.into()),
            ..Default::default()
        };
        let mut stack = Stack::new(Arc::new(Mutex::new(Store::new(0))), &config);
        assert_eq!(send(&mut stack, arp(2)), 1);
        assert_eq!(send(&mut stack, segment(2, SYN, 0, b"")), 1);
        send(&mut stack, segment(2, RST, 1, b""));
        // The stack has no ARP entry for this host, so its handshake stays unanswered.
        send(&mut stack, segment(3, SYN, 100_000, b""));
        send(&mut stack, segment(3, RST, 100_001 + (1 << 31), b"text"));
        send(&mut stack, segment(3, RST, 100_001, b""));
        assert_eq!(send(&mut stack, segment(2, SYN, 0, b"")), 1);
    }
}

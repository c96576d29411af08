//! A vsock connection whose two ends go at any pace.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use husk_rig::vsock::{HEADER_LEN, Op, Packet, RX, TX};
use husk_rig::{Part, Rig, Wiring, catalog};
use husk_tests::{random_bytes, wait_for, wait_until};
use proptest::collection::vec;
use proptest::prelude::*;

use super::{seeded, wiring};

const NO_SEND: u32 = 2;

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn a_vsock_stream_arrives_whole_under_any_credit_pattern(
        wiring in wiring(),
        features in any::<u64>(),
        lens in [0..700_000usize, 0..700_000],
        moves in vec(vsock_move(), 0..300),
        last_buffer_len in 16_000..300_000u32,
    ) {
        let [upward, downward] = [0, 1].map(|way| random_bytes(way as u64, lens[way]));
        let mut stream = Stream::open(wiring, features, &upward, &downward);
        moves.into_iter().for_each(|next| stream.make(next));
        stream.finish(last_buffer_len);
        prop_assert!(stream.host_got == upward);
        prop_assert!(stream.guest_got == downward);
    }
}

/// The device's thread often hears of the client before it hears of the driver.
#[test]
fn a_client_that_connects_just_after_the_driver_has_started_reaches_the_guest() {
    let listener = catalog::listener();
    let address = listener.local_addr().unwrap();
    let mut rig = Rig::new(Wiring::Mmio, catalog::vsock(listener).0);
    for port in 1..=500 {
        rig.initialise(u64::MAX);
        let mut client = UnixStream::connect_addr(&address).unwrap();
        let line = format!("CONNECT {port}\n");
        client.write_all(line.as_bytes()).unwrap();
        client.set_nonblocking(true).unwrap();
        rig.offer(RX, &[Part::Writable(4096)]);
        let request = wait_for("the request", || {
            assert!(client.read(&mut [0]).is_err(), "client {port} was refused");
            Packet::decode(&rig.take(RX)?)
        });
        assert_eq!((request.op, request.guest_port), (Op::Request, port));
    }
}

#[derive(Clone, Copy, Debug)]
enum Move {
    HostWrites(usize),
    HostReads(usize),
    GuestSends(usize),
    /// The program in the guest reads this much, and the driver tells the device or not.
    GuestReads(usize, bool),
    GuestResizes(u32),
    GuestOffersBuffer(usize),
    GuestAsksForCredit,
    PauseAndResume,
}

fn vsock_move() -> impl Strategy<Value = Move> {
    let len = || prop_oneof![1..16usize, 1..5_000usize, 1..65_536usize];
    prop_oneof![
        3 => len().prop_map(Move::HostWrites),
        1 => len().prop_map(Move::HostReads),
        4 => len().prop_map(Move::GuestSends),
        2 => (len(), any::<bool>()).prop_map(|(len, tells)| Move::GuestReads(len, tells)),
        1 => prop_oneof![0..4u32, 0..300_000u32, Just(u32::MAX)].prop_map(Move::GuestResizes),
        4 => len().prop_map(Move::GuestOffersBuffer),
        1 => Just(Move::GuestAsksForCredit),
        1 => Just(Move::PauseAndResume),
    ]
}

/// Both ends of one connection.
struct Stream<'a> {
    rig: Rig,
    host: UnixStream,
    host_unsent: &'a [u8],
    host_got: Vec<u8>,
    guest_unsent: &'a [u8],
    guest_sent: usize,
    guest_got: Vec<u8>,
    guest_forwarded: usize,
    guest_buffer_len: u32,
    device_forwarded: usize,
    device_buffer_len: u32,
    /// How far into its stream the device has ever been allowed.
    device_allowed: usize,
    guest_heard_end: bool,
}

impl<'a> Stream<'a> {
    fn open(wiring: Wiring, features: u64, upward: &'a [u8], downward: &'a [u8]) -> Self {
        let (recipe, accepted) = catalog::vsock(catalog::listener());
        let mut rig = Rig::new(wiring, recipe);
        rig.initialise(features);
        rig.offer(TX, &[Part::Readable(&packet(Op::Request).encode())]);
        rig.offer(RX, &[Part::Writable(4096)]);
        let response = Packet::decode(&wait_for("the response", || rig.take(RX))).unwrap();
        assert_eq!(response.op, Op::Response);
        Self {
            rig,
            host: accepted.recv().unwrap(),
            host_unsent: downward,
            host_got: Vec::new(),
            guest_unsent: upward,
            guest_sent: 0,
            guest_got: Vec::new(),
            guest_forwarded: 0,
            guest_buffer_len: 0,
            device_forwarded: 0,
            device_buffer_len: response.buffer_len,
            device_allowed: 0,
            guest_heard_end: false,
        }
    }

    fn send(&mut self, packet: Packet) {
        let bytes = Packet {
            buffer_len: self.guest_buffer_len,
            forwarded: self.guest_forwarded as u32,
            ..packet
        }
        .encode();
        let (header, data) = bytes.split_at(HEADER_LEN);
        self.device_allowed = self
            .device_allowed
            .max(self.guest_forwarded + self.guest_buffer_len as usize);
        wait_until("room to send", || {
            while self.rig.take(TX).is_some() {}
            self.rig.offer(TX, &[header, data].map(Part::Readable))
        });
    }

    fn receive(&mut self) {
        while let Some(bytes) = self.rig.take(RX) {
            let packet = Packet::decode(&bytes).expect("a well-formed packet");
            self.device_forwarded = packet.forwarded as usize;
            self.device_buffer_len = packet.buffer_len;
            match packet.op {
                Op::Data if !self.guest_heard_end => self.guest_got.extend(packet.data),
                Op::Shutdown => self.guest_heard_end |= packet.flags & NO_SEND != 0,
                Op::CreditUpdate => {}
                op => panic!("the device sent {op:?}"),
            }
            assert!(
                self.guest_got.len() <= self.device_allowed,
                "past the credit"
            );
        }
    }

    /// Returns whether the guest's stream has ended.
    fn host_reads(&mut self, len: usize) -> bool {
        match (&self.host)
            .take(len as u64)
            .read_to_end(&mut self.host_got)
        {
            Err(error) if error.kind() == ErrorKind::WouldBlock => false,
            read => read.unwrap() < len,
        }
    }

    fn make(&mut self, next: Move) {
        self.receive();
        match next {
            Move::HostWrites(_) if self.host_unsent.is_empty() => {}
            Move::HostWrites(len) => {
                let piece = &self.host_unsent[..len.min(self.host_unsent.len())];
                let written = self.host.write(piece).unwrap_or(0);
                self.host_unsent = &self.host_unsent[written..];
            }
            Move::HostReads(len) => drop(self.host_reads(len)),
            Move::GuestSends(len) => {
                // Linux sends no further ahead than its own buffer is long.
                let window = self.device_buffer_len.min(self.guest_buffer_len) as usize;
                let credit = (self.device_forwarded + window).saturating_sub(self.guest_sent);
                let len = len.min(credit).min(self.guest_unsent.len());
                if len != 0 {
                    let data = self.guest_unsent.split_off(..len).unwrap().into();
                    self.guest_sent += len;
                    self.send(Packet {
                        data,
                        ..packet(Op::Data)
                    });
                }
            }
            Move::GuestReads(len, tells) => {
                self.guest_forwarded = self.guest_got.len().min(self.guest_forwarded + len);
                if tells {
                    self.send(packet(Op::CreditUpdate));
                }
            }
            Move::GuestResizes(len) => {
                self.guest_buffer_len = len;
                self.send(packet(Op::CreditUpdate));
            }
            Move::GuestOffersBuffer(len) => {
                self.rig.offer(RX, &[Part::Writable(HEADER_LEN + len)]);
            }
            Move::GuestAsksForCredit => self.send(packet(Op::CreditRequest)),
            Move::PauseAndResume => self.rig.settle(),
        }
    }

    /// Moves the rest and closes both ways. The guest sends nothing that it need not, so that no
    /// kick hides a wake-up that the device has missed.
    fn finish(&mut self, buffer_len: u32) {
        const MOST: usize = 64 << 10;
        self.make(Move::GuestResizes(buffer_len));
        let mut guest_has_shut = false;
        wait_until("both streams to end", || {
            for _ in 0..16 {
                self.receive();
                if self.guest_forwarded < self.guest_got.len() {
                    self.make(Move::GuestReads(MOST * 16, true));
                }
                self.make(Move::HostWrites(MOST));
                self.make(Move::GuestOffersBuffer(MOST));
                self.make(Move::GuestSends(MOST));
            }
            if self.host_unsent.is_empty() {
                self.host.shutdown(Shutdown::Write).unwrap();
            }
            if self.guest_unsent.is_empty() && !std::mem::replace(&mut guest_has_shut, true) {
                self.send(Packet {
                    flags: NO_SEND,
                    ..packet(Op::Shutdown)
                });
            }
            self.host_reads(MOST * 16) && self.guest_heard_end
        });
    }
}

fn packet(op: Op) -> Packet {
    Packet {
        guest_port: 1000,
        host_port: 9,
        op,
        flags: 0,
        buffer_len: 0,
        forwarded: 0,
        data: Vec::new(),
    }
}

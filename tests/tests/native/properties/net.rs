//! Frames for a guest whose receive buffers are of any size.

use std::net::UdpSocket;

use husk_rig::{Part, Rig, catalog};
use husk_tests::{Netns, random_bytes, wait_for};
use proptest::collection::vec;
use proptest::prelude::*;

use super::{seeded, tap, wiring};

const RX: usize = 0;
const BUFFER_COUNT: usize = 10;
/// Of virtio, Ethernet, IPv4 and UDP.
const HEADERS_LEN: usize = 12 + 14 + 20 + 8;

fn next_frame(rig: &mut Rig, buffer_len: usize) -> Vec<u8> {
    let mut next_buffer = || {
        while rig.offer(RX, &[Part::Writable(buffer_len)]) {}
        wait_for("a frame", || rig.take(RX))
    };
    let mut frame = next_buffer();
    for _ in 1..frame[BUFFER_COUNT] {
        frame.extend(next_buffer());
    }
    frame
}

#[test]
fn frames_arrive_whole_and_in_order_whatever_their_sizes() {
    let netns = Netns::new();
    let tap = tap(&netns, "tap0");
    netns.shell(
        "ip link set tap0 mtu 65000 addrgenmode none; ip link set tap0 up
        ip address add 10.0.0.1/24 dev tap0
        ip neighbour add 10.0.0.2 lladdr 06:00:00:00:00:02 dev tap0",
    );
    let socket = netns.enter(|| UdpSocket::bind("10.0.0.1:9").unwrap());
    // Long runs of short frames, which the device reads in another way.
    let len = prop_oneof![20 => 0..1400usize, 1 => 0..60_000usize];
    proptest!(seeded(24), |(wiring in wiring(), buffer_len in 2000..9000usize, lens in vec(len, 0..150))| {
        let mut rig = Rig::new(wiring, catalog::net(tap.try_clone().unwrap(), None));
        let datagrams = Vec::from_iter((0..).zip(lens).map(|(seed, len)| random_bytes(seed, len)));
        for datagram in &datagrams {
            socket.send_to(datagram, "10.0.0.2:9").unwrap();
        }
        for datagram in datagrams {
            prop_assert!(next_frame(&mut rig, buffer_len)[HEADERS_LEN..] == datagram);
        }
    });
}

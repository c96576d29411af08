//! The responder that answers a guest's DHCP, DHCPv6, ARP and neighbour discovery.
#![no_main]

use std::sync::LazyLock;

use arbitrary::Arbitrary;
use etherparse::{IpNumber, PacketBuilder, SlicedPacket};
use husk_fuzz::GUEST_MAC;
use launcher::{Dns, GuestInterface, Responder};
use serde_json::json;

const MTU: usize = 1400;

static POD: LazyLock<(GuestInterface, Dns)> = LazyLock::new(|| {
    let mac = "02:00:00:00:00:01";
    let interface = json!({
        "name": "tap0", "mac": "06:00:00:00:00:02", "mtu": MTU, "queue_pairs": 1, "vhost": false,
        "addresses": ["10.1.2.3/32", "fd00::3/64"],
        "routes": [
            {"destination": "10.1.0.1/32"},
            {"destination": "0.0.0.0/0", "gateway": "10.1.0.1"},
            {"destination": "::/0", "gateway": "fd00::1"},
        ],
        "neighbours": [{"address": "10.1.0.1", "mac": mac}, {"address": "fe80::1", "mac": mac}],
        "routers": [{"gateway": "fd00::1", "link_local": "fe80::1"}],
    });
    let search: Vec<_> = (0..30).map(|n| format!("{n:040}.example")).collect();
    let search = search.join(" ");
    let resolv_conf = format!("nameserver 10.96.0.10\nnameserver fd00::a\nsearch {search}");
    let dns = Dns::new(&resolv_conf, Some("vm".into()));
    (serde_json::from_value(interface).unwrap(), dns)
});

#[derive(Arbitrary, Debug)]
enum Layer {
    Ethernet,
    Dhcp4,
    Dhcp4Options,
    Dhcp6,
    Icmp6,
}

libfuzzer_sys::fuzz_target!(|input: (Layer, &[u8])| {
    let (layer, bytes) = input;
    let ethernet = || PacketBuilder::ethernet2(GUEST_MAC, [0xff; 6]);
    let dhcp4 = ethernet().ipv4([0; 4], [0xff; 4], 1).udp(68, 67);
    let ipv6 = ethernet().ipv6([0xfe; 16], [0xff; 16], 255);
    let mut frame = Vec::new();
    match layer {
        Layer::Ethernet => frame.extend(bytes),
        Layer::Dhcp4 => dhcp4.write(&mut frame, bytes).unwrap(),
        Layer::Dhcp4Options => {
            let message = [&[1, 1, 6][..], &[0; 233], &[99, 130, 83, 99], bytes].concat();
            dhcp4.write(&mut frame, &message).unwrap();
        }
        Layer::Dhcp6 => ipv6.udp(546, 547).write(&mut frame, bytes).unwrap(),
        Layer::Icmp6 => ipv6.write(&mut frame, IpNumber::IPV6_ICMP, bytes).unwrap(),
    }
    for reply in Responder::answer(&POD.0, &POD.1, &frame) {
        SlicedPacket::from_ethernet(&reply).unwrap();
        assert!(reply.len() <= 14 + MTU, "a reply of {} bytes", reply.len());
    }
});

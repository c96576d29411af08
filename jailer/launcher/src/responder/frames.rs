//! The addresses and ports that the responder's frames come from.

use std::net::{Ipv4Addr, Ipv6Addr};

use etherparse::PacketBuilder;

/// The responder's own addresses. Frames reach it by protocol, so nothing needs to route to them.
pub const OWN_MAC: [u8; 6] = [0x02, b'h', b'u', b's', b'k', 0];
pub const OWN_IPV6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0x6875, 0x736b, 0, 0);
pub const BROADCAST: [u8; 6] = [0xff; 6];

pub const DHCP_SERVER_PORT: u16 = 67;
pub const DHCP_CLIENT_PORT: u16 = 68;
pub const DHCPV6_CLIENT_PORT: u16 = 546;
pub const DHCPV6_SERVER_PORT: u16 = 547;

/// A DHCP reply to the machine at `mac`.
pub fn udp4_frame(mac: [u8; 6], from: Ipv4Addr, to: Ipv4Addr, payload: &[u8]) -> Option<Vec<u8>> {
    let builder = PacketBuilder::ethernet2(OWN_MAC, mac)
        .ipv4(from.octets(), to.octets(), 64)
        .udp(DHCP_SERVER_PORT, DHCP_CLIENT_PORT);
    let mut frame = Vec::new();
    builder.write(&mut frame, payload).ok().map(|()| frame)
}

/// A DHCPv6 reply to the machine at `mac`.
pub fn udp6_frame(mac: [u8; 6], to: Ipv6Addr, payload: &[u8]) -> Option<Vec<u8>> {
    let builder = PacketBuilder::ethernet2(OWN_MAC, mac)
        .ipv6(OWN_IPV6.octets(), to.octets(), 64)
        .udp(DHCPV6_SERVER_PORT, DHCPV6_CLIENT_PORT);
    let mut frame = Vec::new();
    builder.write(&mut frame, payload).ok().map(|()| frame)
}

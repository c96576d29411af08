//! ARP, neighbour discovery and router advertisements (RFC 4861, 4191 and 8106).

use std::net::{IpAddr, Ipv6Addr};

use etherparse::{ArpOperation, ArpPacket, ArpPacketSlice, PacketBuilder};
use ipnet::IpNet;

use super::dhcp6::ipv6;
use super::frames::{OWN_IPV6, OWN_MAC};
use super::names;
use crate::{Dns, GuestInterface};

pub const ROUTER_SOLICITATION: u8 = 133;
const ROUTER_ADVERTISEMENT: u8 = 134;
pub const NEIGHBOUR_SOLICITATION: u8 = 135;
const NEIGHBOUR_ADVERTISEMENT: u8 = 136;

mod option {
    pub const SOURCE_MAC: u8 = 1;
    pub const TARGET_MAC: u8 = 2;
    pub const PREFIX: u8 = 3;
    pub const MTU: u8 = 5;
    pub const ROUTE: u8 = 24;
    pub const DNS_SERVERS: u8 = 25;
    pub const SEARCH_LIST: u8 = 31;
}

const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const ALL_NODES_MAC: [u8; 6] = [0x33, 0x33, 0, 0, 0, 1];
const INFINITE_LIFETIME: [u8; 4] = [0xff; 4];
/// The longest that RFC 4861 allows, in seconds.
const ROUTER_LIFETIME: u16 = 9000;
/// The flags that send the guest to DHCPv6 for its address and its other settings.
const MANAGED_AND_OTHER: u8 = 0xc0;
const ON_LINK: u8 = 0x80;
const ROUTER_SOLICITED_OVERRIDE: u8 = 0xe0;
/// What IPv6's smallest MTU leaves after the IPv6 and ICMPv6 headers.
const MAX_BODY: usize = 1280 - 48;

fn known_mac(interface: &GuestInterface, address: IpAddr) -> Option<[u8; 6]> {
    interface
        .neighbours
        .iter()
        .find(|neighbour| neighbour.address == address)
        .map(|neighbour| neighbour.mac.0)
}

pub fn answer_arp(
    interface: &GuestInterface,
    guest: [u8; 6],
    request: &ArpPacketSlice,
) -> Option<Vec<u8>> {
    let target = <[u8; 4]>::try_from(request.target_protocol_addr()).ok()?;
    let mac = known_mac(interface, target.into())
        .filter(|_| request.operation() == ArpOperation::REQUEST)?;
    let reply = ArpPacket::new(
        request.hw_addr_type(),
        request.proto_addr_type(),
        ArpOperation::REPLY,
        &mac,
        &target,
        request.sender_hw_addr(),
        request.sender_protocol_addr(),
    );
    let mut frame = Vec::new();
    PacketBuilder::ethernet2(mac, guest)
        .arp(reply.ok()?)
        .write(&mut frame)
        .ok()
        .map(|()| frame)
}

pub fn answer_solicitation(
    interface: &GuestInterface,
    guest: [u8; 6],
    solicitor: Ipv6Addr,
    body: &[u8],
) -> Option<Vec<u8>> {
    let target = Ipv6Addr::from(*body.first_chunk::<16>()?);
    let mac = known_mac(interface, target.into()).filter(|_| !solicitor.is_unspecified())?;
    let mut body = target.octets().to_vec();
    push(&mut body, option::TARGET_MAC, &[&mac]);
    icmp_frame(
        target,
        (guest, solicitor),
        NEIGHBOUR_ADVERTISEMENT,
        [ROUTER_SOLICITED_OVERRIDE, 0, 0, 0],
        &body,
    )
}

/// One advertisement for each gateway; where there is none, one that offers no route.
pub fn advertise(interface: &GuestInterface, dns: &Dns) -> Vec<Vec<u8>> {
    if ipv6(interface.addresses.iter().map(IpNet::addr))
        .next()
        .is_none()
    {
        return Vec::new();
    }
    let routers = interface
        .routers
        .iter()
        .map(|router| (router.link_local, Some(router.gateway)));
    let senders = routers.chain(interface.routers.is_empty().then_some((OWN_IPV6, None)));
    senders
        .filter_map(|(sender, gateway)| advertisement(interface, dns, sender, gateway))
        .collect()
}

fn advertisement(
    interface: &GuestInterface,
    dns: &Dns,
    sender: Ipv6Addr,
    gateway: Option<Ipv6Addr>,
) -> Option<Vec<u8>> {
    // Zero leaves the guest's reachability and retransmission timers alone.
    let mut body = vec![0; 8];
    if let Some(mac) = known_mac(interface, sender.into()) {
        push(&mut body, option::SOURCE_MAC, &[&mac]);
    }
    push(
        &mut body,
        option::MTU,
        &[&[0, 0], &interface.mtu.to_be_bytes()],
    );
    let mut lifetime = 0;
    for route in &interface.routes {
        let IpNet::V6(destination) = route.destination else {
            continue;
        };
        let (len, prefix) = (destination.prefix_len(), destination.network().octets());
        match route.gateway {
            None => push(
                &mut body,
                option::PREFIX,
                &[
                    &[len, ON_LINK],
                    &INFINITE_LIFETIME,
                    &INFINITE_LIFETIME,
                    &[0; 4],
                    &prefix,
                ],
            ),
            via if via != gateway.map(IpAddr::V6) => {}
            Some(_) if len == 0 => lifetime = ROUTER_LIFETIME,
            Some(_) => push(
                &mut body,
                option::ROUTE,
                &[&[len, 0], &INFINITE_LIFETIME, &prefix],
            ),
        }
    }
    let servers: Vec<u8> = ipv6(dns.servers.iter().copied())
        .take(8)
        .flat_map(|server| server.octets())
        .collect();
    if !servers.is_empty() {
        push(
            &mut body,
            option::DNS_SERVERS,
            &[&[0, 0], &INFINITE_LIFETIME, &servers],
        );
    }
    let search = names::plain(&dns.search, MAX_BODY.saturating_sub(body.len() + 16));
    if !search.is_empty() {
        push(
            &mut body,
            option::SEARCH_LIST,
            &[&[0, 0], &INFINITE_LIFETIME, &search],
        );
    }
    let [l0, l1] = lifetime.to_be_bytes();
    icmp_frame(
        sender,
        (ALL_NODES_MAC, ALL_NODES),
        ROUTER_ADVERTISEMENT,
        [64, MANAGED_AND_OTHER, l0, l1],
        &body,
    )
}

/// Adds an option, whose length counts in units of 8 bytes.
fn push(body: &mut Vec<u8>, kind: u8, parts: &[&[u8]]) {
    let value = parts.concat();
    let units = (2 + value.len()).div_ceil(8);
    let end = body.len() + units * 8;
    body.extend([kind, units as u8]);
    body.extend(value);
    body.resize(end, 0);
}

fn icmp_frame(
    from: Ipv6Addr,
    (mac, to): ([u8; 6], Ipv6Addr),
    kind: u8,
    header: [u8; 4],
    body: &[u8],
) -> Option<Vec<u8>> {
    // Receivers drop discovery packets with any other hop limit.
    let builder = PacketBuilder::ethernet2(OWN_MAC, mac)
        .ipv6(from.octets(), to.octets(), 255)
        .icmpv6_raw(kind, 0, header);
    let mut frame = Vec::new();
    builder.write(&mut frame, body).ok().map(|()| frame)
}

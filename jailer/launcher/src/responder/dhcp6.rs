//! DHCP for IPv6 (RFC 8415), with leases that never end.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;

use super::frames::OWN_MAC;
use super::names;
use crate::{Dns, GuestInterface};

const SOLICIT: u8 = 1;
const ADVERTISE: u8 = 2;
const REQUEST: u8 = 3;
const CONFIRM: u8 = 4;
const RENEW: u8 = 5;
const REBIND: u8 = 6;
const REPLY: u8 = 7;
const RELEASE: u8 = 8;
const DECLINE: u8 = 9;
const INFORMATION_REQUEST: u8 = 11;

mod option {
    pub const CLIENT_ID: u16 = 1;
    pub const SERVER_ID: u16 = 2;
    pub const ASSOCIATION: u16 = 3;
    pub const ADDRESS: u16 = 5;
    pub const PREFERENCE: u16 = 7;
    pub const STATUS: u16 = 13;
    pub const RAPID_COMMIT: u16 = 14;
    pub const DNS_SERVERS: u16 = 23;
    pub const SEARCH_LIST: u16 = 24;
    pub const FULL_NAME: u16 = 39;
}

const SUCCESS: [u8; 2] = [0, 0];
const NOT_ON_LINK: [u8; 2] = [0, 4];
const INFINITE_LIFETIME: [u8; 4] = [0xff; 4];
/// What IPv6's smallest MTU leaves for a UDP payload.
const MAX_MESSAGE: usize = 1280 - 48;
/// Bounds what a reply repeats from a request.
const MAX_ID_LEN: usize = 130;
const MAX_STALE_ADDRESSES: usize = 4;

/// The message that answers a DHCPv6 message.
pub fn answer(interface: &GuestInterface, dns: &Dns, request: &[u8]) -> Option<Vec<u8>> {
    let leases: Vec<_> = ipv6(interface.addresses.iter().map(IpNet::addr)).collect();
    let (&[kind, t0, t1, t2], rest) = request.split_first_chunk().filter(|_| !leases.is_empty())?;
    let option_value = |wanted| {
        options(rest)
            .find(|(code, _)| *code == wanted)
            .map(|(_, value)| value)
    };
    let association =
        option_value(option::ASSOCIATION).and_then(|value| value.split_at_checked(12));
    let stale: Vec<_> = options(association.unwrap_or_default().1)
        .filter(|(code, _)| *code == option::ADDRESS)
        .filter_map(|(_, value)| value.first_chunk::<16>().copied().map(Ipv6Addr::from))
        .filter(|address| !leases.contains(address))
        .take(MAX_STALE_ADDRESSES)
        .collect();

    let rapid = kind == SOLICIT && option_value(option::RAPID_COMMIT).is_some();
    let mut reply = vec![
        if kind == SOLICIT && !rapid {
            ADVERTISE
        } else {
            REPLY
        },
        t0,
        t1,
        t2,
    ];
    push(
        &mut reply,
        option::SERVER_ID,
        &[&[0, 3, 0, 1], &OWN_MAC[..]].concat(),
    );
    if let Some(id) = option_value(option::CLIENT_ID).filter(|id| id.len() <= MAX_ID_LEN) {
        push(&mut reply, option::CLIENT_ID, id);
    }
    match kind {
        SOLICIT if rapid => push(&mut reply, option::RAPID_COMMIT, &[]),
        // The highest preference spares the client its wait for other servers.
        SOLICIT => push(&mut reply, option::PREFERENCE, &[255]),
        REQUEST | RENEW | REBIND | INFORMATION_REQUEST => {}
        CONFIRM | RELEASE | DECLINE => {
            let moved = kind == CONFIRM && !stale.is_empty();
            push(
                &mut reply,
                option::STATUS,
                if moved { &NOT_ON_LINK } else { &SUCCESS },
            );
            return Some(reply);
        }
        _ => return None,
    }
    if let Some((fixed, _)) = association {
        let mut value = [&fixed[..4], &INFINITE_LIFETIME, &INFINITE_LIFETIME].concat();
        let current = leases.iter().map(|address| (address, INFINITE_LIFETIME));
        let withdrawn = stale
            .iter()
            .filter(|_| matches!(kind, RENEW | REBIND))
            .map(|address| (address, [0; 4]));
        for (address, lifetime) in current.chain(withdrawn) {
            push(
                &mut value,
                option::ADDRESS,
                &[&address.octets()[..], &lifetime, &lifetime].concat(),
            );
        }
        push(&mut reply, option::ASSOCIATION, &value);
    }

    let servers: Vec<u8> = ipv6(dns.servers.iter().copied())
        .flat_map(|server| server.octets())
        .collect();
    if !servers.is_empty() {
        push(&mut reply, option::DNS_SERVERS, &servers);
    }
    if let [name @ .., 0] = &names::plain(dns.hostname.as_slice(), 255)[..] {
        // The flag says that nobody updates DNS. Without its final dot the name is a partial one.
        push(&mut reply, option::FULL_NAME, &[&[4], name].concat());
    }
    let search = names::plain(&dns.search, MAX_MESSAGE.saturating_sub(reply.len() + 4));
    if !search.is_empty() {
        push(&mut reply, option::SEARCH_LIST, &search);
    }
    Some(reply)
}

pub fn ipv6(addresses: impl Iterator<Item = IpAddr>) -> impl Iterator<Item = Ipv6Addr> {
    addresses.filter_map(|address| match address {
        IpAddr::V6(address) => Some(address),
        IpAddr::V4(_) => None,
    })
}

pub fn options(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let (&[c0, c1, l0, l1], rest) = bytes.split_first_chunk()?;
        let value;
        (value, bytes) = rest.split_at_checked(u16::from_be_bytes([l0, l1]).into())?;
        Some((u16::from_be_bytes([c0, c1]), value))
    })
}

fn push(message: &mut Vec<u8>, code: u16, value: &[u8]) {
    message.extend(code.to_be_bytes());
    message.extend((value.len() as u16).to_be_bytes());
    message.extend(value);
}

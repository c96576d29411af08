//! DHCP for IPv4 (RFC 2131), with one lease that never ends.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;

use ipnet::{IpNet, Ipv4Net};

use super::frames::{BROADCAST, udp4_frame};
use super::names;
use crate::{Dns, GuestInterface};

const COOKIE: [u8; 4] = [99, 130, 83, 99];
/// The server's address in replies, on a network without a gateway.
const FALLBACK_SERVER: Ipv4Addr = Ipv4Addr::new(169, 254, 75, 1);
const IP_AND_UDP_HEADERS: usize = 28;
/// Every client takes an IP packet of this size.
const MIN_PACKET_LIMIT: usize = 576;
/// BOOTP's size, below which some clients drop a reply.
const MIN_MESSAGE_LEN: usize = 300;

mod field {
    use super::Range;

    pub const TRANSACTION: Range<usize> = 4..8;
    pub const FLAGS: Range<usize> = 10..12;
    pub const CLIENT_ADDRESS: Range<usize> = 12..16;
    pub const YOUR_ADDRESS: Range<usize> = 16..20;
    pub const HARDWARE_ADDRESS: Range<usize> = 28..44;
    pub const SERVER_NAME: Range<usize> = 44..108;
    pub const FILE: Range<usize> = 108..236;
    pub const COOKIE: Range<usize> = 236..240;
}

mod option {
    pub const PAD: u8 = 0;
    pub const SUBNET_MASK: u8 = 1;
    pub const ROUTER: u8 = 3;
    pub const DNS_SERVERS: u8 = 6;
    pub const HOST_NAME: u8 = 12;
    pub const MTU: u8 = 26;
    pub const REQUESTED_ADDRESS: u8 = 50;
    pub const LEASE_TIME: u8 = 51;
    pub const OVERLOAD: u8 = 52;
    pub const MESSAGE_TYPE: u8 = 53;
    pub const SERVER: u8 = 54;
    pub const MAX_SIZE: u8 = 57;
    pub const CLIENT_ID: u8 = 61;
    pub const RAPID_COMMIT: u8 = 80;
    pub const SEARCH_LIST: u8 = 119;
    pub const CLASSLESS_ROUTES: u8 = 121;
    pub const END: u8 = 255;
}

const DISCOVER: u8 = 1;
const OFFER: u8 = 2;
const REQUEST: u8 = 3;
const ACK: u8 = 5;
const NAK: u8 = 6;
const INFORM: u8 = 8;

type Options = Vec<(u8, Vec<u8>)>;

/// The frame that answers a DHCP message from the machine at `guest`.
pub fn answer(
    interface: &GuestInterface,
    dns: &Dns,
    guest: [u8; 6],
    request: &[u8],
) -> Option<Vec<u8>> {
    let lease = interface
        .addresses
        .iter()
        .find_map(|address| match address {
            IpNet::V4(address) => Some(*address),
            IpNet::V6(_) => None,
        })?;
    if request.get(field::COOKIE)? != COOKIE || request[..3] != [1, 1, 6] {
        return None;
    }
    let option_value = |code| find_option(&request[field::COOKIE.end..], code);
    let current = Some(&request[field::CLIENT_ADDRESS]).filter(|address| *address != [0; 4]);
    let wanted = option_value(option::REQUESTED_ADDRESS).or(current);
    let (kind, rapid) = match *option_value(option::MESSAGE_TYPE)? {
        [DISCOVER] if option_value(option::RAPID_COMMIT).is_some() => (ACK, true),
        [DISCOVER] => (OFFER, false),
        // A NAK makes a guest that remembers another pod's address ask for a new lease.
        [REQUEST] if wanted != Some(&lease.addr().octets()[..]) => (NAK, false),
        [REQUEST | INFORM] => (ACK, false),
        _ => return None,
    };

    let routes = routes(interface);
    let server = default_gateway(&routes).unwrap_or(FALLBACK_SERVER);
    let mut header = vec![0; field::COOKIE.end];
    header[..3].copy_from_slice(&[2, 1, 6]);
    for field in [
        field::TRANSACTION,
        field::FLAGS,
        field::HARDWARE_ADDRESS,
        field::COOKIE,
    ] {
        header[field.clone()].copy_from_slice(&request[field]);
    }
    let mut options = vec![
        (option::MESSAGE_TYPE, vec![kind]),
        (option::SERVER, server.octets().into()),
    ];
    options.extend(option_value(option::CLIENT_ID).map(|id| (option::CLIENT_ID, id.into())));
    options.extend(rapid.then(|| (option::RAPID_COMMIT, Vec::new())));
    let mut search = &dns.search[..0];
    if kind != NAK {
        header[field::CLIENT_ADDRESS].copy_from_slice(&request[field::CLIENT_ADDRESS]);
        if option_value(option::MESSAGE_TYPE) != Some(&[INFORM]) {
            header[field::YOUR_ADDRESS].copy_from_slice(&lease.addr().octets());
            options.push((option::LEASE_TIME, u32::MAX.to_be_bytes().into()));
        }
        options.extend(settings(interface, dns, lease, &routes));
        search = &dns.search;
    }

    // The guest may not have taken its MTU yet, so Ethernet's is the most it can be sent.
    let largest = (interface.mtu as usize).clamp(MIN_PACKET_LIMIT, 1500);
    let stated = option_value(option::MAX_SIZE)
        .and_then(|size| size.try_into().ok())
        .map(u16::from_be_bytes);
    let limit = stated.map_or(largest, |size| {
        usize::from(size).clamp(MIN_PACKET_LIMIT, largest)
    });
    // If the reply is too long, drop search domains from the end of the list. If that is not
    // enough, exceed the size that the client stated, which is better than no reply.
    let attempts = (0..=search.len())
        .rev()
        .map(|count| (count, limit))
        .chain([(0, largest)]);
    let message = attempts.into_iter().find_map(|(count, limit)| {
        let mut options = options.clone();
        options.extend(
            (count > 0).then(|| (option::SEARCH_LIST, names::compressed(&search[..count]))),
        );
        pack(&header, &options, limit - IP_AND_UDP_HEADERS)
    })?;

    let wants_broadcast = request[field::FLAGS.start] & 0x80 != 0 && current.is_none();
    if kind == NAK || wants_broadcast {
        return udp4_frame(BROADCAST, server, Ipv4Addr::BROADCAST, &message);
    }
    let current = current.and_then(|address| <[u8; 4]>::try_from(address).ok());
    udp4_frame(
        guest,
        server,
        current.map_or(lease.addr(), Into::into),
        &message,
    )
}

fn find_option(mut options: &[u8], wanted: u8) -> Option<&[u8]> {
    loop {
        options = match options {
            [option::PAD, rest @ ..] => rest,
            [option::END, ..] => return None,
            [code, len, rest @ ..] if *code == wanted => return rest.get(..usize::from(*len)),
            [_, len, rest @ ..] => rest.get(usize::from(*len)..)?,
            _ => return None,
        };
    }
}

/// The IPv4 routes; an unspecified gateway means the link.
fn routes(interface: &GuestInterface) -> Vec<(Ipv4Net, Ipv4Addr)> {
    let routes =
        interface
            .routes
            .iter()
            .filter_map(|route| match (route.destination, route.gateway) {
                (IpNet::V4(destination), Some(IpAddr::V4(gateway))) => Some((destination, gateway)),
                (IpNet::V4(destination), None) => Some((destination, Ipv4Addr::UNSPECIFIED)),
                _ => None,
            });
    routes.collect()
}

fn default_gateway(routes: &[(Ipv4Net, Ipv4Addr)]) -> Option<Ipv4Addr> {
    let default = routes
        .iter()
        .find(|(destination, gateway)| destination.prefix_len() == 0 && !gateway.is_unspecified());
    default.map(|(_, gateway)| *gateway)
}

fn settings(
    interface: &GuestInterface,
    dns: &Dns,
    lease: Ipv4Net,
    routes: &[(Ipv4Net, Ipv4Addr)],
) -> Options {
    let mut classless = Vec::new();
    // The subnet mask already gives the route to the guest's own subnet.
    for (destination, gateway) in routes
        .iter()
        .filter(|route| **route != (lease.trunc(), Ipv4Addr::UNSPECIFIED))
    {
        classless.push(destination.prefix_len());
        classless
            .extend(&destination.network().octets()[..destination.prefix_len().div_ceil(8).into()]);
        classless.extend(gateway.octets());
    }
    let servers = dns.servers.iter().flat_map(|server| match server {
        IpAddr::V4(server) => server.octets().to_vec(),
        IpAddr::V6(_) => Vec::new(),
    });
    let mut options = vec![
        (option::SUBNET_MASK, lease.netmask().octets().into()),
        (
            option::ROUTER,
            default_gateway(routes)
                .iter()
                .flat_map(Ipv4Addr::octets)
                .collect(),
        ),
        (
            option::MTU,
            u16::try_from(interface.mtu)
                .unwrap_or(u16::MAX)
                .to_be_bytes()
                .into(),
        ),
        (option::DNS_SERVERS, servers.collect()),
        (
            option::HOST_NAME,
            dns.hostname.clone().unwrap_or_default().into_bytes(),
        ),
        (option::CLASSLESS_ROUTES, classless),
    ];
    options.retain(|(_, value)| !value.is_empty());
    options
}

/// Lays out a message of at most `limit` bytes.
///
/// Long options are split (RFC 3396), and what does not fit goes on in the unused BOOTP fields.
fn pack(header: &[u8], options: &Options, limit: usize) -> Option<Vec<u8>> {
    const OVERLOAD_AND_END: usize = 4;
    let rooms = [
        limit - header.len() - OVERLOAD_AND_END,
        field::FILE.len() - 1,
        field::SERVER_NAME.len() - 1,
    ];
    let mut areas = [const { Vec::new() }; 3];
    let mut area = 0;
    for (code, value) in options {
        let mut rest = value.as_slice();
        loop {
            let room = rooms.get(area)? - areas[area].len();
            if room < 2 + rest.len().min(1) {
                area += 1;
                continue;
            }
            let (part, later) = rest.split_at(rest.len().min(room - 2).min(255));
            areas[area].extend([*code, part.len() as u8]);
            areas[area].extend(part);
            rest = later;
            if rest.is_empty() {
                break;
            }
        }
    }
    let [main, file, server_name] = areas;
    let mut message = [header, &main].concat();
    let mut overload = 0;
    for (bit, field, mut area) in [(1, field::FILE, file), (2, field::SERVER_NAME, server_name)] {
        if !area.is_empty() {
            overload |= bit;
            area.push(option::END);
            message[field][..area.len()].copy_from_slice(&area);
        }
    }
    if overload != 0 {
        message.extend([option::OVERLOAD, 1, overload]);
    }
    message.push(option::END);
    message.resize(message.len().max(MIN_MESSAGE_LEN), option::PAD);
    Some(message)
}

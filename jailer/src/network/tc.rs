//! Redirects frames between links, with traffic control's `u32` filter and `mirred` action.

use std::io;
use std::net::IpAddr;

use launcher::GuestInterface;
use libc::{ETH_P_ALL, ETH_P_ARP, ETH_P_IP, ETH_P_IPV6, NLM_F_CREATE, NLM_F_EXCL};
use netlink::tc::{
    TcAction, TcActionAttribute, TcActionMirror, TcActionMirrorOption, TcActionOption,
    TcActionType, TcAttribute, TcFilterU32, TcFilterU32Option, TcHandle, TcHeader, TcMessage,
    TcMirror, TcMirrorActionType, TcOption, TcU32Key, TcU32Selector, TcU32SelectorFlags,
};
use netlink::{Emitable, Rtnetlink, find_attribute};

/// The handle that an ingress queueing discipline always has.
const INGRESS_QDISC: TcHandle = TcHandle {
    major: 0xffff,
    minor: 0,
};
/// The parent of ingress filters, whether the queueing discipline is `ingress` or `clsact`.
const INGRESS_FILTERS: TcHandle = TcHandle {
    major: 0xffff,
    minor: TcHandle::MIN_INGRESS,
};

const DHCP_SERVER_PORT: u16 = 67;
const DHCPV6_SERVER_PORT: u16 = 547;
const ROUTER_SOLICITATION: u8 = 133;
const NEIGHBOUR_SOLICITATION: u8 = 135;

/// The filters for one protocol. Each protocol needs a priority of its own; the lowest runs first.
#[derive(Clone, Copy)]
struct FilterGroup {
    priority: u16,
    protocol: i32,
}

const IPV4: FilterGroup = FilterGroup {
    priority: 1,
    protocol: ETH_P_IP,
};
const IPV6: FilterGroup = FilterGroup {
    priority: 2,
    protocol: ETH_P_IPV6,
};
const ARP: FilterGroup = FilterGroup {
    priority: 3,
    protocol: ETH_P_ARP,
};
/// Its priority is unusual, so that a later launch can tell this filter from those of others.
const EVERYTHING: FilterGroup = FilterGroup {
    priority: 0x6875,
    protocol: ETH_P_ALL,
};

/// Compares the masked 32 bits at an offset from the network header.
#[derive(Clone, Copy)]
struct Key {
    offset: u32,
    mask: u32,
    value: u32,
}

const ANY: Key = Key {
    offset: 0,
    mask: 0,
    value: 0,
};

/// Matches `bytes`, which start at `offset`.
fn field(offset: u32, bytes: &[u8]) -> Vec<Key> {
    let key = |(position, &byte): (u32, &u8)| {
        let shift = 24 - position % 4 * 8;
        Key {
            offset: position / 4 * 4,
            mask: 0xff << shift,
            value: u32::from(byte) << shift,
        }
    };
    (offset..).zip(bytes).map(key).collect()
}

/// Sends all that one link receives out of the other, both ways.
pub fn cross_connect(netlink: &mut Rtnetlink, a: u32, b: u32) -> io::Result<()> {
    redirect(netlink, a, b, EVERYTHING, &[ANY])?;
    redirect(netlink, b, a, EVERYTHING, &[ANY])
}

/// Sends the guest's DHCP, ARP and neighbour discovery requests to the responder, and its replies
/// back.
pub fn divert_requests(
    netlink: &mut Rtnetlink,
    tap: u32,
    responder: u32,
    guest: &GuestInterface,
) -> io::Result<()> {
    let icmpv6 = |kind| [field(6, &[libc::IPPROTO_ICMPV6 as u8]), field(40, &[kind])].concat();
    let udp = [libc::IPPROTO_UDP as u8];
    let mut requests = Vec::new();
    if guest
        .addresses
        .iter()
        .any(|address| address.addr().is_ipv4())
    {
        let first_fragment = Key {
            offset: 4,
            mask: 0x1fff,
            value: 0,
        };
        let no_options = field(0, &[0x45]);
        requests.push((
            IPV4,
            [
                no_options,
                vec![first_fragment],
                field(9, &udp),
                field(22, &DHCP_SERVER_PORT.to_be_bytes()),
            ]
            .concat(),
        ));
    }
    if guest
        .addresses
        .iter()
        .any(|address| address.addr().is_ipv6())
    {
        requests.push((IPV6, icmpv6(ROUTER_SOLICITATION)));
        requests.push((
            IPV6,
            [field(6, &udp), field(42, &DHCPV6_SERVER_PORT.to_be_bytes())].concat(),
        ));
    }
    requests.extend(guest.neighbours.iter().map(|neighbour| {
        match neighbour.address {
            IpAddr::V4(target) => (
                ARP,
                [
                    field(6, &libc::ARPOP_REQUEST.to_be_bytes()),
                    field(24, &target.octets()),
                ]
                .concat(),
            ),
            IpAddr::V6(target) => (
                IPV6,
                [icmpv6(NEIGHBOUR_SOLICITATION), field(48, &target.octets())].concat(),
            ),
        }
    }));
    for (group, keys) in requests {
        redirect(netlink, tap, responder, group, &keys)?;
    }
    redirect(netlink, responder, tap, EVERYTHING, &[ANY])
}

/// Undoes [`cross_connect`] on a pod's interface, and leaves others' filters alone.
pub fn disconnect(netlink: &mut Rtnetlink, link: u32) -> io::Result<()> {
    let ours = filter_header(link, EVERYTHING);
    let all = TcHeader { info: 0, ..ours };
    // Only the header and the kind are read, since others' filters may be of any kind.
    let is_ours = netlink.dump(libc::RTM_GETTFILTER, &all, |reply| {
        let header = TcHeader::parse(reply)?;
        let kind = find_attribute(&reply[header.buffer_len()..], libc::TCA_KIND);
        Ok(Some(header.info == ours.info && kind == Some(b"u32\0")))
    })?;
    if !is_ours.contains(&true) {
        return Ok(());
    }
    netlink.execute(libc::RTM_DELTFILTER, 0, &ours)?;
    if !is_ours.contains(&false) {
        // The request names the kind `ingress`, so it fails on a `clsact`, which is not ours.
        let _ = netlink.execute(libc::RTM_DELQDISC, 0, &ingress_qdisc(link));
    }
    Ok(())
}

/// Sends the frames that `from` receives, and that match all of `keys`, out of `to`.
fn redirect(
    netlink: &mut Rtnetlink,
    from: u32,
    to: u32,
    group: FilterGroup,
    keys: &[Key],
) -> io::Result<()> {
    let create = NLM_F_CREATE | NLM_F_EXCL;
    match netlink.execute(libc::RTM_NEWQDISC, create, &ingress_qdisc(from)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        result => result?,
    }
    let options = [
        TcFilterU32Option::Selector(selector(keys)),
        TcFilterU32Option::Action(vec![redirect_action(to)]),
    ];
    let attributes = vec![
        TcAttribute::Kind(TcFilterU32::KIND.into()),
        TcAttribute::Options(options.map(TcOption::U32).into()),
    ];
    let filter = TcMessage::from_parts(filter_header(from, group), attributes);
    netlink.execute(libc::RTM_NEWTFILTER, create, &filter)
}

fn selector(keys: &[Key]) -> TcU32Selector {
    let mut selector = TcU32Selector::default();
    selector.flags = TcU32SelectorFlags::Terminal;
    selector.nkeys = keys.len() as u8;
    for Key {
        offset,
        mask,
        value,
    } in keys
    {
        let mut key = TcU32Key::default();
        (key.mask, key.val, key.off) = (*mask, *value, *offset as i32);
        selector.keys.push(key);
    }
    selector
}

fn redirect_action(to: u32) -> TcAction {
    let mut mirror = TcMirror::default();
    mirror.generic.action = TcActionType::Stolen;
    mirror.eaction = TcMirrorActionType::EgressRedir;
    mirror.ifindex = to;
    let mut action = TcAction::default();
    action.attributes = vec![
        TcActionAttribute::Kind(TcActionMirror::KIND.into()),
        TcActionAttribute::Options(vec![TcActionOption::Mirror(TcActionMirrorOption::Parms(
            mirror,
        ))]),
    ];
    action
}

fn filter_header(link: u32, group: FilterGroup) -> TcHeader {
    TcHeader {
        index: link as i32,
        parent: INGRESS_FILTERS,
        info: u32::from(group.priority) << 16 | u32::from((group.protocol as u16).to_be()),
        ..TcHeader::default()
    }
}

fn ingress_qdisc(link: u32) -> TcMessage {
    let header = TcHeader {
        index: link as i32,
        handle: INGRESS_QDISC,
        parent: TcHandle::INGRESS,
        ..TcHeader::default()
    };
    TcMessage::from_parts(header, vec![TcAttribute::Kind("ingress".into())])
}

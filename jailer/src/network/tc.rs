//! Redirects frames between links, with traffic control's `u32` filter and `mirred` action.

use std::io;
use std::net::IpAddr;

use launcher::GuestInterface;
use libc::{
    ETH_P_ALL, ETH_P_ARP, ETH_P_IP, ETH_P_IPV6, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL,
};
use netlink::{Attributes, Message, Routing, Socket};

const INGRESS_HANDLE: u32 = 0xffff_0000;
const INGRESS_PARENT: u32 = 0xffff_fff1;
/// Where ingress filters hang, whether the queueing discipline is `ingress` or `clsact`.
const INGRESS_FILTERS: u32 = 0xffff_fff2;
const TCA_U32_SEL: u16 = 5;
const TCA_U32_ACT: u16 = 7;
const TCA_ACT_KIND: u16 = 1;
const TCA_ACT_OPTIONS: u16 = 2;
const TCA_MIRRED_PARMS: u16 = 2;
const TC_U32_TERMINAL: u8 = 1;
const TC_ACT_STOLEN: u32 = 4;
const TCA_EGRESS_REDIR: u32 = 1;

/// The filters for one protocol. Each protocol needs a priority of its own; the lowest runs first.
#[derive(Clone, Copy)]
struct Class {
    priority: u16,
    protocol: i32,
}

const IPV4: Class = Class {
    priority: 1,
    protocol: ETH_P_IP,
};
const IPV6: Class = Class {
    priority: 2,
    protocol: ETH_P_IPV6,
};
const ARP: Class = Class {
    priority: 3,
    protocol: ETH_P_ARP,
};
/// An unusual priority, by which a later launch knows the filter for ours.
const EVERYTHING: Class = Class {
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
pub fn cross_connect(routing: &mut Routing, a: u32, b: u32) -> io::Result<()> {
    redirect(routing, a, b, EVERYTHING, &[ANY])?;
    redirect(routing, b, a, EVERYTHING, &[ANY])
}

/// Sends the guest's questions about its network to the responder, and the answers back.
pub fn divert_questions(
    routing: &mut Routing,
    tap: u32,
    responder: u32,
    guest: &GuestInterface,
) -> io::Result<()> {
    let icmpv6 = |kind| [field(6, &[libc::IPPROTO_ICMPV6 as u8]), field(40, &[kind])].concat();
    let udp = [libc::IPPROTO_UDP as u8];
    let mut questions = Vec::new();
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
        questions.push((
            IPV4,
            [
                no_options,
                vec![first_fragment],
                field(9, &udp),
                field(22, &67u16.to_be_bytes()),
            ]
            .concat(),
        ));
    }
    if guest
        .addresses
        .iter()
        .any(|address| address.addr().is_ipv6())
    {
        let router_solicitation = icmpv6(133);
        questions.push((IPV6, router_solicitation));
        questions.push((
            IPV6,
            [field(6, &udp), field(42, &547u16.to_be_bytes())].concat(),
        ));
    }
    questions.extend(guest.neighbours.iter().map(|neighbour| {
        match neighbour.address {
            IpAddr::V4(target) => (
                ARP,
                [
                    field(6, &libc::ARPOP_REQUEST.to_be_bytes()),
                    field(24, &target.octets()),
                ]
                .concat(),
            ),
            IpAddr::V6(target) => (IPV6, [icmpv6(135), field(48, &target.octets())].concat()),
        }
    }));
    for (class, keys) in questions {
        redirect(routing, tap, responder, class, &keys)?;
    }
    redirect(routing, responder, tap, EVERYTHING, &[ANY])
}

/// Undoes [`cross_connect`] on a pod's interface, and leaves others' filters alone.
pub fn disconnect(routing: &mut Routing, link: u32) -> io::Result<()> {
    let filters = Socket::route()?.request(Message::new(
        libc::RTM_GETTFILTER,
        NLM_F_DUMP,
        &header(link, 0, INGRESS_FILTERS, 0),
    ))?;
    let is_ours = |filter: &Vec<u8>| {
        filter.get(16..20) == Some(&EVERYTHING.info().to_ne_bytes())
            && Attributes(&filter[20..]).text(libc::TCA_KIND).as_deref() == Some("u32")
    };
    if !filters.iter().any(is_ours) {
        return Ok(());
    }
    routing.execute(Message::new(
        libc::RTM_DELTFILTER,
        NLM_F_ACK,
        &header(link, 0, INGRESS_FILTERS, EVERYTHING.info()),
    ))?;
    if filters.iter().all(is_ours) {
        // By naming the kind, this spares a `clsact`, which is not ours.
        let _ = routing.execute(qdisc(libc::RTM_DELQDISC, 0, link));
    }
    Ok(())
}

fn redirect(
    routing: &mut Routing,
    from: u32,
    to: u32,
    class: Class,
    keys: &[Key],
) -> io::Result<()> {
    match routing.execute(qdisc(libc::RTM_NEWQDISC, NLM_F_CREATE | NLM_F_EXCL, from)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        result => result?,
    }
    // `struct tc_u32_sel`, then its `struct tc_u32_key`s.
    let mut selector = vec![0; 16];
    (selector[0], selector[2]) = (TC_U32_TERMINAL, keys.len() as u8);
    for key in keys {
        selector.extend(
            [
                key.mask.to_be_bytes(),
                key.value.to_be_bytes(),
                key.offset.to_ne_bytes(),
                [0; 4],
            ]
            .concat(),
        );
    }
    // `struct tc_mirred`.
    let mirred = [0, 0, TC_ACT_STOLEN, 0, 0, TCA_EGRESS_REDIR, to]
        .map(u32::to_ne_bytes)
        .concat();
    let action = |action: Message| {
        action
            .text(TCA_ACT_KIND, "mirred")
            .nest(TCA_ACT_OPTIONS, |options| {
                options.bytes(TCA_MIRRED_PARMS, mirred)
            })
    };
    let filter = Message::new(
        libc::RTM_NEWTFILTER,
        NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL,
        &header(from, 0, INGRESS_FILTERS, class.info()),
    );
    routing.execute(
        filter
            .text(libc::TCA_KIND, "u32")
            .nest(libc::TCA_OPTIONS, |options| {
                options
                    .bytes(TCA_U32_SEL, selector)
                    .nest(TCA_U32_ACT, |actions| actions.nest(1, action))
            }),
    )
}

impl Class {
    fn info(self) -> u32 {
        u32::from(self.priority) << 16 | u32::from((self.protocol as u16).to_be())
    }
}

fn qdisc(kind: u16, flags: i32, link: u32) -> Message {
    Message::new(
        kind,
        NLM_F_ACK | flags,
        &header(link, INGRESS_HANDLE, INGRESS_PARENT, 0),
    )
    .text(libc::TCA_KIND, "ingress")
}

/// `struct tcmsg`.
fn header(link: u32, handle: u32, parent: u32, info: u32) -> Vec<u8> {
    [0, link, handle, parent, info]
        .map(u32::to_ne_bytes)
        .concat()
}

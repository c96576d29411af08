//! Just enough of nftables' netlink interface to write a table of rules in one transaction.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use libc::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE};
use netlink::{Message, Socket};

const VERDICT_REGISTER: u32 = libc::NFT_REG_VERDICT as u32;
const REGISTER: u32 = libc::NFT_REG_1 as u32;
const LIST_ELEMENT: u16 = 1;
const DATA_VALUE: u16 = 1;
const DATA_VERDICT: u16 = 2;
const IPV4_CHECKSUM_OFFSET: u32 = 10;
const UPDATE_TRANSPORT_CHECKSUM: u32 = 1;
/// The connection-tracking status bits for source and destination NAT.
const NAT_STATUS: u32 = 0x30;

/// The IP version that a table is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    Ipv4 = libc::NFPROTO_IPV4 as isize,
    Ipv6 = libc::NFPROTO_IPV6 as isize,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() {
            Self::Ipv4
        } else {
            Self::Ipv6
        }
    }
}

/// Where in the kernel a chain runs.
pub struct Hook {
    pub name: &'static str,
    pub kind: &'static str,
    pub number: i32,
    pub priority: i32,
}

/// A table, and the messages that make it.
pub struct Table {
    family: Family,
    name: String,
    messages: Vec<Message>,
}

// The attribute numbers below are those of the kernel's `nf_tables.h`, in the order of the comment
// beside each.
impl Table {
    pub fn new(family: Family, name: String) -> Self {
        Self {
            family,
            name,
            messages: Vec::new(),
        }
    }

    pub fn chain(&mut self, hook: Hook, rules: impl IntoIterator<Item = Rule>) {
        // Name, hook (number, priority), type.
        let chain = self
            .message(libc::NFT_MSG_NEWCHAIN, NLM_F_CREATE)
            .text(3, hook.name);
        self.messages.push(
            chain
                .nest(4, |at| {
                    at.be32(1, hook.number as u32).be32(2, hook.priority as u32)
                })
                .text(7, hook.kind),
        );
        for Rule(expressions) in rules {
            // Chain, expressions.
            let rule = self
                .message(libc::NFT_MSG_NEWRULE, NLM_F_CREATE | NLM_F_APPEND)
                .text(2, hook.name);
            self.messages.push(rule.nest(4, |list| {
                expressions.into_iter().fold(list, |list, add| add(list))
            }));
        }
    }

    pub fn create(self) -> io::Result<()> {
        // The table is asked for again at the end, to have one acknowledgement after all else.
        let [first, last] =
            [0, NLM_F_ACK].map(|ack| self.message(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE | ack));
        commit([first].into_iter().chain(self.messages).chain([last]))
    }

    pub fn delete_if_present(self) -> io::Result<()> {
        // Looking first is quick, while even a failed transaction waits for an RCU grace period.
        let found = Socket::netfilter()
            .and_then(|mut socket| socket.request(self.message(libc::NFT_MSG_GETTABLE, NLM_F_ACK)));
        if found.is_err() {
            return Ok(());
        }
        commit([self.message(libc::NFT_MSG_DELTABLE, NLM_F_ACK)])
    }

    fn message(&self, kind: i32, flags: i32) -> Message {
        Message::new(
            (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16,
            flags,
            &[self.family as u8, 0, 0, 0],
        )
        .text(1, &self.name)
    }
}

fn commit(messages: impl IntoIterator<Item = Message>) -> io::Result<()> {
    let mark = |kind: i32| {
        [Message::new(
            kind as u16,
            0,
            &[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8],
        )]
    };
    let batch = mark(libc::NFNL_MSG_BATCH_BEGIN)
        .into_iter()
        .chain(messages)
        .chain(mark(libc::NFNL_MSG_BATCH_END));
    Socket::netfilter()?.batch(batch).map(drop)
}

/// Conditions and actions, which run in order until a condition fails.
#[derive(Default)]
pub struct Rule(Vec<Box<dyn FnOnce(Message) -> Message>>);

impl Rule {
    pub fn arriving_on(link: u32) -> Self {
        Self::default()
            .meta(libc::NFT_META_IIF)
            .equals(&link.to_ne_bytes())
    }

    pub fn leaving_by(link: u32) -> Self {
        Self::default()
            .meta(libc::NFT_META_OIF)
            .equals(&link.to_ne_bytes())
    }

    pub fn source(self, address: Ipv4Addr) -> Self {
        self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, 12, 4)
            .equals(&address.octets())
    }

    pub fn destination(self, address: IpAddr) -> Self {
        let (offset, octets) = (if address.is_ipv4() { 16 } else { 24 }, octets(address));
        self.payload(
            libc::NFT_PAYLOAD_NETWORK_HEADER,
            offset,
            octets.len() as u32,
        )
        .equals(&octets)
    }

    /// The transport protocol and, unless it is `None`, the destination port.
    pub fn service(self, protocol: u8, port: Option<u16>) -> Self {
        let rule = self.meta(libc::NFT_META_L4PROTO).equals(&[protocol]);
        match port {
            Some(port) => rule
                .payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2)
                .equals(&port.to_be_bytes()),
            None => rule,
        }
    }

    /// A socket in this namespace would receive the packet. Loading any of its fields fails otherwise.
    pub fn has_socket(self) -> Self {
        // Key, destination register.
        self.expression("socket", |data| data.be32(1, 0).be32(2, REGISTER))
    }

    /// The packet's connection is not translated.
    pub fn without_nat(self) -> Self {
        // Destination register, key.
        let status = self.expression("ct", |data| {
            data.be32(1, REGISTER).be32(2, libc::NFT_CT_STATUS as u32)
        });
        // Source and destination registers, length, mask, exclusive or.
        let masked = status.expression("bitwise", |data| {
            let data = data.be32(1, REGISTER).be32(2, REGISTER).be32(3, 4);
            data.nest(4, |mask| mask.u32(DATA_VALUE, NAT_STATUS))
                .nest(5, |xor| xor.u32(DATA_VALUE, 0))
        });
        masked.equals(&[0; 4])
    }

    /// Translates the connection's destination.
    pub fn forward_to(self, address: IpAddr) -> Self {
        // Type, family, address register.
        self.load(octets(address)).expression("nat", move |data| {
            data.be32(1, libc::NFT_NAT_DNAT as u32)
                .be32(2, Family::of(address) as u32)
                .be32(3, REGISTER)
        })
    }

    pub fn masquerade(self) -> Self {
        self.expression("masq", |data| data)
    }

    /// Rewrites this one packet's addresses, and routes it afresh.
    pub fn resend(self, source: Ipv4Addr, destination: Ipv4Addr) -> Self {
        // Base, offset, length, source register, checksum type, offset and flags.
        let rewritten = self
            .load([source.octets(), destination.octets()].concat())
            .expression("payload", |data| {
                let data = data
                    .be32(2, libc::NFT_PAYLOAD_NETWORK_HEADER as u32)
                    .be32(3, 12)
                    .be32(4, 8)
                    .be32(5, REGISTER);
                data.be32(6, libc::NFT_PAYLOAD_CSUM_INET as u32)
                    .be32(7, IPV4_CHECKSUM_OFFSET)
                    .be32(8, UPDATE_TRANSPORT_CHECKSUM)
            });
        // A looped-back packet keeps its route, so a copy is sent in its place. Address register.
        rewritten
            .load(destination.octets().into())
            .expression("dup", |data| data.be32(1, REGISTER))
            .discard()
    }

    pub fn accept(self) -> Self {
        self.verdict(libc::NF_ACCEPT)
    }

    pub fn discard(self) -> Self {
        self.verdict(libc::NF_DROP)
    }

    fn verdict(self, code: i32) -> Self {
        // Destination register, data (verdict (code)).
        self.expression("immediate", move |data| {
            data.be32(1, VERDICT_REGISTER).nest(2, |data| {
                data.nest(DATA_VERDICT, |verdict| verdict.be32(1, code as u32))
            })
        })
    }

    fn load(self, value: Vec<u8>) -> Self {
        // Destination register, data.
        self.expression("immediate", |data| {
            data.be32(1, REGISTER)
                .nest(2, |data| data.bytes(DATA_VALUE, value))
        })
    }

    fn meta(self, key: i32) -> Self {
        // Destination register, key.
        self.expression("meta", move |data| {
            data.be32(1, REGISTER).be32(2, key as u32)
        })
    }

    fn payload(self, base: i32, offset: u32, len: u32) -> Self {
        // Destination register, base, offset, length.
        self.expression("payload", move |data| {
            data.be32(1, REGISTER)
                .be32(2, base as u32)
                .be32(3, offset)
                .be32(4, len)
        })
    }

    fn equals(self, value: &[u8]) -> Self {
        let value = value.to_vec();
        // Source register, operator, data.
        self.expression("cmp", |data| {
            data.be32(1, REGISTER)
                .be32(2, libc::NFT_CMP_EQ as u32)
                .nest(3, |data| data.bytes(DATA_VALUE, value))
        })
    }

    fn expression(
        mut self,
        name: &'static str,
        data: impl FnOnce(Message) -> Message + 'static,
    ) -> Self {
        // Name, data.
        self.0.push(Box::new(move |list| {
            list.nest(LIST_ELEMENT, |expression| {
                expression.text(1, name).nest(2, data)
            })
        }));
        self
    }
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

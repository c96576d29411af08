//! Links, addresses, routes and neighbours, over rtnetlink.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use libc::{NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE};

use crate::message::{Attributes, Message, parse_address, u32_at};
use crate::socket::Socket;

const RTA_VIA: u16 = 18;
const RTAX_MTU: u16 = 2;
const NTF_STICKY: u8 = 0x40;
const RTNH_F_ONLINK: u32 = 4;
const IFLA_BR_MCAST_SNOOPING: u16 = 23;
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;

/// A network interface.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// The driver, for virtual links: `veth`, `tun`, `macvtap`.
    pub kind: Option<String>,
    /// Absent unless the link is Ethernet.
    pub mac: Option<[u8; 6]>,
    pub mtu: u32,
    pub up: bool,
    /// The bridge of which this link is a port.
    pub master: Option<u32>,
}

/// Changes to a link. What is `None` stays as it is.
#[derive(Debug, Clone, Copy, Default)]
pub struct LinkChange {
    pub up: Option<bool>,
    pub arp: Option<bool>,
    pub mac: Option<[u8; 6]>,
    pub mtu: Option<u32>,
    pub master: Option<u32>,
}

/// An address on a link.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address {
    pub link: u32,
    pub address: IpNet,
}

/// A unicast route in the main table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Route {
    pub link: u32,
    pub destination: IpNet,
    pub gateway: Option<IpAddr>,
    pub metric: u32,
    pub mtu: Option<u32>,
}

/// A neighbour whose Ethernet address is known.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Neighbour {
    pub link: u32,
    pub address: IpAddr,
    pub mac: [u8; 6],
    pub permanent: bool,
}

/// The routing state of the network namespace in which this was opened.
#[derive(Debug)]
pub struct Routing(Socket);

impl Routing {
    pub fn open() -> io::Result<Self> {
        Socket::route().map(Self)
    }

    pub fn links(&mut self) -> io::Result<Vec<Link>> {
        self.dump(libc::RTM_GETLINK, 16, |fixed, attributes| {
            let ethernet = fixed[2..4] == libc::ARPHRD_ETHER.to_ne_bytes();
            let mac = attributes.get(libc::IFLA_ADDRESS).filter(|_| ethernet);
            Some(Link {
                index: u32_at(fixed, 4)?,
                name: attributes.text(libc::IFLA_IFNAME)?,
                kind: attributes
                    .nested(libc::IFLA_LINKINFO)
                    .text(libc::IFLA_INFO_KIND),
                mac: mac.and_then(|mac| mac.try_into().ok()),
                mtu: attributes.u32(libc::IFLA_MTU)?,
                up: u32_at(fixed, 8)? & libc::IFF_UP as u32 != 0,
                master: attributes.u32(libc::IFLA_MASTER),
            })
        })
    }

    pub fn addresses(&mut self) -> io::Result<Vec<Address>> {
        self.dump(libc::RTM_GETADDR, 8, |fixed, attributes| {
            // Where both are present, IFA_ADDRESS is the peer's.
            let address = attributes
                .address(libc::IFA_LOCAL)
                .or(attributes.address(libc::IFA_ADDRESS))?;
            Some(Address {
                link: u32_at(fixed, 4)?,
                address: IpNet::new(address, fixed[1]).ok()?,
            })
        })
    }

    /// Of a route with several next hops, this gives the first.
    pub fn routes(&mut self) -> io::Result<Vec<Route>> {
        self.dump(libc::RTM_GETROUTE, 12, |fixed, attributes| {
            let any = match i32::from(fixed[0]) {
                libc::AF_INET => Ipv4Addr::UNSPECIFIED.into(),
                libc::AF_INET6 => Ipv6Addr::UNSPECIFIED.into(),
                _ => return None,
            };
            if fixed[4] != libc::RT_TABLE_MAIN || fixed[7] != libc::RTN_UNICAST {
                return None;
            }
            let (link, hop) = match attributes.get(libc::RTA_MULTIPATH) {
                Some(hops) => {
                    let len = u16::from_ne_bytes(*hops.first_chunk()?);
                    (u32_at(hops, 4)?, Attributes(hops.get(8..len.into())?))
                }
                None => (attributes.u32(libc::RTA_OIF)?, attributes),
            };
            let via = hop
                .get(RTA_VIA)
                .and_then(|via| parse_address(via.get(2..)?));
            Some(Route {
                link,
                destination: IpNet::new(attributes.address(libc::RTA_DST).unwrap_or(any), fixed[1])
                    .ok()?,
                gateway: hop.address(libc::RTA_GATEWAY).or(via),
                metric: attributes.u32(libc::RTA_PRIORITY).unwrap_or(0),
                mtu: attributes.nested(libc::RTA_METRICS).u32(RTAX_MTU),
            })
        })
    }

    pub fn neighbours(&mut self) -> io::Result<Vec<Neighbour>> {
        self.dump(libc::RTM_GETNEIGH, 12, |fixed, attributes| {
            Some(Neighbour {
                link: u32_at(fixed, 4)?,
                address: attributes.address(libc::NDA_DST)?,
                mac: attributes.get(libc::NDA_LLADDR)?.try_into().ok()?,
                permanent: u16::from_ne_bytes([fixed[8], fixed[9]]) & libc::NUD_PERMANENT != 0,
            })
        })
    }

    pub fn change_link(&mut self, link: u32, change: LinkChange) -> io::Result<()> {
        let (mut flags, mut mask) = (0, 0);
        for (flag, wanted) in [
            (libc::IFF_UP, change.up),
            (libc::IFF_NOARP, change.arp.map(|arp| !arp)),
        ] {
            mask |= if wanted.is_some() { flag as u32 } else { 0 };
            flags |= if wanted == Some(true) { flag as u32 } else { 0 };
        }
        let mut message = Message::new(
            libc::RTM_SETLINK,
            NLM_F_ACK,
            &link_header(link, flags, mask),
        );
        if let Some(mac) = change.mac {
            message = message.bytes(libc::IFLA_ADDRESS, mac);
        }
        if let Some(mtu) = change.mtu {
            message = message.u32(libc::IFLA_MTU, mtu);
        }
        if let Some(master) = change.master {
            message = message.u32(libc::IFLA_MASTER, master);
        }
        self.execute(message)
    }

    /// Keeps a link that is still down from making itself an IPv6 link-local address.
    pub fn suppress_link_local(&mut self, link: u32) -> io::Result<()> {
        let message = Message::new(libc::RTM_SETLINK, NLM_F_ACK, &link_header(link, 0, 0));
        let result = self.execute(message.nest(libc::IFLA_AF_SPEC, |families| {
            families.nest(libc::AF_INET6 as u16, |ipv6| {
                ipv6.bytes(IFLA_INET6_ADDR_GEN_MODE, [IN6_ADDR_GEN_MODE_NONE])
            })
        }));
        match result {
            // The kernel has no IPv6.
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => Ok(()),
            result => result,
        }
    }

    /// Makes a bridge that floods multicast, as a plain wire would.
    pub fn add_bridge(&mut self, name: &str, mac: [u8; 6]) -> io::Result<()> {
        let message = Message::new(
            libc::RTM_NEWLINK,
            NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL,
            &link_header(0, 0, 0),
        );
        self.execute(
            message
                .text(libc::IFLA_IFNAME, name)
                .bytes(libc::IFLA_ADDRESS, mac)
                .nest(libc::IFLA_LINKINFO, |info| {
                    info.text(libc::IFLA_INFO_KIND, "bridge")
                        .nest(libc::IFLA_INFO_DATA, |data| {
                            data.bytes(IFLA_BR_MCAST_SNOOPING, [0])
                        })
                }),
        )
    }

    /// Makes a bridge send frames for `mac` to `port`, even if `mac` is another port's own address.
    pub fn pin_to_port(&mut self, mac: [u8; 6], port: u32) -> io::Result<()> {
        let fixed = neighbour_header(
            libc::AF_BRIDGE as u8,
            port,
            libc::NUD_NOARP,
            libc::NTF_MASTER | NTF_STICKY,
        );
        let message = Message::new(
            libc::RTM_NEWNEIGH,
            NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE,
            &fixed,
        );
        self.execute(message.bytes(libc::NDA_LLADDR, mac))
    }

    pub fn delete_link(&mut self, link: u32) -> io::Result<()> {
        self.execute(Message::new(
            libc::RTM_DELLINK,
            NLM_F_ACK,
            &link_header(link, 0, 0),
        ))
    }

    /// Adds or refreshes an address, usable at once: duplicate address detection is skipped.
    pub fn add_address(&mut self, link: u32, address: IpNet) -> io::Result<()> {
        self.execute(address_message(
            libc::RTM_NEWADDR,
            NLM_F_CREATE | NLM_F_REPLACE,
            link,
            address,
        ))
    }

    pub fn delete_address(&mut self, link: u32, address: IpNet) -> io::Result<()> {
        self.execute(address_message(libc::RTM_DELADDR, 0, link, address))
    }

    /// Adds a route, or replaces the one to the same destination. A gateway is taken to be on the link.
    pub fn add_route(
        &mut self,
        link: u32,
        destination: IpNet,
        gateway: Option<IpAddr>,
    ) -> io::Result<()> {
        let (scope, flags) = match gateway {
            Some(IpAddr::V4(_)) => (libc::RT_SCOPE_UNIVERSE, RTNH_F_ONLINK),
            Some(IpAddr::V6(_)) => (libc::RT_SCOPE_UNIVERSE, 0),
            None => (libc::RT_SCOPE_LINK, 0),
        };
        let prefix = [family(destination.addr()), destination.prefix_len(), 0, 0];
        let class = [
            libc::RT_TABLE_MAIN,
            libc::RTPROT_BOOT,
            scope,
            libc::RTN_UNICAST,
        ];
        let fixed = [prefix, class, flags.to_ne_bytes()].concat();
        let message = Message::new(
            libc::RTM_NEWROUTE,
            NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE,
            &fixed,
        )
        .address(libc::RTA_DST, destination.network())
        .u32(libc::RTA_OIF, link);
        self.execute(match gateway {
            None => message,
            Some(IpAddr::V6(gateway)) if destination.addr().is_ipv4() => message.bytes(
                RTA_VIA,
                [
                    &(libc::AF_INET6 as u16).to_ne_bytes()[..],
                    &gateway.octets(),
                ]
                .concat(),
            ),
            Some(gateway) => message.address(libc::RTA_GATEWAY, gateway),
        })
    }

    /// Adds or replaces a permanent neighbour.
    pub fn add_neighbour(&mut self, link: u32, address: IpAddr, mac: [u8; 6]) -> io::Result<()> {
        let fixed = neighbour_header(family(address), link, libc::NUD_PERMANENT, 0);
        let message = Message::new(
            libc::RTM_NEWNEIGH,
            NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE,
            &fixed,
        );
        self.execute(
            message
                .address(libc::NDA_DST, address)
                .bytes(libc::NDA_LLADDR, mac),
        )
    }

    /// Has the kernel look for a neighbour. The answer appears in [`Self::neighbours`].
    pub fn solicit(&mut self, link: u32, address: IpAddr) -> io::Result<()> {
        let fixed = neighbour_header(family(address), link, libc::NUD_NONE, libc::NTF_USE);
        let message = Message::new(libc::RTM_NEWNEIGH, NLM_F_ACK | NLM_F_CREATE, &fixed);
        self.execute(message.address(libc::NDA_DST, address))
    }

    /// Sends any other rtnetlink request that has `NLM_F_ACK`.
    pub fn execute(&mut self, message: Message) -> io::Result<()> {
        self.0.request(message).map(drop)
    }

    fn dump<T>(
        &mut self,
        kind: u16,
        fixed_len: usize,
        parse: impl Fn(&[u8], Attributes) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let replies = self
            .0
            .request(Message::new(kind, NLM_F_DUMP, &vec![0; fixed_len]))?;
        let parts = replies
            .iter()
            .filter_map(|reply| reply.split_at_checked(fixed_len));
        Ok(parts
            .filter_map(|(fixed, rest)| parse(fixed, Attributes(rest)))
            .collect())
    }
}

fn family(address: IpAddr) -> u8 {
    (if address.is_ipv4() {
        libc::AF_INET
    } else {
        libc::AF_INET6
    }) as u8
}

/// `struct ifinfomsg`.
fn link_header(link: u32, flags: u32, mask: u32) -> Vec<u8> {
    [0, link, flags, mask].map(u32::to_ne_bytes).concat()
}

/// `struct ndmsg`.
fn neighbour_header(family: u8, link: u32, state: u16, flags: u8) -> Vec<u8> {
    let [s0, s1] = state.to_ne_bytes();
    [[family, 0, 0, 0], link.to_ne_bytes(), [s0, s1, flags, 0]].concat()
}

fn address_message(kind: u16, flags: i32, link: u32, address: IpNet) -> Message {
    let fixed = [
        [
            family(address.addr()),
            address.prefix_len(),
            libc::IFA_F_NODAD as u8,
            0,
        ],
        link.to_ne_bytes(),
    ];
    Message::new(kind, NLM_F_ACK | flags, &fixed.concat())
        .address(libc::IFA_LOCAL, address.addr())
        .address(libc::IFA_ADDRESS, address.addr())
}

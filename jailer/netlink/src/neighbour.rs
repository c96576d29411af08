//! The tables that map addresses to Ethernet addresses, and those to the ports of a bridge.

use std::io;
use std::net::IpAddr;

use libc::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_core::{DecodeError, Parseable};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourHeader, NeighbourMessage,
    NeighbourState,
};

use crate::rtnetlink::{Rtnetlink, family_of};

/// A neighbour whose Ethernet address is known.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Neighbour {
    pub link: u32,
    pub address: IpAddr,
    pub mac: [u8; 6],
    pub permanent: bool,
}

impl Neighbour {
    fn parse(reply: &[u8]) -> Result<Option<Self>, DecodeError> {
        let message = NeighbourMessage::parse(reply)?;
        let (mut address, mut mac) = (None, None);
        for attribute in message.attributes {
            match attribute {
                NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => {
                    address = Some(ip.into())
                }
                NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => {
                    address = Some(ip.into())
                }
                NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes.try_into().ok(),
                _ => {}
            }
        }
        Ok(address.zip(mac).map(|(address, mac)| Self {
            link: message.header.ifindex,
            address,
            mac,
            permanent: message.header.state == NeighbourState::Permanent,
        }))
    }
}

impl Rtnetlink {
    pub fn neighbours(&mut self) -> io::Result<Vec<Neighbour>> {
        self.dump(
            libc::RTM_GETNEIGH,
            &NeighbourHeader::default(),
            Neighbour::parse,
        )
    }

    /// Adds or replaces a permanent neighbour.
    pub fn add_neighbour(&mut self, link: u32, address: IpAddr, mac: [u8; 6]) -> io::Result<()> {
        let mut request = message(link, address);
        request.header.state = NeighbourState::Permanent;
        request
            .attributes
            .push(NeighbourAttribute::LinkLayerAddress(mac.into()));
        self.execute(libc::RTM_NEWNEIGH, NLM_F_CREATE | NLM_F_REPLACE, &request)
    }

    /// Has the kernel look for a neighbour. The answer appears in [`Self::neighbours`].
    pub fn solicit(&mut self, link: u32, address: IpAddr) -> io::Result<()> {
        let mut request = message(link, address);
        request.header.flags = NeighbourFlags::Use;
        self.execute(libc::RTM_NEWNEIGH, NLM_F_CREATE, &request)
    }

    /// Makes a bridge send frames for `mac` to `port`, even if `mac` is another port's own address.
    pub fn pin_to_port(&mut self, mac: [u8; 6], port: u32) -> io::Result<()> {
        let mut request = NeighbourMessage::default();
        request.header = NeighbourHeader {
            family: AddressFamily::Bridge,
            ifindex: port,
            state: NeighbourState::Noarp,
            flags: NeighbourFlags::Controller | NeighbourFlags::Sticky,
            ..NeighbourHeader::default()
        };
        request
            .attributes
            .push(NeighbourAttribute::LinkLayerAddress(mac.into()));
        self.execute(libc::RTM_NEWNEIGH, NLM_F_CREATE | NLM_F_REPLACE, &request)
    }
}

fn message(link: u32, address: IpAddr) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message.header.family = family_of(address);
    message.header.ifindex = link;
    message
        .attributes
        .push(NeighbourAttribute::Destination(address.into()));
    message
}

//! The IP addresses of links.

use std::io;

use ipnet::IpNet;
use libc::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_core::{DecodeError, Parseable};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::{
    AddressAttribute, AddressHeader, AddressHeaderFlags, AddressMessage,
};

use crate::rtnetlink::{Rtnetlink, family_of};

/// An address on a link.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address {
    pub link: u32,
    pub address: IpNet,
}

impl Address {
    fn parse(reply: &[u8]) -> Result<Option<Self>, DecodeError> {
        let header = AddressHeader::parse(reply)?;
        if !matches!(header.family, AddressFamily::Inet | AddressFamily::Inet6) {
            return Ok(None);
        }
        let mut own = None;
        for attribute in AddressMessage::parse(reply)?.attributes {
            match attribute {
                AddressAttribute::Local(address) => own = Some(address),
                // Where there is a `Local` too, this is the address of the peer.
                AddressAttribute::Address(address) => own = own.or(Some(address)),
                _ => {}
            }
        }
        let address = own.and_then(|address| IpNet::new(address, header.prefix_len).ok());
        Ok(address.map(|address| Self {
            link: header.index,
            address,
        }))
    }
}

impl Rtnetlink {
    pub fn addresses(&mut self) -> io::Result<Vec<Address>> {
        self.dump(libc::RTM_GETADDR, &AddressHeader::default(), Address::parse)
    }

    /// Adds or refreshes an address, usable at once: duplicate address detection is skipped.
    pub fn add_address(&mut self, link: u32, address: IpNet) -> io::Result<()> {
        self.execute(
            libc::RTM_NEWADDR,
            NLM_F_CREATE | NLM_F_REPLACE,
            &message(link, address),
        )
    }

    pub fn delete_address(&mut self, link: u32, address: IpNet) -> io::Result<()> {
        self.execute(libc::RTM_DELADDR, 0, &message(link, address))
    }
}

fn message(link: u32, address: IpNet) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header = AddressHeader {
        family: family_of(address.addr()),
        prefix_len: address.prefix_len(),
        flags: AddressHeaderFlags::Nodad,
        index: link,
        ..AddressHeader::default()
    };
    message.attributes = vec![
        AddressAttribute::Local(address.addr()),
        AddressAttribute::Address(address.addr()),
    ];
    message
}

//! Network interfaces, which netlink calls links.

use std::io;

use libc::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_core::{DecodeError, Emitable, parse_u32};
use netlink_packet_route::link::{
    AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoBridge, InfoData, InfoKind, LinkAttribute,
    LinkFlags, LinkHeader, LinkInfo, LinkLayerType, LinkMessage,
};

use crate::message::find_attribute;
use crate::rtnetlink::Rtnetlink;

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

impl Link {
    /// Reads only the attributes that it needs. `LinkMessage` would decode the statistics and the
    /// settings of every driver, which change with each kernel, and fail on any that it misreads.
    fn parse(reply: &[u8]) -> Result<Option<Self>, DecodeError> {
        let header = LinkHeader::parse(reply)?;
        let attribute = |kind| find_attribute(&reply[header.buffer_len()..], kind);
        let text = |bytes: &[u8]| {
            String::from_utf8_lossy(bytes)
                .trim_end_matches('\0')
                .to_owned()
        };
        let (Some(name), Some(mtu)) = (attribute(libc::IFLA_IFNAME), attribute(libc::IFLA_MTU))
        else {
            return Ok(None);
        };
        let kind = attribute(libc::IFLA_LINKINFO)
            .and_then(|info| find_attribute(info, libc::IFLA_INFO_KIND));
        let mac = attribute(libc::IFLA_ADDRESS)
            .filter(|_| header.link_layer_type == LinkLayerType::Ether);
        Ok(Some(Self {
            index: header.index,
            name: text(name),
            kind: kind.map(text),
            mac: mac.and_then(|mac| mac.try_into().ok()),
            mtu: parse_u32(mtu)?,
            up: header.flags.contains(LinkFlags::Up),
            master: attribute(libc::IFLA_MASTER).map(parse_u32).transpose()?,
        }))
    }
}

impl Rtnetlink {
    pub fn links(&mut self) -> io::Result<Vec<Link>> {
        self.dump(libc::RTM_GETLINK, &LinkHeader::default(), Link::parse)
    }

    pub fn change_link(&mut self, link: u32, change: LinkChange) -> io::Result<()> {
        let attributes = [
            change.mac.map(|mac| LinkAttribute::Address(mac.into())),
            change.mtu.map(LinkAttribute::Mtu),
            change.master.map(LinkAttribute::Controller),
        ];
        let mut request = message(link, attributes.into_iter().flatten());
        for (flag, wanted) in [
            (LinkFlags::Up, change.up),
            (LinkFlags::Noarp, change.arp.map(|arp| !arp)),
        ] {
            request.header.change_mask.set(flag, wanted.is_some());
            request.header.flags.set(flag, wanted == Some(true));
        }
        self.execute(libc::RTM_SETLINK, 0, &request)
    }

    /// Keeps a link that is still down from making itself an IPv6 link-local address.
    pub fn suppress_link_local(&mut self, link: u32) -> io::Result<()> {
        let ipv6 = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
        let request = message(link, [LinkAttribute::AfSpecUnspec(vec![ipv6])]);
        match self.execute(libc::RTM_SETLINK, 0, &request) {
            // The kernel has no IPv6.
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => Ok(()),
            result => result,
        }
    }

    /// Makes a bridge that floods multicast, as a plain wire would.
    pub fn add_bridge(&mut self, name: &str, mac: [u8; 6]) -> io::Result<()> {
        let settings = InfoData::Bridge(vec![InfoBridge::MulticastSnooping(false)]);
        let attributes = [
            LinkAttribute::IfName(name.into()),
            LinkAttribute::Address(mac.into()),
            LinkAttribute::LinkInfo(vec![
                LinkInfo::Kind(InfoKind::Bridge),
                LinkInfo::Data(settings),
            ]),
        ];
        self.execute(
            libc::RTM_NEWLINK,
            NLM_F_CREATE | NLM_F_EXCL,
            &message(0, attributes),
        )
    }

    pub fn delete_link(&mut self, link: u32) -> io::Result<()> {
        self.execute(libc::RTM_DELLINK, 0, &message(link, []))
    }
}

fn message(link: u32, attributes: impl IntoIterator<Item = LinkAttribute>) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = link;
    message.attributes.extend(attributes);
    message
}

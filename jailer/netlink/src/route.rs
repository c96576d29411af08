//! The routes of the main table.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use libc::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_core::{DecodeError, Parseable};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteMetric,
    RouteProtocol, RouteScope, RouteType, RouteVia,
};

use crate::rtnetlink::{Rtnetlink, family_of};

/// A unicast route in the main table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Route {
    pub link: u32,
    pub destination: IpNet,
    pub gateway: Option<IpAddr>,
    pub metric: u32,
    pub mtu: Option<u32>,
}

impl Route {
    fn parse(reply: &[u8]) -> Result<Option<Self>, DecodeError> {
        let header = RouteHeader::parse(reply)?;
        let mut destination: IpAddr = match header.address_family {
            AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
            AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
            _ => return Ok(None),
        };
        if header.table != RouteHeader::RT_TABLE_MAIN || header.kind != RouteType::Unicast {
            return Ok(None);
        }
        let (mut link, mut gateway, mut metric, mut mtu) = (None, None, 0, None);
        let mut attributes = RouteMessage::parse(reply)?.attributes;
        while let Some(attribute) = attributes.pop() {
            match attribute {
                RouteAttribute::Destination(address) => {
                    destination = ip(address).unwrap_or(destination)
                }
                RouteAttribute::Oif(index) => link = Some(index),
                RouteAttribute::Gateway(address) => gateway = ip(address),
                RouteAttribute::Via(RouteVia::Inet(address)) => gateway = Some(address.into()),
                RouteAttribute::Via(RouteVia::Inet6(address)) => gateway = Some(address.into()),
                RouteAttribute::Priority(priority) => metric = priority,
                RouteAttribute::Metrics(metrics) => {
                    mtu = metrics.iter().find_map(|metric| match metric {
                        RouteMetric::Mtu(mtu) => Some(*mtu),
                        _ => None,
                    });
                }
                RouteAttribute::MultiPath(hops) => {
                    if let Some(first) = hops.into_iter().next() {
                        link = Some(first.interface_index);
                        attributes.extend(first.attributes);
                    }
                }
                _ => {}
            }
        }
        let destination = IpNet::new(destination, header.destination_prefix_length).ok();
        Ok(link.zip(destination).map(|(link, destination)| Self {
            link,
            destination,
            gateway,
            metric,
            mtu,
        }))
    }
}

fn ip(address: RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(address) => Some(address.into()),
        RouteAddress::Inet6(address) => Some(address.into()),
        _ => None,
    }
}

impl Rtnetlink {
    /// Of a route with several next hops, this gives the first.
    pub fn routes(&mut self) -> io::Result<Vec<Route>> {
        // A kernel that checks strictly takes a table here for a filter, so there is none.
        let all = RouteHeader {
            table: RouteHeader::RT_TABLE_UNSPEC,
            ..RouteHeader::default()
        };
        self.dump(libc::RTM_GETROUTE, &all, Route::parse)
    }

    /// Adds a route, or replaces the one to the same destination. A gateway is taken to be on the link.
    pub fn add_route(
        &mut self,
        link: u32,
        destination: IpNet,
        gateway: Option<IpAddr>,
    ) -> io::Result<()> {
        let (scope, flags) = match gateway {
            Some(IpAddr::V4(_)) => (RouteScope::Universe, RouteFlags::Onlink),
            Some(IpAddr::V6(_)) => (RouteScope::Universe, RouteFlags::empty()),
            None => (RouteScope::Link, RouteFlags::empty()),
        };
        let mut request = RouteMessage::default();
        request.header = RouteHeader {
            address_family: family_of(destination.addr()),
            destination_prefix_length: destination.prefix_len(),
            table: RouteHeader::RT_TABLE_MAIN,
            protocol: RouteProtocol::Boot,
            scope,
            kind: RouteType::Unicast,
            flags,
            ..RouteHeader::default()
        };
        request.attributes = vec![
            RouteAttribute::Destination(destination.network().into()),
            RouteAttribute::Oif(link),
        ];
        request
            .attributes
            .extend(gateway.map(|gateway| match gateway {
                IpAddr::V6(gateway) if destination.addr().is_ipv4() => {
                    RouteAttribute::Via(RouteVia::Inet6(gateway))
                }
                gateway => RouteAttribute::Gateway(gateway.into()),
            }));
        self.execute(libc::RTM_NEWROUTE, NLM_F_CREATE | NLM_F_REPLACE, &request)
    }
}

//! Reads a pod's interface, and turns its settings into ones that a guest can use.

use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

use ipnet::IpNet;
use launcher::{GuestInterface, IpRoute, Mac, Neighbour, Router};
use netlink::{Link, Route, Rtnetlink};

use super::PREFIX;
use crate::error::{Context, Result, bail};

/// How long an IPv6 gateway may take to answer. Its address may still be tentative in a new pod.
const GATEWAY_TIMEOUT: Duration = Duration::from_secs(10);

/// The link with this name; by default the one with the default route, or else the first.
pub fn choose_link(netlink: &mut Rtnetlink, name: Option<&str>) -> Result<Link> {
    let mut links = netlink.links().context("list the pod's interfaces")?;
    links.retain(|link| link.mac.is_some() && !link.name.starts_with(PREFIX));
    let routes = netlink.routes().context("list the pod's routes")?;
    let rank = |link: &&Link| {
        let defaults = routes
            .iter()
            .filter(|route| route.link == link.index && route.destination.prefix_len() == 0);
        let best = defaults
            .map(|route| (route.destination.addr().is_ipv6(), route.metric))
            .min();
        (best.is_none(), best, !link.up, link.index)
    };
    match (
        links
            .iter()
            .filter(|link| name.is_none_or(|name| link.name == name))
            .min_by_key(rank),
        name,
    ) {
        (Some(link), _) => Ok(link.clone()),
        (None, None) => bail!("the pod has no Ethernet interface to give to the guest"),
        (None, Some(name)) => {
            let names: Vec<_> = links.iter().map(|link| &link.name).collect();
            bail!("there is no Ethernet interface {name:?}; there are {names:?}")
        }
    }
}

/// A pod's interface as its CNI plugin left it.
pub struct PodInterface<'a> {
    pub link: &'a Link,
    pub addresses: Vec<IpNet>,
    /// The best come first.
    pub routes: Vec<Route>,
    permanent_neighbours: Vec<Neighbour>,
}

impl<'a> PodInterface<'a> {
    pub fn read(netlink: &mut Rtnetlink, link: &'a Link) -> io::Result<Self> {
        let addresses = netlink
            .addresses()?
            .into_iter()
            .filter(|address| address.link == link.index)
            .map(|address| address.address);
        let mut routes = netlink.routes()?;
        routes.retain(|route| {
            route.link == link.index
                && !is_link_local(route.destination.addr())
                && !route.destination.addr().is_multicast()
        });
        routes.sort_by_key(|route| route.metric);
        let neighbours = netlink
            .neighbours()?
            .into_iter()
            .filter(|neighbour| neighbour.link == link.index && neighbour.permanent);
        Ok(Self {
            link,
            addresses: addresses
                .filter(|address| !is_link_local(address.addr()))
                .collect(),
            routes,
            permanent_neighbours: neighbours
                .map(|neighbour| Neighbour {
                    address: neighbour.address,
                    mac: Mac(neighbour.mac),
                })
                .collect(),
        })
    }

    /// DHCP has no MTU for a single route, so the guest's link gets the smallest of all.
    pub fn mtu(&self) -> u32 {
        self.routes
            .iter()
            .filter_map(|route| route.mtu)
            .filter(|mtu| *mtu > 0)
            .fold(self.link.mtu, u32::min)
    }

    /// The settings of a guest that takes the pod's place.
    pub fn guest_settings(
        &self,
        netlink: &mut Rtnetlink,
        mac: Option<Mac>,
    ) -> Result<GuestInterface> {
        let mut guest = GuestInterface {
            mac: mac.or(self.link.mac.map(Mac)),
            mtu: self.mtu(),
            addresses: self
                .addresses
                .iter()
                .map(|address| self.as_routed(*address))
                .collect(),
            routes: self.ordered_routes(),
            neighbours: self.permanent_neighbours.clone(),
            ..GuestInterface::default()
        };
        for route in &guest.routes {
            let Some(IpAddr::V6(gateway)) = route.gateway else {
                continue;
            };
            if guest.routers.iter().any(|router| router.gateway == gateway) {
                continue;
            }
            let mut link_local = gateway;
            if !gateway.is_unicast_link_local() {
                link_local = Ipv6Addr::new(
                    0xfe80,
                    0,
                    0,
                    0,
                    0x6875,
                    0x736b,
                    1,
                    guest.routers.len() as u16,
                );
                let mac = self
                    .resolve(netlink, gateway.into())
                    .context(format_args!("find the pod's gateway {gateway}"))?;
                guest.neighbours.push(Neighbour {
                    address: link_local.into(),
                    mac,
                });
            }
            guest.routers.push(Router {
                gateway,
                link_local,
            });
        }
        Ok(guest)
    }

    /// An address implies a route to its subnet. Where the plugin has removed that, the guest gets
    /// none either.
    fn as_routed(&self, address: IpNet) -> IpNet {
        let on_link = self
            .routes
            .iter()
            .any(|route| route.gateway.is_none() && route.destination == address.trunc());
        if on_link {
            address
        } else {
            address.addr().into()
        }
    }

    /// One route for each destination, each after the route to its gateway.
    fn ordered_routes(&self) -> Vec<IpRoute> {
        let mut routes: Vec<IpRoute> = Vec::new();
        for &Route {
            destination,
            gateway,
            ..
        } in &self.routes
        {
            if routes.iter().all(|route| route.destination != destination) {
                routes.push(IpRoute {
                    destination,
                    gateway,
                });
            }
        }
        // A route marked `onlink` needs no route to its gateway, but DHCP cannot say that.
        for gateway in self
            .routes
            .iter()
            .filter_map(|route| route.gateway)
            .filter(|gateway| !is_link_local(*gateway))
        {
            if !routes
                .iter()
                .any(|route| route.gateway.is_none() && route.destination.contains(&gateway))
            {
                routes.push(IpRoute {
                    destination: gateway.into(),
                    gateway: None,
                });
            }
        }
        routes.sort_by_key(|route| (route.gateway.is_some(), route.destination.prefix_len() == 0));
        routes
    }

    fn resolve(&self, netlink: &mut Rtnetlink, address: IpAddr) -> io::Result<Mac> {
        let deadline = Instant::now() + GATEWAY_TIMEOUT;
        loop {
            if let Some(known) = netlink
                .neighbours()?
                .iter()
                .find(|known| known.link == self.link.index && known.address == address)
            {
                return Ok(Mac(known.mac));
            }
            if Instant::now() > deadline {
                return Err(io::Error::other(
                    "it does not answer neighbour solicitations",
                ));
            }
            netlink.solicit(self.link.index, address)?;
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

/// Every IPv6 link has these by itself.
fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

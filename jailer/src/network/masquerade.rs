//! The masquerade binding: the guest sits on a private subnet, behind the pod's addresses.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use launcher::{GuestInterface, IpRoute, Mac, NetworkRequest, Protocol, Router};
use netlink::{Link, Rtnetlink};

use super::device_name;
use super::nftables::{Family, Hook, Rule, Table};
use super::settings::PodInterface;
use super::subnet::{GATEWAY, GUEST, LOCAL_CLIENTS, Subnet};
use super::sysctl::Sysctl;

const LOOPBACK: u32 = 1;
const ROUTER: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);

/// The address from which Istio's proxy connects to the pod's own.
const ISTIO_SOURCE: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 6);

const INBOUND: Hook = Hook {
    name: "inbound",
    kind: "nat",
    number: libc::NF_INET_PRE_ROUTING,
    // After a service mesh's rules, so that its proxy gets connections before the guest does.
    priority: libc::NF_IP_PRI_NAT_DST + 1,
};
const OUTBOUND: Hook = Hook {
    name: "outbound",
    kind: "nat",
    number: libc::NF_INET_POST_ROUTING,
    priority: libc::NF_IP_PRI_NAT_SRC,
};
const GUARD: Hook = Hook {
    name: "guard",
    kind: "filter",
    number: libc::NF_INET_FORWARD,
    priority: libc::NF_IP_PRI_FILTER,
};
const LOCAL: Hook = Hook {
    name: "local",
    kind: "nat",
    number: libc::NF_INET_LOCAL_OUT,
    priority: libc::NF_IP_PRI_NAT_DST,
};
const LOOPED_BACK: Hook = Hook {
    name: "looped-back",
    kind: "filter",
    number: libc::NF_INET_PRE_ROUTING,
    priority: libc::NF_IP_PRI_RAW,
};

/// A protocol, and one of its ports or all.
type Service = (Protocol, Option<u16>);

/// Sets up NAT between the pod's interface and the tap, and returns the guest's settings.
pub fn bind(
    netlink: &mut Rtnetlink,
    sysctl: &mut Sysctl,
    pod: &PodInterface,
    tap: &Link,
    request: &NetworkRequest,
) -> io::Result<GuestInterface> {
    if pod.addresses.is_empty() {
        return Err(io::Error::other("it has no address"));
    }
    let subnet = Subnet::choose(netlink, pod, request.subnet)?;
    let services: Vec<Service> = match &request.ports[..] {
        [] => [Protocol::Tcp, Protocol::Udp, Protocol::Sctp]
            .map(|protocol| (protocol, None))
            .into(),
        ports => ports
            .iter()
            .map(|port| (port.protocol, Some(port.number)))
            .collect(),
    };
    // Derived, so that a guest that restarts in this pod finds the interface that it knows.
    let derived = pod
        .link
        .mac
        .map(|[_, b, c, d, e, f]| Mac([0x06, b, c, d, e, !f]));
    let mut guest = GuestInterface {
        mac: request.mac.or(derived),
        mtu: pod.mtu(),
        pod_addresses: pod.addresses.iter().map(IpNet::addr).collect(),
        ..GuestInterface::default()
    };

    // Even an IPv6-only pod has an IPv4 localhost, through which `kubectl port-forward` comes.
    let has_ipv6 = pod.addresses.iter().any(|address| address.addr().is_ipv6());
    for family in [Family::Ipv4]
        .into_iter()
        .chain(has_ipv6.then_some(Family::Ipv6))
    {
        let (gateway, address) = (subnet.host(family, GATEWAY), subnet.host(family, GUEST));
        add_tap_addresses(netlink, tap, &subnet, family, &[GATEWAY])?;
        guest.addresses.push(address);
        guest.routes.insert(
            0,
            IpRoute {
                destination: address.trunc(),
                gateway: None,
            },
        );
        guest
            .routes
            .extend(destinations(pod, family).map(|destination| IpRoute {
                destination,
                gateway: Some(gateway.addr()),
            }));

        let own = pod
            .addresses
            .iter()
            .map(IpNet::addr)
            .filter(|own| Family::of(*own) == family);
        let nat = Nat {
            family,
            link: pod.link.index,
            tap: tap.index,
            own: own.collect(),
            services: &services,
            subnet: &subnet,
        };
        let precedence = nat.install()?;
        if let IpAddr::V6(gateway) = gateway.addr() {
            netlink.add_address(tap.index, IpNet::new_assert(ROUTER.into(), 64))?;
            guest.routers.push(Router {
                gateway,
                link_local: ROUTER,
            });
            forward_ipv6(sysctl, &pod.link.name)?;
            continue;
        }
        for link in [&pod.link.name, &tap.name] {
            sysctl.set(&format!("ipv4/conf/{link}/forwarding"), "1")?;
        }
        if subnet.overlaps_pod() {
            netlink.add_route(tap.index, address.addr().into(), None)?;
            // The guest takes the pod's neighbours to be on its own link.
            sysctl.set(&format!("ipv4/conf/{}/proxy_arp", tap.name), "1")?;
            sysctl.set(&format!("ipv4/neigh/{}/proxy_delay", tap.name), "0")?;
        }
        if precedence == ListenerPrecedence::Everywhere {
            add_tap_addresses(netlink, tap, &subnet, family, &LOCAL_CLIENTS)?;
        } else {
            sysctl.set(&format!("ipv4/conf/{}/route_localnet", tap.name), "1")?;
        }
    }
    Ok(guest)
}

fn add_tap_addresses(
    netlink: &mut Rtnetlink,
    tap: &Link,
    subnet: &Subnet,
    family: Family,
    hosts: &[u8],
) -> io::Result<()> {
    hosts
        .iter()
        .filter_map(|host| subnet.tap_address(family, *host))
        .try_for_each(|address| netlink.add_address(tap.index, address))
}

/// Removes the tables that [`bind`] made for this interface.
pub fn release(link: u32) -> io::Result<()> {
    [Family::Ipv4, Family::Ipv6]
        .into_iter()
        .try_for_each(|family| Table::new(family, device_name("nat", link)).delete_if_present())
}

/// The networks that the pod's interface has routes to.
fn destinations(pod: &PodInterface, family: Family) -> impl Iterator<Item = IpNet> {
    let all: Vec<_> = pod
        .routes
        .iter()
        .map(|route| route.destination)
        .filter(|to| Family::of(to.addr()) == family)
        .collect();
    IpNet::aggregate(&all).into_iter()
}

/// For which connections a process that listens in the pod comes before the guest.
///
/// Each kernel gets the best that it allows: some lack the `socket` or `dup` expression, and some
/// forbid rewriting packets in a user namespace.
#[derive(Clone, Copy, PartialEq)]
enum ListenerPrecedence {
    Everywhere,
    FromOutside,
    Nowhere,
}

/// The translation for one address family.
struct Nat<'a> {
    family: Family,
    link: u32,
    tap: u32,
    /// The pod's addresses.
    own: Vec<IpAddr>,
    services: &'a [Service],
    subnet: &'a Subnet,
}

impl Nat<'_> {
    fn install(&self) -> io::Result<ListenerPrecedence> {
        let attempt = |precedence| self.table(precedence).create().map(|()| precedence);
        attempt(ListenerPrecedence::Everywhere)
            .or_else(|_| attempt(ListenerPrecedence::FromOutside))
            .or_else(|_| attempt(ListenerPrecedence::Nowhere))
            .map_err(|error| io::Error::other(format!("{error}; it needs nftables with NAT")))
    }

    fn table(&self, precedence: ListenerPrecedence) -> Table {
        let mut table = Table::new(self.family, device_name("nat", self.link));
        let keep_for_listeners = (precedence != ListenerPrecedence::Nowhere)
            .then(|| Rule::arriving_on(self.link).has_socket().accept());
        let inbound = self.forward(&self.own, || Rule::arriving_on(self.link));
        table.chain(INBOUND, keep_for_listeners.into_iter().chain(inbound));
        // A neighbour could otherwise route to the private subnet, past the list of ports.
        table.chain(GUARD, [Rule::leaving_by(self.tap).without_nat().discard()]);

        let mut outbound = vec![Rule::arriving_on(self.tap).masquerade()];
        if self.family == Family::Ipv4 {
            // The source and destination of each kind of connection from inside the pod.
            let mut paths = vec![(Ipv4Addr::LOCALHOST, Ipv4Addr::LOCALHOST)];
            if let Some(&IpAddr::V4(own)) = self.own.first() {
                paths.extend([(own, own), (ISTIO_SOURCE, own)]);
            }
            if precedence == ListenerPrecedence::Everywhere {
                table.chain(LOOPED_BACK, self.rewrite_local(&paths));
            } else {
                let mut locals: Vec<IpAddr> = paths.iter().map(|(_, to)| (*to).into()).collect();
                locals.dedup();
                table.chain(LOCAL, self.forward(&locals, Rule::default));
                outbound.extend(
                    [Ipv4Addr::LOCALHOST, ISTIO_SOURCE]
                        .map(|source| Rule::leaving_by(self.tap).source(source).masquerade()),
                );
            }
        }
        table.chain(OUTBOUND, outbound);
        table
    }

    /// Sends connections for the services at these addresses to the guest.
    fn forward(&self, addresses: &[IpAddr], start: impl Fn() -> Rule) -> Vec<Rule> {
        let guest = self.subnet.host(self.family, GUEST).addr();
        let mut rules = Vec::new();
        for &address in addresses {
            rules.extend(self.services.iter().map(|&(protocol, port)| {
                start()
                    .destination(address)
                    .service(protocol as u8, port)
                    .forward_to(guest)
            }));
        }
        rules
    }

    /// Sends TCP connections from inside the pod to the guest, unless a process there listens.
    ///
    /// NAT decides on those before the kernel can tell whether anything listens, so each packet is
    /// rewritten as it comes back in from the loopback device instead.
    fn rewrite_local(&self, paths: &[(Ipv4Addr, Ipv4Addr)]) -> Vec<Rule> {
        let mut rules = vec![Rule::arriving_on(LOOPBACK).has_socket().accept()];
        for (&(source, destination), client) in paths.iter().zip(LOCAL_CLIENTS) {
            let (client, guest) = (self.subnet.ipv4(client), self.subnet.ipv4(GUEST));
            for &(protocol, port) in self
                .services
                .iter()
                .filter(|(protocol, _)| *protocol == Protocol::Tcp)
            {
                rules.push(
                    Rule::arriving_on(LOOPBACK)
                        .source(source)
                        .destination(destination.into())
                        .service(protocol as u8, port)
                        .resend(client, guest),
                );
            }
            rules.push(
                Rule::arriving_on(self.tap)
                    .destination(client.into())
                    .service(Protocol::Tcp as u8, None)
                    .resend(destination, source),
            );
        }
        rules
    }
}

fn forward_ipv6(sysctl: &mut Sysctl, link: &str) -> io::Result<()> {
    // A host that starts to forward forgets its advertised routers, unless told otherwise.
    let accept_advertisements = format!("ipv6/conf/{link}/accept_ra");
    if sysctl.get(&accept_advertisements)? == "1" {
        sysctl.set(&accept_advertisements, "2")?;
    }
    sysctl.set("ipv6/conf/all/forwarding", "1")
}

//! The masquerade binding: the guest sits on a private subnet, behind the pod's addresses.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net};
use launcher::{GuestInterface, IpRoute, Mac, NetworkRequest, Protocol, Router};
use netlink::{Link, Routing};

use super::device_name;
use super::nftables::{Family, Hook, Rule, Table};
use super::settings::PodInterface;
use super::sysctl::Sysctl;

const LOOPBACK: u32 = 1;
const ROUTER: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);

/// The hosts of the private subnet, by their place in it.
const GATEWAY: u8 = 1;
const GUEST: u8 = 2;
/// Stand for the pod's processes when they reach the guest by `localhost`, and by the pod's address.
const LOCAL_CLIENTS: [u8; 2] = [3, 4];

const INBOUND: Hook = Hook {
    name: "inbound",
    kind: "nat",
    number: libc::NF_INET_PRE_ROUTING,
    priority: libc::NF_IP_PRI_NAT_DST,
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

pub fn bind(
    routing: &mut Routing,
    sysctl: &mut Sysctl,
    pod: &PodInterface,
    tap: &Link,
    request: &NetworkRequest,
) -> io::Result<GuestInterface> {
    if pod.addresses.is_empty() {
        return Err(io::Error::other("it has no address"));
    }
    let subnet = Subnet::choose(routing, request.subnet)?;
    let services: Vec<Service> = match &request.ports[..] {
        [] => [Protocol::Tcp, Protocol::Udp, Protocol::Sctp]
            .map(|protocol| (protocol, None))
            .into(),
        ports => ports
            .iter()
            .map(|port| (port.protocol, Some(port.number)))
            .collect(),
    };
    // Derived, so that a restarted guest finds the interface that it knows.
    let derived = pod
        .link
        .mac
        .map(|[_, b, c, d, e, f]| Mac([0x06, b, c, d, e, !f]));
    let mut guest = GuestInterface {
        mac: request.mac.or(derived),
        mtu: pod.mtu(),
        ..GuestInterface::default()
    };

    // Even an IPv6-only pod has an IPv4 localhost, through which `kubectl port-forward` comes.
    let has_ipv6 = pod.addresses.iter().any(|address| address.addr().is_ipv6());
    for family in [Family::Ipv4]
        .into_iter()
        .chain(has_ipv6.then_some(Family::Ipv6))
    {
        let (gateway, address) = (subnet.host(family, GATEWAY), subnet.host(family, GUEST));
        routing.add_address(tap.index, gateway)?;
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
        let steering = nat.install()?;
        if let IpAddr::V6(gateway) = gateway.addr() {
            routing.add_address(tap.index, IpNet::new_assert(ROUTER.into(), 64))?;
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
        if steering == Steering::Everywhere {
            LOCAL_CLIENTS.iter().try_for_each(|&client| {
                routing.add_address(tap.index, subnet.host(family, client))
            })?;
        } else {
            sysctl.set(&format!("ipv4/conf/{}/route_localnet", tap.name), "1")?;
        }
    }
    Ok(guest)
}

pub fn release(link: u32) -> io::Result<()> {
    [Family::Ipv4, Family::Ipv6]
        .into_iter()
        .try_for_each(|family| Table::new(family, device_name("nat", link)).delete_if_present())
}

/// Where the pod's interface leads.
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
enum Steering {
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
    fn install(&self) -> io::Result<Steering> {
        let attempt = |steering| self.table(steering).create().map(|()| steering);
        attempt(Steering::Everywhere)
            .or_else(|_| attempt(Steering::FromOutside))
            .or_else(|_| attempt(Steering::Nowhere))
            .map_err(|error| io::Error::other(format!("{error}; it needs nftables with NAT")))
    }

    fn table(&self, steering: Steering) -> Table {
        let mut table = Table::new(self.family, device_name("nat", self.link));
        let spare_listeners = (steering != Steering::Nowhere)
            .then(|| Rule::arriving_on(self.link).has_socket().accept());
        let inbound = self.forward(&self.own, || Rule::arriving_on(self.link));
        table.chain(INBOUND, spare_listeners.into_iter().chain(inbound));
        // A neighbour could otherwise route to the private subnet, past the list of ports.
        table.chain(GUARD, [Rule::leaving_by(self.tap).without_nat().discard()]);

        let mut outbound = vec![Rule::arriving_on(self.tap).masquerade()];
        if self.family == Family::Ipv4 {
            let locals: Vec<_> = [Ipv4Addr::LOCALHOST.into()]
                .into_iter()
                .chain(self.own.first().copied())
                .collect();
            if steering == Steering::Everywhere {
                table.chain(LOOPED_BACK, self.rewrite_local(&locals));
            } else {
                table.chain(LOCAL, self.forward(&locals, Rule::default));
                outbound.push(
                    Rule::leaving_by(self.tap)
                        .source(Ipv4Addr::LOCALHOST)
                        .masquerade(),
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
    fn rewrite_local(&self, locals: &[IpAddr]) -> Vec<Rule> {
        let mut rules = vec![Rule::arriving_on(LOOPBACK).has_socket().accept()];
        for (&local, client) in locals.iter().zip(LOCAL_CLIENTS) {
            let IpAddr::V4(local) = local else { continue };
            let (client, guest) = (self.subnet.ipv4(client), self.subnet.ipv4(GUEST));
            for &(protocol, port) in self
                .services
                .iter()
                .filter(|(protocol, _)| *protocol == Protocol::Tcp)
            {
                rules.push(
                    Rule::arriving_on(LOOPBACK)
                        .source(local)
                        .destination(local.into())
                        .service(protocol as u8, port)
                        .resend(client, guest),
                );
            }
            rules.push(
                Rule::arriving_on(self.tap)
                    .destination(client.into())
                    .service(Protocol::Tcp as u8, None)
                    .resend(local, local),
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

/// The network between pod and guest.
struct Subnet(Ipv4Net);

impl Subnet {
    /// By default KubeVirt's 10.0.2.0/24, or the next one that is none of the pod's own networks.
    fn choose(routing: &mut Routing, wanted: Option<Ipv4Net>) -> io::Result<Self> {
        let addresses = routing
            .addresses()?
            .into_iter()
            .map(|address| address.address);
        let gateways = routing
            .routes()?
            .into_iter()
            .filter_map(|route| route.gateway.map(IpNet::from));
        let taken: Vec<_> = addresses.chain(gateways).collect();
        let clash = |subnet: Ipv4Net| {
            taken.iter().find(|taken| {
                taken.contains(&IpNet::from(subnet)) || IpNet::from(subnet).contains(*taken)
            })
        };
        if let Some(subnet) = wanted.map(|subnet| subnet.trunc()) {
            return clash(subnet).map_or(Ok(Self(subnet)), |taken| {
                Err(io::Error::other(format!(
                    "the subnet {subnet} overlaps the pod's {taken}"
                )))
            });
        }
        let mut candidates = [[10, 0], [192, 168]].into_iter().flat_map(|[a, b]| {
            (2..=255).map(move |c| Ipv4Net::new_assert([a, b, c, 0].into(), 24))
        });
        candidates
            .find(|subnet| clash(*subnet).is_none())
            .map(Self)
            .ok_or_else(|| io::Error::other("no private subnet is free; name one with subnet=CIDR"))
    }

    fn ipv4(&self, host: u8) -> Ipv4Addr {
        (self.0.network().to_bits() + u32::from(host)).into()
    }

    /// 10.0.2.0/24 has fd10:0:2::/120 beside it, as in KubeVirt.
    fn host(&self, family: Family, host: u8) -> IpNet {
        let [_, b, c, d] = self.0.network().octets().map(u16::from);
        match family {
            Family::Ipv4 => IpNet::new_assert(self.ipv4(host).into(), self.0.prefix_len()),
            Family::Ipv6 => IpNet::new_assert(
                Ipv6Addr::new(0xfd10, b, c, d, 0, 0, 0, host.into()).into(),
                120,
            ),
        }
    }
}

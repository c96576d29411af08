//! The private network between a pod and its masqueraded guest.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net};
use netlink::Rtnetlink;

use super::nftables::Family;
use super::settings::PodInterface;

/// The hosts of the subnet, by their place in it.
pub const GATEWAY: u8 = 1;
pub const GUEST: u8 = 2;
/// The source addresses that the guest sees when the pod's processes connect to `localhost`, when
/// they connect to the pod's own address, and when Istio's proxy passes a connection on.
pub const LOCAL_CLIENTS: [u8; 3] = [3, 4, 5];

/// The guest's subnet, which may lie within the pod's own network.
pub struct Subnet {
    network: Ipv4Net,
    /// Those of the pod's addresses and gateways whose networks overlap it.
    overlaps: Vec<IpNet>,
}

impl Subnet {
    /// By default KubeVirt's 10.0.2.0/24, since guests' network data names it. The next one is
    /// taken only if that cannot work.
    pub fn choose(
        netlink: &mut Rtnetlink,
        pod: &PodInterface,
        wanted: Option<Ipv4Net>,
    ) -> io::Result<Self> {
        let mut others = Vec::new();
        for address in netlink.addresses()? {
            others.extend((address.link != pod.link.index).then_some(address.address));
        }
        for route in netlink.routes()? {
            if route.link != pod.link.index {
                others.extend(route.gateway.map(IpNet::from));
                others.extend(Some(route.destination).filter(|to| to.prefix_len() == 32));
            }
        }
        let attempt = |network: Ipv4Net| Self::beside(network.trunc(), pod, &others);
        if let Some(network) = wanted {
            return attempt(network).map_err(|taken| {
                io::Error::other(format!(
                    "the subnet {network} clashes with the pod's {taken}"
                ))
            });
        }
        let mut candidates = [[10, 0], [192, 168]].into_iter().flat_map(|[a, b]| {
            (2..=255).map(move |c| Ipv4Net::new_assert([a, b, c, 0].into(), 24))
        });
        candidates
            .find_map(|network| attempt(network).ok())
            .ok_or_else(|| io::Error::other("the pod's networks leave no private subnet free"))
    }

    /// The error is what `network` clashes with. `others` are the networks of other interfaces.
    fn beside(network: Ipv4Net, pod: &PodInterface, others: &[IpNet]) -> Result<Self, IpNet> {
        let overlaps = |other: &IpNet| {
            other.contains(&IpNet::from(network)) || IpNet::from(network).contains(other)
        };
        let gateways = || pod.routes.iter().filter_map(|route| route.gateway);
        let own = pod.addresses.iter().copied();
        let subnet = Self {
            network,
            overlaps: (own.clone().chain(gateways().map(IpNet::from)))
                .filter(overlaps)
                .collect(),
        };
        let is_host = |address: IpAddr, host: u8| address == subnet.ipv4(host);
        // The kubelet's probes come from the gateway, so it must not be taken for a local client.
        let is_needed = |address: &IpAddr| {
            is_host(*address, GUEST) || LOCAL_CLIENTS.iter().any(|host| is_host(*address, *host))
        };
        let clash = (others.iter().copied().find(overlaps))
            .or_else(|| own.clone().find(|own| is_host(own.addr(), GUEST)))
            .or_else(|| gateways().find(is_needed).map(IpNet::from));
        clash.map_or(Ok(subnet), Err)
    }

    /// Whether the rest of the subnet has to stay reachable through the pod's interface.
    pub fn overlaps_pod(&self) -> bool {
        !self.overlaps.is_empty()
    }

    pub fn ipv4(&self, host: u8) -> Ipv4Addr {
        (self.network.network().to_bits() + u32::from(host)).into()
    }

    /// 10.0.2.0/24 has fd10:0:2::/120 beside it, as in KubeVirt.
    pub fn host(&self, family: Family, host: u8) -> IpNet {
        let [_, b, c, d] = self.network.network().octets().map(u16::from);
        match family {
            Family::Ipv4 => IpNet::new_assert(self.ipv4(host).into(), self.network.prefix_len()),
            Family::Ipv6 => IpNet::new_assert(
                Ipv6Addr::new(0xfd10, b, c, d, 0, 0, 0, host.into()).into(),
                120,
            ),
        }
    }

    /// The address that the tap takes for `host`. Within the pod's network it has no subnet, whose
    /// route would hide the pod's neighbours, and there is none if the pod or its gateway has it.
    pub fn tap_address(&self, family: Family, host: u8) -> Option<IpNet> {
        let address = self.host(family, host);
        if family == Family::Ipv6 || !self.overlaps_pod() {
            return Some(address);
        }
        let is_taken = |other: &IpNet| other.addr() == address.addr();
        (!self.overlaps.iter().any(is_taken)).then(|| address.addr().into())
    }
}

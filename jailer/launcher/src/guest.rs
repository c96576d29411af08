//! The network settings that a guest should take.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// One of the guest's interfaces, as the jailer has set it up.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GuestInterface {
    /// The name under which the tap is passed to the VMM: the API's `host_dev_name`.
    pub name: String,
    /// The API's `guest_mac`. With an existing tap, any address will do.
    pub mac: Option<Mac>,
    pub mtu: u32,
    pub queue_pairs: u16,
    pub vhost: bool,
    /// Empty if the guest has to find its own.
    pub addresses: Vec<IpNet>,
    /// In the order in which they can be added: those without a gateway come first.
    pub routes: Vec<IpRoute>,
    /// Neighbours that may not answer for themselves.
    pub neighbours: Vec<Neighbour>,
    /// The IPv6 gateways, as router advertisements present them.
    pub routers: Vec<Router>,
    /// Under masquerade: the pod's addresses, at which others reach the guest.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pod_addresses: Vec<IpAddr>,
    /// How the interface differs from the one that was asked for. The user should see it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

impl GuestInterface {
    /// The addresses at which the guest is reached from outside its pod.
    pub fn external_addresses(&self) -> Vec<IpAddr> {
        match &self.pod_addresses[..] {
            [] => self.addresses.iter().map(IpNet::addr).collect(),
            translated => translated.into(),
        }
    }
}

/// A route; without a gateway the destination is on the link.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct IpRoute {
    pub destination: IpNet,
    pub gateway: Option<IpAddr>,
}

/// An address for which the [`Responder`](crate::Responder) answers ARP or neighbour solicitations.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Neighbour {
    pub address: IpAddr,
    pub mac: Mac,
}

/// An IPv6 gateway.
///
/// A guest accepts only link-local routers, and CNI plugins mostly give a global address. Such a
/// gateway gets a link-local alias, which is also among the interface's neighbours.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Router {
    pub gateway: Ipv6Addr,
    pub link_local: Ipv6Addr,
}

/// An Ethernet address, written `02:00:00:00:00:01`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Mac(pub [u8; 6]);

impl fmt::Display for Mac {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [a, b, c, d, e, f] = self.0;
        write!(out, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}")
    }
}

impl FromStr for Mac {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let octet = |part: &str| {
            let two_digits = part.len() == 2 && part.bytes().all(|digit| digit.is_ascii_hexdigit());
            u8::from_str_radix(part, 16).ok().filter(|_| two_digits)
        };
        let octets: Option<Vec<u8>> = text.split([':', '-']).map(octet).collect();
        let octets = octets.and_then(|octets| octets.try_into().ok());
        octets
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a MAC address such as 02:00:00:00:00:01"))
    }
}

impl From<Mac> for String {
    fn from(mac: Mac) -> Self {
        mac.to_string()
    }
}

impl TryFrom<String> for Mac {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

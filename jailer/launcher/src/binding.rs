//! What a caller asks of the pod's network.

use std::net::IpAddr;
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};

use crate::Mac;

const MAX_QUEUE_PAIRS: u16 = 32;
const MAX_PORTS: usize = 256;

/// How a guest interface is joined to the pod's network.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Binding {
    /// The guest takes the pod's addresses, through a bridge.
    Bridge,
    /// The pod keeps its addresses, and the guest sits behind NAT.
    Masquerade,
    /// The guest takes the pod's addresses, through a tc redirect.
    Tc,
    /// A tap or macvtap that is already there.
    Tap,
    /// No interface.
    None,
    /// The host's own sockets, through passt. `husk run` sets it up, and not the jailer.
    User,
}

/// One guest interface to set up.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NetworkRequest {
    pub binding: Binding,
    /// The pod's interface; by default the one with the default route.
    pub interface: Option<String>,
    /// The guest's Ethernet address; by default the pod's, or one derived from it.
    pub mac: Option<Mac>,
    /// For masquerade: the ports that go to the guest. Empty means all.
    pub ports: Vec<Port>,
    /// For masquerade: the network between pod and guest.
    pub subnet: Option<Ipv4Net>,
    pub queue_pairs: u16,
    /// Whether the VMM is also passed `/dev/vhost-net`.
    pub vhost: bool,
    /// For a tap: the addresses that the guest's agent sets. The jailer is not told of these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<IpNet>,
    /// For a tap: likewise, where its default routes lead.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gateways: Vec<IpAddr>,
    /// For user: whether the guest reaches the host's loopback, at its gateway's address.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub host_loopback: bool,
}

impl NetworkRequest {
    pub fn new(binding: Binding) -> Self {
        Self {
            binding,
            interface: None,
            mac: None,
            ports: Vec::new(),
            subnet: None,
            queue_pairs: 1,
            vhost: false,
            addresses: Vec::new(),
            gateways: Vec::new(),
            host_loopback: false,
        }
    }

    /// Checks that the fields fit together.
    pub fn validate(&self) -> Result<(), String> {
        let is_user = self.binding == Binding::User;
        let is_on_link = |gateway| self.addresses.iter().any(|it| it.contains(gateway));
        let problem = if self.binding == Binding::Tap && self.interface.is_none() {
            "an existing tap needs its name, as in tap=NAME".into()
        } else if is_user && !self.ports.is_empty() {
            "the user binding publishes ports with -p HOST:GUEST".into()
        } else if is_user && (self.interface.is_some() || self.vhost || self.queue_pairs != 1) {
            "the user binding takes only the options mac=MAC and host-loopback".into()
        } else if !is_user && self.host_loopback {
            "host-loopback belongs to the user binding only".into()
        } else if self.binding != Binding::Tap && !self.addresses.is_empty() {
            "an address can be given only with tap=NAME".into()
        } else if let Some(gateway) = self.gateways.iter().find(|&it| !is_on_link(it)) {
            format!("the gateway {gateway} is not in the subnet of any address=")
        } else if self.binding != Binding::Masquerade
            && (!self.ports.is_empty() || self.subnet.is_some())
        {
            "ports and a subnet belong to the masquerade binding only".into()
        } else if !(1..=MAX_QUEUE_PAIRS).contains(&self.queue_pairs) {
            format!("the number of queues must be 1 to {MAX_QUEUE_PAIRS}")
        } else if self.ports.len() > MAX_PORTS {
            format!("at most {MAX_PORTS} ports can be listed; list none to forward all")
        } else if self.ports.iter().any(|port| port.number == 0) {
            "port 0 cannot be forwarded".into()
        } else if let Some(subnet) = self.subnet.filter(|subnet| subnet.prefix_len() > 29) {
            format!("the subnet {subnet} is too small: it must be /29 or larger")
        } else if let Some(mac) = self.mac.filter(|mac| mac.0[0] & 1 != 0 || mac.0 == [0; 6]) {
            format!("{mac} is not a unicast MAC address")
        } else {
            return Ok(());
        };
        Err(problem)
    }
}

/// Parses `BINDING[,OPTION...]`, the value of `--network`.
impl FromStr for NetworkRequest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = text.split(',').map(|part| match part.split_once('=') {
            Some((key, value)) => (key.trim(), Some(value.trim())),
            None => (part.trim(), None),
        });
        let mut request = match parts.next() {
            Some(("bridge", None)) => Self::new(Binding::Bridge),
            Some(("masquerade", None)) => Self::new(Binding::Masquerade),
            Some(("tc", None)) => Self::new(Binding::Tc),
            Some(("user", None)) => Self::new(Binding::User),
            Some(("none", None)) => Self::new(Binding::None),
            Some(("tap" | "macvtap", name)) => Self {
                interface: name.map(Into::into),
                ..Self::new(Binding::Tap)
            },
            _ => {
                return Err(
                    "the binding must be bridge, masquerade, tc, user, none or tap=NAME".into(),
                );
            }
        };
        for part in parts {
            match part {
                ("interface", Some(name)) => request.interface = Some(name.into()),
                ("mac", Some(mac)) => request.mac = Some(mac.parse()?),
                ("port", Some(port)) => request.ports.push(port.parse()?),
                ("subnet", Some(subnet)) => {
                    let wrong = |_| format!("{subnet:?} is not an IPv4 subnet such as 10.0.2.0/24");
                    request.subnet = Some(subnet.parse().map_err(wrong)?);
                }
                ("queues", Some(count)) => {
                    request.queue_pairs = count
                        .parse()
                        .map_err(|_| format!("{count:?} is not a number of queues"))?;
                }
                ("vhost", None) => request.vhost = true,
                ("host-loopback", None) => request.host_loopback = true,
                ("address", Some(address)) => {
                    let wrong = |_| format!("{address:?} is not an address such as 10.0.0.2/24");
                    request.addresses.push(address.parse().map_err(wrong)?);
                }
                ("gateway", Some(gateway)) => {
                    let wrong = |_| format!("{gateway:?} is not an address such as 10.0.0.1");
                    request.gateways.push(gateway.parse().map_err(wrong)?);
                }
                (key, _) => {
                    return Err(format!(
                        "{key:?} is not one of the options interface=NAME, mac=MAC, port=PORT, subnet=CIDR, address=CIDR, gateway=ADDRESS, queues=N, vhost and host-loopback"
                    ));
                }
            }
        }
        request.validate().map(|()| request)
    }
}

/// A transport protocol that has ports.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

/// A port that masquerade forwards to the guest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    pub protocol: Protocol,
    pub number: u16,
}

/// Parses `80` or `53/udp`.
impl FromStr for Port {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
        let wrong = || format!("{text:?} is not a port such as 80, 53/udp or 3868/sctp");
        let protocol = match protocol.to_ascii_lowercase().as_str() {
            "tcp" => Protocol::Tcp,
            "udp" => Protocol::Udp,
            "sctp" => Protocol::Sctp,
            _ => return Err(wrong()),
        };
        Ok(Self {
            protocol,
            number: number.parse().map_err(|_| wrong())?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_are_parsed() {
        let request: NetworkRequest =
            "masquerade,interface=net1,port=80,port=53/UDP,queues=2,vhost"
                .parse()
                .unwrap();
        assert_eq!(request.interface.as_deref(), Some("net1"));
        assert_eq!(
            request.ports[1],
            Port {
                protocol: Protocol::Udp,
                number: 53
            }
        );
        assert_eq!((request.queue_pairs, request.vhost), (2, true));
    }

    #[test]
    fn mistakes_are_named() {
        for (text, cause) in [
            ("brigde", "must be bridge"),
            ("tap", "needs its name"),
            ("bridge,port=80", "masquerade binding only"),
            ("masquerade,port=70000", "not a port"),
            ("masquerade,port=0", "port 0"),
            ("masquerade,subnet=10.0.0.0/30", "too small"),
            ("tc,queues=0", "1 to 32"),
            ("tc,mac=01:00:00:00:00:01", "unicast"),
            ("tc,mac=02:00", "not a MAC"),
            ("user,port=80", "with -p"),
            ("user,vhost", "takes only"),
            ("tc,host-loopback", "user binding only"),
            ("user,address=10.0.0.2/24", "only with tap"),
            ("tap=a,address=10.0.0.2", "10.0.0.2/24"),
            (
                "tap=a,address=10.0.0.2/24,gateway=10.0.1.1",
                "not in the subnet",
            ),
            ("tc,speed=9", "\"speed\""),
        ] {
            let error = text.parse::<NetworkRequest>().unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}

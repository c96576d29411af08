//! The value of `-p`.

use std::fmt::{self, Display};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::str::FromStr;

/// A port of the host's whose connections go to the guest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PublishedPort {
    pub host: SocketAddrV4,
    pub guest: u16,
    pub is_udp: bool,
}

/// Parses `[ADDRESS:]HOST:GUEST[/udp]`, or one port that is both.
impl FromStr for PublishedPort {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (ports, protocol) = text.trim().split_once('/').unwrap_or((text.trim(), "tcp"));
        let is_udp = match &*protocol.to_ascii_lowercase() {
            "tcp" => false,
            "udp" => true,
            _ => return Err(format!("the protocol must be tcp or udp, not {protocol:?}")),
        };
        let port = |text: &str| {
            let number = text.parse().ok().filter(|&number| number != 0);
            number.ok_or_else(|| format!("{text:?} is not a port from 1 to 65535"))
        };
        let mut parts = ports.rsplitn(3, ':');
        let guest = port(parts.next().unwrap_or_default())?;
        let host = parts.next().map_or(Ok(guest), port)?;
        let address = match parts.next() {
            None | Some("") => Ipv4Addr::UNSPECIFIED,
            Some("localhost") => Ipv4Addr::LOCALHOST,
            Some(text) => (text.parse()).map_err(|_| format!("{text:?} is not an IPv4 address"))?,
        };
        Ok(Self {
            host: SocketAddrV4::new(address, host),
            guest,
            is_udp,
        })
    }
}

impl Display for PublishedPort {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let protocol = if self.is_udp { "udp" } else { "tcp" };
        write!(formatter, "{}:{}/{protocol}", self.host, self.guest)
    }
}

#[test]
fn ports_are_read_as_docker_reads_them() {
    let read = |text: &str| text.parse::<PublishedPort>().map(|port| port.to_string());
    assert_eq!(read("8080:80").unwrap(), "0.0.0.0:8080:80/tcp");
    assert_eq!(
        read("127.0.0.1:5353:53/UDP").unwrap(),
        "127.0.0.1:5353:53/udp"
    );
    assert_eq!(read("80").unwrap(), "0.0.0.0:80:80/tcp");
    for (text, cause) in [
        ("", "not a port"),
        ("0:80", "\"0\""),
        ("80:70000", "\"70000\""),
        ("80:80/sctp", "tcp or udp"),
        ("[::1]:80:80", "IPv4"),
    ] {
        assert!(read(text).unwrap_err().contains(cause), "{text}");
    }
}

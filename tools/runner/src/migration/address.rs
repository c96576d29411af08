//! Where the two sides of a migration meet.

use std::fmt::{self, Display};
use std::path::PathBuf;
use std::str::FromStr;

/// The address at which a target waits.
#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Unix(PathBuf),
    /// `HOST:PORT`
    Tcp(String),
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_host =
            |host: &str| !host.is_empty() && (!host.contains([':', '/']) || host.starts_with('['));
        match (text.strip_prefix("unix:"), text.rsplit_once(':')) {
            (Some(path), _) if !path.is_empty() => Ok(Self::Unix(path.into())),
            (_, Some((host, port))) if is_host(host) && port.parse::<u16>().is_ok() => {
                Ok(Self::Tcp(text.into()))
            }
            _ => Err(format!(
                "{text:?} is neither unix:PATH nor HOST:PORT, such as 0.0.0.0:4444 or [::]:4444"
            )),
        }
    }
}

impl Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(formatter, "unix:{}", path.display()),
            Self::Tcp(address) => formatter.write_str(address),
        }
    }
}

#[test]
fn an_address_reads_as_it_was_typed() {
    for text in ["unix:a:1", "node-2:4444", "[fd00::1]:1"] {
        assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
    }
    for text in [
        "", "unix:", "node", ":1", "a:99999", "tcp:a:1", "::1", "/a:1",
    ] {
        assert!(text.parse::<Address>().is_err(), "{text}");
    }
}

//! The pod's name service, to pass on to the guest.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// DNS settings for the guest.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dns {
    pub servers: Vec<IpAddr>,
    pub search: Vec<String>,
    pub hostname: Option<String>,
}

impl Dns {
    /// Reads the text of a `resolv.conf`. The host name defaults to that of this UTS namespace.
    ///
    /// Servers on loopback are left out: in the guest they would mean the guest.
    pub fn new(resolv_conf: &str, hostname: Option<String>) -> Self {
        let own_name = || {
            rustix::system::uname()
                .nodename()
                .to_str()
                .ok()
                .map(Into::into)
        };
        let mut dns = Self {
            hostname: hostname.or_else(own_name),
            ..Self::default()
        };
        for line in resolv_conf.trim_start_matches('\u{feff}').lines() {
            let mut words = line
                .split_whitespace()
                .take_while(|word| !word.starts_with(['#', ';']));
            match words.next() {
                Some("nameserver") => {
                    let server = words
                        .next()
                        .and_then(|word| word.split('%').next()?.parse::<IpAddr>().ok());
                    dns.servers
                        .extend(server.filter(|server| !server.is_loopback()));
                }
                // As in the C library, the last of these lines wins.
                Some("search" | "domain") => {
                    let names = words.map(|name| name.trim_end_matches('.'));
                    dns.search = names
                        .filter(|name| is_domain_name(name))
                        .map(Into::into)
                        .collect();
                }
                _ => {}
            }
        }
        dns
    }

    /// Searches `SUBDOMAIN.NAMESPACE.svc...` first, where a pod with that subdomain has its name.
    pub fn search_subdomain(&mut self, subdomain: &str) {
        let is_namespace = |name: &&String| name.split('.').nth(1) == Some("svc");
        let namespace = self.search.iter().find(is_namespace);
        let name = namespace.map(|namespace| format!("{subdomain}.{namespace}"));
        self.search
            .splice(..0, name.filter(|name| is_domain_name(name)));
    }
}

/// Whether the name fits DNS's wire format.
pub(crate) fn is_domain_name(name: &str) -> bool {
    name.len() <= 253 && name.split('.').all(|label| (1..=63).contains(&label.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolv_conf_is_read_as_the_c_library_reads_it() {
        let text = "# by the kubelet\r\nsearch old\nnameserver\t10.96.0.10 # dns\r\nnameserver 127.0.0.53\n\
                    nameserver fe80::1%eth0\nsearch ns.svc. a..b . svc ; note\noptions ndots:5";
        let mut dns = Dns::new(text, Some("vm".into()));
        assert_eq!(
            dns.servers,
            ["10.96.0.10", "fe80::1"].map(|text| text.parse::<IpAddr>().unwrap())
        );
        assert_eq!(dns.search, ["ns.svc", "svc"]);
        dns.search_subdomain("vms");
        assert_eq!(dns.search, ["vms.ns.svc", "ns.svc", "svc"]);
    }
}

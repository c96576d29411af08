//! Reports and sets up the guest's network.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use netlink::{Link, LinkChange, Rtnetlink};
use protocol::command::Empty;
use protocol::network::{Interface, NetworkSettings};
use serde_json::{Value, json};

use crate::error::{Context, Error, Result};

const RESOLV_CONF: &str = "/etc/resolv.conf";
const HOSTS: &str = "/etc/hosts";
const HOSTS_START: &str = "127.0.0.1 localhost\n::1 localhost\n127.0.1.1 ";

pub fn interfaces() -> Result<Value> {
    let list = |mut netlink: Rtnetlink| Ok((netlink.links()?, netlink.addresses()?));
    let (links, addresses) = Rtnetlink::open()
        .and_then(list)
        .context("list the interfaces")?;
    let counters = fs::read_to_string("/proc/net/dev").unwrap_or_default();
    let describe = |link: &Link| {
        let own = addresses
            .iter()
            .filter(|address| address.link == link.index);
        let own = own.map(|netlink::Address { address, .. }| {
            let kind = if address.addr().is_ipv4() { "ipv4" } else { "ipv6" };
            json!({ "ip-address-type": kind, "ip-address": address.addr(), "prefix": address.prefix_len() })
        });
        let mac = link
            .mac
            .unwrap_or_default()
            .map(|octet| format!("{octet:02x}"))
            .join(":");
        let mut info = json!({ "name": link.name, "hardware-address": mac });
        info["ip-addresses"] = own.collect();
        if let Some(statistics) = statistics(&counters, &link.name) {
            info["statistics"] = statistics;
        }
        info
    };
    Ok(links.iter().map(describe).collect())
}

fn statistics(proc_net_dev: &str, name: &str) -> Option<Value> {
    let mut rows = proc_net_dev.lines().filter_map(|line| line.split_once(':'));
    let (_, row) = rows.find(|(interface, _)| interface.trim() == name)?;
    let columns: Vec<u64> = row
        .split_whitespace()
        .map_while(|text| text.parse().ok())
        .collect();
    let mut statistics = json!({});
    for (direction, start) in [("rx", 0), ("tx", 8)] {
        for (offset, counter) in ["bytes", "packets", "errs", "dropped"].iter().enumerate() {
            statistics[format!("{direction}-{counter}")] = (*columns.get(start + offset)?).into();
        }
    }
    Some(statistics)
}

pub fn configure(settings: &NetworkSettings) -> Result<Empty> {
    let mut names = settings.search_domains.iter().chain(&settings.host_name);
    // They become words of /etc/resolv.conf and /etc/hosts.
    if let Some(name) =
        names.find(|name| name.contains(|c: char| c.is_whitespace() || c.is_control()))
    {
        return Err(Error::new(format!("{name:?} is not a host or domain name")));
    }
    let mut netlink = Rtnetlink::open().context("open netlink")?;
    let mut links = netlink.links().context("list the interfaces")?;
    links.retain(|link| {
        link.mac.is_some() && link.kind.as_deref().is_none_or(|kind| kind == "veth")
    });
    let setups = settings
        .interfaces
        .iter()
        .enumerate()
        .map(|(position, wanted)| InterfaceSetup::new(wanted, position, &links));
    for setup in setups.collect::<Result<Vec<_>>>()? {
        setup
            .apply(&mut netlink)
            .context(format!("set {} up", setup.link.name))?;
    }
    if let Some(name) = &settings.host_name {
        rustix::system::sethostname(name.as_bytes()).context("set the host name")?;
        // As in a container, the names of the machine itself resolve. An image's own file stays.
        // A clone has ours, with the name of the VM that was saved.
        let is_ours = |text: String| text.starts_with(HOSTS_START) && text.lines().count() == 3;
        if !Path::new(HOSTS).exists() || fs::read_to_string(HOSTS).is_ok_and(is_ours) {
            write_in_etc(HOSTS, &format!("{HOSTS_START}{name}\n"))?;
        }
    }
    if !settings.dns_servers.is_empty() {
        let mut lines: Vec<_> = settings
            .dns_servers
            .iter()
            .map(|server| format!("nameserver {server}\n"))
            .collect();
        if !settings.search_domains.is_empty() {
            lines.push(format!("search {}\n", settings.search_domains.join(" ")));
        }
        write_in_etc(RESOLV_CONF, &lines.concat())?;
    }
    Ok(Empty {})
}

/// An interface's settings, checked before anything is changed.
struct InterfaceSetup<'a> {
    link: &'a Link,
    wanted: &'a Interface,
    mac: Option<[u8; 6]>,
    neighbour_macs: Vec<[u8; 6]>,
}

impl<'a> InterfaceSetup<'a> {
    fn new(wanted: &'a Interface, position: usize, links: &'a [Link]) -> Result<Self> {
        let mac = wanted.mac.as_deref().map(parse_mac).transpose()?;
        let link = links
            .iter()
            .find(|link| link.mac == mac)
            .or(links.get(position));
        let link = link.ok_or_else(|| {
            Error::new(format!(
                "the guest has no interface number {position}; is virtio_net loaded?"
            ))
        })?;
        let neighbour_macs = wanted
            .neighbours
            .iter()
            .map(|neighbour| parse_mac(&neighbour.mac));
        Ok(Self {
            link,
            wanted,
            mac,
            neighbour_macs: neighbour_macs.collect::<Result<_>>()?,
        })
    }

    fn apply(&self, netlink: &mut Rtnetlink) -> io::Result<()> {
        let (index, wanted, unchanged) = (self.link.index, self.wanted, LinkChange::default());
        // Going down drops the link's routes, neighbours and IPv6 addresses.
        netlink.change_link(
            index,
            LinkChange {
                up: Some(false),
                ..unchanged
            },
        )?;
        // Backwards, since deleting the first address of a subnet deletes the others with it.
        for old in netlink
            .addresses()?
            .iter()
            .rev()
            .filter(|address| address.link == index)
        {
            netlink.delete_address(index, old.address)?;
        }
        let mac = self.mac.filter(|_| self.mac != self.link.mac);
        netlink.change_link(
            index,
            LinkChange {
                up: Some(true),
                mac,
                mtu: wanted.mtu,
                ..unchanged
            },
        )?;
        let has_ipv6 = Path::new("/proc/net/if_inet6").exists();
        let usable = |address: std::net::IpAddr| address.is_ipv4() || has_ipv6;
        for address in wanted
            .addresses
            .iter()
            .filter(|address| usable(address.addr()))
        {
            netlink.add_address(index, *address)?;
        }
        for (neighbour, mac) in wanted.neighbours.iter().zip(&self.neighbour_macs) {
            if usable(neighbour.address) {
                netlink.add_neighbour(index, neighbour.address, *mac)?;
            }
        }
        // A gateway must be reachable before a route can use it.
        let mut routes = wanted.routes.clone();
        routes.sort_by_key(|route| route.gateway.is_some());
        routes.retain(|route| usable(route.destination.addr()));
        routes
            .iter()
            .try_for_each(|route| netlink.add_route(index, route.destination, route.gateway))
    }
}

fn parse_mac(text: &str) -> Result<[u8; 6]> {
    let octets: Option<Vec<_>> = text
        .split(':')
        .map(|hex| u8::from_str_radix(hex, 16).ok())
        .collect();
    let mac = octets.and_then(|octets| octets.try_into().ok());
    mac.ok_or_else(|| Error::new(format!("{text:?} is not a MAC address")))
}

fn write_in_etc(path: &str, text: &str) -> Result<()> {
    let _ = fs::create_dir("/etc");
    let written = match fs::write(path, text) {
        // A link to the file of a resolver that is not running.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            fs::remove_file(path).and_then(|()| fs::write(path, text))
        }
        Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => bind_mount_over(path, text),
        written => written,
    };
    written.context(format!("write {path}"))
}

/// Mounts a file in memory over one on a read-only root. One that is absent has to stay so.
fn bind_mount_over(path: &str, text: &str) -> io::Result<()> {
    let copy = Path::new("/dev").join(format!(".husk{}", path.replace('/', "-")));
    fs::write(&copy, text)?;
    match rustix::mount::mount_bind(&copy, path) {
        Err(rustix::io::Errno::NOENT) => Ok(()),
        mounted => Ok(mounted?),
    }
}

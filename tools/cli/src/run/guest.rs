//! What `husk run` tells the guest through its agent.

use anyhow::{Context, Result};
use launcher::GuestInterface;
use protocol::network::{Interface, Neighbour, NetworkSettings, Route};

use crate::api::{AGENT_PATIENCE, Api, agent_route};

/// The same that the DHCP server would give.
pub fn network_settings(vmm: &launcher::Vm) -> NetworkSettings {
    let dns = vmm.dns();
    let has_network = vmm
        .interfaces()
        .iter()
        .any(|interface| !interface.addresses.is_empty());
    NetworkSettings {
        interfaces: vmm.interfaces().iter().map(interface).collect(),
        dns_servers: if has_network {
            dns.servers.clone()
        } else {
            Vec::new()
        },
        search_domains: dns.search.clone(),
        host_name: dns.hostname.clone(),
    }
}

fn interface(interface: &GuestInterface) -> Interface {
    let route = |route: &launcher::IpRoute| Route {
        destination: route.destination,
        gateway: route.gateway,
    };
    let neighbour = |known: &launcher::Neighbour| Neighbour {
        address: known.address,
        mac: known.mac.to_string(),
    };
    Interface {
        mac: interface.mac.map(String::from),
        mtu: Some(interface.mtu),
        addresses: interface.addresses.clone(),
        routes: interface.routes.iter().map(route).collect(),
        neighbours: interface.neighbours.iter().map(neighbour).collect(),
    }
}

pub fn set_network(api: &Api, settings: &NetworkSettings) -> Result<()> {
    let applied = api.put(&agent_route("/network", AGENT_PATIENCE, &[]), settings);
    applied
        .map(drop)
        .context("cannot set the guest's network up")
}

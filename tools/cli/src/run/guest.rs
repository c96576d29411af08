//! What `husk run` tells the guest through its agent.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use launcher::GuestInterface;
use protocol::api::{AgentStatus, FaultKind};
use protocol::command::Empty;
use protocol::network::{Interface, Neighbour, NetworkSettings, Route};
use serde_json::Value;

use crate::api::{AGENT_PATIENCE, Api, agent_route, fault_kind};
use crate::session;
use crate::terminal::complain;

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

#[derive(Clone)]
pub struct GuestSetup {
    pub network: NetworkSettings,
    /// Otherwise a guest that boots asks DHCP.
    pub sets_network_at_boot: bool,
    /// The guest believes that it is still when and where the snapshot was made.
    pub is_clone: bool,
}

impl GuestSetup {
    pub fn apply(&self, api: &Api) -> Result<()> {
        if self.is_clone
            && let Err(error) = set_time(api)
        {
            complain(format_args!("the clone's clock is behind: {error:#}"));
        }
        if !self.is_clone && !self.sets_network_at_boot {
            return Ok(());
        }
        match api.put(&agent_route("/network", AGENT_PATIENCE, &[]), &self.network) {
            Err(error) if self.is_clone && fault_kind(&error) == Some(FaultKind::Unsupported) => {
                // The clone is of use without it, and the user can do it by hand.
                if let Err(error) = set_interfaces_with_ip(api, &self.network.interfaces) {
                    complain(format_args!(
                        "cannot give the clone its addresses: {error:#}"
                    ));
                }
                Ok(())
            }
            applied => applied
                .map(drop)
                .context("cannot set the guest's network up"),
        }
    }
}

fn set_time(api: &Api) -> Result<()> {
    if api
        .put(&agent_route("/time", AGENT_PATIENCE, &[]), &Empty {})
        .is_ok()
    {
        return Ok(());
    }
    // The stock agent refuses in a guest that has no `hwclock`, as many images have not.
    let now = format!("@{}", UNIX_EPOCH.elapsed()?.as_secs());
    session::output_of(api, &["date", "-s", &now]).map(drop)
}

/// For the stock agent, which can only run programs. A DHCP client in the guest sees the link go
/// down and up, and fetches the rest.
fn set_interfaces_with_ip(api: &Api, interfaces: &[Interface]) -> Result<()> {
    if interfaces.is_empty() {
        return Ok(());
    }
    let links: Vec<Value> = api.get(&agent_route("/info/interfaces", AGENT_PATIENCE, &[]))?;
    let names = links
        .iter()
        .filter_map(|link| link["name"].as_str())
        .filter(|name| *name != "lo");
    for (name, interface) in names.zip(interfaces) {
        // Only the name comes from the guest, and it stays one word.
        let ip = |words: String| {
            let words = words
                .split(' ')
                .map(|word| if word == "{}" { name } else { word });
            session::output_of(api, &["ip"].into_iter().chain(words).collect::<Vec<_>>())
        };
        ip("link set dev {} down".into())?;
        ip("address flush dev {}".into())?;
        let mac = interface.mac.iter().map(|mac| format!("address {mac}"));
        let mtu = interface.mtu.map(|mtu| format!("mtu {mtu}"));
        for setting in mac.chain(mtu).chain(["up".into()]) {
            ip(format!("link set dev {{}} {setting}"))?;
        }
        for address in &interface.addresses {
            ip(format!("address replace {address} dev {{}}"))?;
        }
        for Route {
            destination,
            gateway,
        } in &interface.routes
        {
            let via = gateway
                .map(|gateway| format!(" via {gateway}"))
                .unwrap_or_default();
            ip(format!("route replace {destination}{via} dev {{}}"))?;
        }
    }
    Ok(())
}

/// A clone's agent was running before, and does not announce itself. Finding it raises the event.
pub fn find_agent_of_clone(api: &Api) {
    // The first connections may be lost in the reset of vsock.
    for pause_ms in [10, 100, 1000, 3000] {
        match api.get::<AgentStatus>(&agent_route("", AGENT_PATIENCE, &[])) {
            Ok(status) if !status.connected => std::thread::sleep(Duration::from_millis(pause_ms)),
            _ => return,
        }
    }
    complain("the clone has no agent, so its clock and addresses are still the snapshot's");
}

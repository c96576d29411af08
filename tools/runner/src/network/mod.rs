//! The guest's interfaces: those that the jailer makes, and the one that passt serves.

mod passt;
mod port;
mod relay;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use client::Client;
use launcher::{Binding, Dns, GuestInterface, IpNet, IpRoute, Mac, NetworkRequest, VmmProcess};
use spec::{MacAddress, NetworkInterface};

pub use port::PublishedPort;

use passt::Passt;

/// The name under which the VMM is lent the link to passt.
const USER_LINK: &str = "user network";
/// No other machine sees it, so every guest can have the same.
const USER_MAC: Mac = Mac([0x02, 0x68, 0x75, 0x73, 0x6b, 0x01]);
/// The fewer the frames, the faster passt is. None of them goes on a wire.
const USER_MTU: u32 = 65_520;

/// What a VM's network is to be.
pub(crate) struct NetworkPlan<'a> {
    pub requests: &'a [NetworkRequest],
    pub published_ports: &'a [PublishedPort],
    /// These take the place of the host's.
    pub dns_servers: &'a [IpAddr],
}

/// A VM's interfaces, whose taps or sockets the VMM has been lent.
pub(crate) struct Network {
    pub interfaces: Vec<GuestInterface>,
    /// The VMM's description of each.
    pub devices: Vec<NetworkInterface>,
    pub dns: Dns,
}

impl NetworkPlan<'_> {
    /// Checks that something will act on each setting.
    pub fn validate(&self, agent_sets_network: bool) -> Result<()> {
        let bindings = self.requests.iter().map(|request| request.binding);
        let users = bindings.filter(|&binding| binding == Binding::User).count();
        ensure!(users < 2, "a VM can have only one --network user");
        ensure!(
            users == 1 || self.published_ports.is_empty(),
            "-p needs --network user; masquerade has port=PORT instead"
        );
        let is_addressed =
            |it: &NetworkRequest| it.binding != Binding::Tap || !it.addresses.is_empty();
        let is_told = users == 1 || agent_sets_network && self.requests.iter().any(is_addressed);
        ensure!(
            is_told || self.dns_servers.is_empty(),
            "--dns needs --network user, or a network that husk-agent sets up"
        );
        Ok(())
    }

    /// What to ask the jailer for.
    pub fn jailer_requests(&self) -> Vec<NetworkRequest> {
        let own = self
            .requests
            .iter()
            .filter(|it| it.binding != Binding::User);
        let without_addresses = |request: &NetworkRequest| NetworkRequest {
            addresses: Vec::new(),
            gateways: Vec::new(),
            ..request.clone()
        };
        own.map(without_addresses).collect()
    }
}

impl Network {
    /// Adds the user network to what the jailer has made.
    ///
    /// A clone's first interfaces take over the devices `saved`, and keep their ids.
    pub fn connect(
        plan: &NetworkPlan,
        saved: &[NetworkInterface],
        vmm: &VmmProcess,
        api: &Client,
    ) -> Result<Self> {
        let mut network = Self {
            interfaces: Vec::new(),
            devices: Vec::new(),
            dns: vmm.dns().clone(),
        };
        if !plan.dns_servers.is_empty() {
            network.dns.servers = plan.dns_servers.into();
        }
        let mut made = vmm.interfaces().iter().cloned();
        // The saved ids have gaps if some interfaces had been detached.
        let new_ids = (0..).map(|number| format!("eth{number}"));
        let new_ids = new_ids.filter(|id| saved.iter().all(|it| it.iface_id != *id));
        let ids = saved.iter().map(|it| it.iface_id.clone()).chain(new_ids);
        for (index, (request, iface_id)) in plan.requests.iter().zip(ids).enumerate() {
            let mut interface = match request.binding {
                Binding::User => network.start_user(request, plan, saved.get(index), api)?,
                _ => made.next().context("the jailer left an interface out")?,
            };
            interface.addresses.extend(&request.addresses);
            (interface.routes).extend(request.gateways.iter().copied().map(default_route));
            network.devices.push(NetworkInterface {
                iface_id,
                host_dev_name: interface.name.clone(),
                guest_mac: interface.mac.map(|mac| MacAddress(mac.0)),
                mtu: interface.mtu.try_into().ok(),
                vhost_net: interface.vhost,
                num_queue_pairs: Some(interface.queue_pairs),
                ..NetworkInterface::default()
            });
            network.interfaces.push(interface);
        }
        Ok(network)
    }

    pub fn ids(&self) -> Vec<String> {
        self.devices.iter().map(|it| it.iface_id.clone()).collect()
    }

    /// The addresses at which others reach the guest, each with the id of its interface.
    pub fn external_addresses(&self) -> Vec<(String, IpAddr)> {
        let mut all = Vec::new();
        for (id, interface) in self.ids().into_iter().zip(&self.interfaces) {
            let addresses = interface.external_addresses().into_iter();
            let reachable = addresses.filter(|_| interface.name != USER_LINK);
            all.extend(reachable.map(|address| (id.clone(), address)));
        }
        all
    }

    fn start_user(
        &mut self,
        request: &NetworkRequest,
        plan: &NetworkPlan,
        saved: Option<&NetworkInterface>,
        api: &Client,
    ) -> Result<GuestInterface> {
        saved.map(ensure_plain).transpose()?;
        let given = plan.dns_servers;
        ensure!(
            given.iter().all(IpAddr::is_ipv4),
            "--network user has no IPv6, so --dns needs IPv4 addresses"
        );
        // In the guest, a loopback address would mean the guest.
        let resolver = given.iter().find_map(|server| match server {
            IpAddr::V4(server) if server.is_loopback() => Some(*server),
            _ => None,
        });
        let servers = &mut self.dns.servers;
        servers.retain(|server| server.is_ipv4() && !server.is_loopback());
        if given.is_empty() || resolver.is_some() {
            servers.insert(0, passt::RESOLVER.into());
        }
        let guest_mac = request.mac.unwrap_or(USER_MAC);
        // A guest cannot go above the MTU that its device had when it booted.
        let mtu = saved.map_or(USER_MTU, |saved| saved.mtu.unwrap_or(1500).into());
        let passt = Passt {
            guest_mac,
            mtu: mtu.min(USER_MTU),
            ports: plan.published_ports,
            dns_servers: if given.is_empty() { &[] } else { servers },
            resolver,
            host_loopback: request.host_loopback,
        };
        api.lend(USER_LINK, &[relay::start(Some(passt.start()?))?.as_fd()])?;
        Ok(GuestInterface {
            name: USER_LINK.into(),
            mac: Some(guest_mac),
            mtu: passt.mtu,
            queue_pairs: 1,
            addresses: vec![IpNet::new(passt::GUEST.into(), passt::PREFIX_LEN)?],
            routes: vec![default_route(passt::GATEWAY.into())],
            ..GuestInterface::default()
        })
    }
}

/// Lends the VMM a link to nowhere, on which a clone can restore an interface that it will not
/// keep. Gives its name.
pub(crate) fn lend_dead_link(saved: &NetworkInterface, api: &Client) -> Result<String> {
    ensure_plain(saved)?;
    let name = format!("no network for {}", saved.iface_id);
    api.lend(&name, &[relay::start(None)?.as_fd()])?;
    Ok(name)
}

fn ensure_plain(saved: &NetworkInterface) -> Result<()> {
    ensure!(
        !saved.vhost_net && saved.num_queue_pairs.unwrap_or(1) == 1,
        "the snapshot's {} has vhost or several queues, so a clone must give it a tap too",
        saved.iface_id
    );
    Ok(())
}

fn default_route(gateway: IpAddr) -> IpRoute {
    let anywhere = match gateway {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    IpRoute {
        destination: IpNet::new_assert(anywhere, 0),
        gateway: Some(gateway),
    }
}

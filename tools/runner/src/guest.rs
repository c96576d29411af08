//! What `husk run` tells the guest through its agent.

use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use client::{AGENT_TIMEOUT, Client, agent_route};
use launcher::GuestInterface;
use protocol::api::{AgentStatus, FaultKind};
use protocol::command::{Empty, MountShare};
use protocol::network::{Interface, Neighbour, NetworkSettings, Route};
use serde_json::Value;
use spec::VmConfig;

use crate::network::Network;
use crate::share::Share;
use crate::{exec, freeze};

/// How long a clone has to find a device that was plugged into it.
const HOTPLUG_TIMEOUT: Duration = Duration::from_secs(60);

/// The guest's network settings, for its agent. They are the same that our DHCP server gives.
pub fn network_settings(
    Network {
        interfaces, dns, ..
    }: &Network,
) -> NetworkSettings {
    let has_network = interfaces.iter().any(|it| !it.addresses.is_empty());
    NetworkSettings {
        interfaces: interfaces.iter().map(interface).collect(),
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

/// What has to be set in the guest once its agent is up.
#[derive(Clone)]
pub struct GuestSetup {
    pub network: NetworkSettings,
    /// The id of each interface in `network`.
    pub interface_ids: Vec<String>,
    /// Whether the agent sets the network up after a boot. Otherwise the guest uses DHCP.
    pub sets_network_at_boot: bool,
    /// The VM's folders, of which the agent mounts those that have a mount point.
    pub shares: Vec<Share>,
    pub origin: GuestOrigin,
}

/// How the guest that is running got here.
#[derive(Clone)]
pub enum GuestOrigin {
    Boot,
    /// It wakes with the clock, the addresses and the mounts that it had when it was saved.
    Snapshot(CloneChanges),
    /// It needs nothing, unless it was moved before it had been set up.
    Migration,
}

/// How a clone differs from its snapshot.
#[derive(Clone)]
pub struct CloneChanges {
    pub saved_shares: Vec<Share>,
    /// If it has been given more virtio disks: how many it has in all.
    pub disk_count: Option<usize>,
    pub has_new_interfaces: bool,
}

impl GuestSetup {
    /// Forgets the interfaces and the folders that the VM no longer has.
    pub fn retain_devices(&mut self, config: &VmConfig) {
        (self.shares).retain(|share| config.filesystems.iter().any(|it| it.tag == share.tag));
        let remaining = &config.network_interfaces;
        let ids = std::mem::take(&mut self.interface_ids).into_iter();
        (self.interface_ids, self.network.interfaces) = ids
            .zip(std::mem::take(&mut self.network.interfaces))
            .filter(|(id, _)| remaining.iter().any(|interface| interface.iface_id == *id))
            .unzip();
    }

    /// Sets a clone's clock, sets the network up where that is the agent's job, and mounts folders.
    pub fn apply(&self, api: &Client) -> Result<()> {
        let sets_network = match &self.origin {
            GuestOrigin::Boot => self.sets_network_at_boot,
            GuestOrigin::Snapshot(changes) => self.wake_clone(changes, api).map(|()| true)?,
            GuestOrigin::Migration => self.sets_network_at_boot && !has_address(api)?,
        };
        if sets_network {
            self.set_network(api)?;
        }
        for request in self.mounts() {
            mount(api, &request, self.is_clone())
                .with_context(|| format!("cannot mount {} in the guest", request.path))?;
        }
        Ok(())
    }

    fn is_clone(&self) -> bool {
        matches!(self.origin, GuestOrigin::Snapshot(_))
    }

    fn wake_clone(&self, changes: &CloneChanges, api: &Client) -> Result<()> {
        // The deadline of a guest that was saved while frozen has stayed with the original's VMM.
        if freeze::is_frozen(api, AGENT_TIMEOUT).unwrap_or(false) {
            freeze::thaw(api).context("cannot thaw the clone's file systems")?;
        }
        if let Err(error) = set_time(api) {
            log::error!("the clone's clock is behind: {error:#}");
        }
        if let Some(count) = changes.disk_count {
            wait_for_devices(api, "/proc/partitions", count, |line| {
                let name = line.rsplit(' ').next().unwrap_or_default();
                name.starts_with("vd") && name.bytes().all(|it| it.is_ascii_lowercase())
            })?;
        }
        if changes.has_new_interfaces {
            // Linux names them eth0, and udev enp0s3 or the like.
            let is_ethernet = |line: &str| line.trim_start().starts_with('e');
            wait_for_devices(api, "/proc/net/dev", self.interface_ids.len(), is_ethernet)?;
        }
        Ok(())
    }

    /// What there is to mount, with each folder before those within it.
    fn mounts(&self) -> Vec<MountShare> {
        let saved = match &self.origin {
            GuestOrigin::Snapshot(changes) => &changes.saved_shares[..],
            _ => &[],
        };
        let changed = self.shares.iter().filter(|share| !saved.contains(share));
        let changed = Vec::from_iter(changed.filter_map(|it| it.mount_point.as_deref()));
        let mut mounts = Vec::from_iter(self.shares.iter().filter_map(Share::mount_request));
        // A clone keeps its other mounts, and the files that it has open in them.
        mounts.retain(|it| {
            changed
                .iter()
                .any(|path| Path::new(&it.path).starts_with(path))
        });
        mounts.sort_by_key(|it| it.path.len());
        mounts
    }

    fn set_network(&self, api: &Client) -> Result<()> {
        match api.put(&agent_route("/network", AGENT_TIMEOUT, &[]), &self.network) {
            Err(error) if self.is_clone() && error.agent_kind() == Some(FaultKind::Unsupported) => {
                // This is not fatal: the clone works without a network, and the user can set one
                // up.
                if let Err(error) = set_interfaces_with_ip(api, &self.network.interfaces) {
                    log::error!("cannot give the clone its addresses: {error:#}");
                }
                Ok(())
            }
            applied => applied
                .map(drop)
                .context("cannot set the guest's network up"),
        }
    }
}

/// Whether the guest has an address that it did not give itself.
fn has_address(api: &Client) -> Result<bool> {
    let links: Vec<Value> = api.get(&agent_route("/info/interfaces", AGENT_TIMEOUT, &[]))?;
    let entries = links
        .iter()
        .filter_map(|link| link["ip-addresses"].as_array());
    let mut addresses =
        (entries.flatten()).filter_map(|it| it["ip-address"].as_str()?.parse().ok());
    Ok(addresses.any(|address| match address {
        IpAddr::V4(address) => !address.is_loopback(),
        IpAddr::V6(address) => !address.is_loopback() && !address.is_unicast_link_local(),
    }))
}

/// Repeats `attempt` while the guest may still be looking for a device that was plugged.
fn retry_for_hotplug(mut attempt: impl FnMut() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < HOTPLUG_TIMEOUT => {}
            outcome => return outcome,
        }
        std::thread::sleep((start.elapsed() / 4).min(Duration::from_secs(1)));
    }
}

/// Waits until `count` lines of the guest's file `table` are those of a device.
fn wait_for_devices(
    api: &Client,
    table: &str,
    count: usize,
    is_device: impl Fn(&str) -> bool,
) -> Result<()> {
    const MAX_TABLE_LEN: u64 = 1 << 20;
    let route = agent_route("/files", AGENT_TIMEOUT, &[("path", table)]);
    retry_for_hotplug(|| {
        let body = api.request("GET", &route).call()?.body();
        let text = io::read_to_string(io::Read::take(body, MAX_TABLE_LEN))?;
        ensure!(
            text.lines().filter(|line| is_device(line)).count() >= count,
            "the clone has not found its new devices; its kernel needs CONFIG_HOTPLUG_PCI_ACPI"
        );
        Ok(())
    })
}

/// `may_be_new` says that the guest may not have found the folder's device yet.
fn mount(api: &Client, request: &MountShare, may_be_new: bool) -> Result<()> {
    let route = agent_route("/mounts", AGENT_TIMEOUT, &[]);
    let by_agent = || api.put(&route, request).map(drop);
    let mut attempt: Box<dyn FnMut() -> Result<()>> = match by_agent() {
        Err(error) if error.agent_kind() == Some(FaultKind::Unsupported) => {
            // This fails unless a clone has the snapshot's folder there.
            let _ = exec::run_helper(api, &["umount", "-l", "-t", "virtiofs", &request.path]);
            exec::run_helper(api, &["mkdir", "-p", &request.path])?;
            let mode = if request.read_only { "ro" } else { "rw" };
            let words = [
                "mount",
                "-t",
                "virtiofs",
                "-o",
                mode,
                &request.tag,
                &request.path,
            ];
            Box::new(move || exec::run_helper(api, &words).map(drop))
        }
        Err(error) if error.agent_kind() == Some(FaultKind::NotFound) => {
            Box::new(|| Ok(by_agent()?))
        }
        outcome => return Ok(outcome?),
    };
    match may_be_new {
        true => retry_for_hotplug(attempt),
        false => attempt(),
    }
}

fn set_time(api: &Client) -> Result<()> {
    if api
        .put(&agent_route("/time", AGENT_TIMEOUT, &[]), &Empty {})
        .is_ok()
    {
        return Ok(());
    }
    // The stock agent refuses in a guest that has no `hwclock`, as many images have not.
    let now = format!("@{}", UNIX_EPOCH.elapsed()?.as_secs());
    exec::run_helper(api, &["date", "-s", &now]).map(drop)
}

/// Sets a clone's interfaces up by running `ip`, for the stock agent, which has no command for
/// that. A DHCP client in the guest sees the link go down and up, and fetches the DNS settings.
fn set_interfaces_with_ip(api: &Client, interfaces: &[Interface]) -> Result<()> {
    if interfaces.is_empty() {
        return Ok(());
    }
    let links: Vec<Value> = api.get(&agent_route("/info/interfaces", AGENT_TIMEOUT, &[]))?;
    let names = links
        .iter()
        .filter_map(|link| link["name"].as_str())
        .filter(|name| *name != "lo");
    for (name, interface) in names.zip(interfaces) {
        // `{}` stands for the interface's name. That comes from the guest, so it is put in after
        // the text has been split into words, and cannot add any.
        let ip = |words: String| {
            let words = words
                .split(' ')
                .map(|word| if word == "{}" { name } else { word });
            exec::run_helper(api, &["ip"].into_iter().chain(words).collect::<Vec<_>>())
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

/// Makes the VMM emit `agent_connected` for a clone. An agent announces itself only when it starts,
/// and a clone's started long ago, so it has to be asked. Tells whether it has one.
pub fn find_agent_of_clone(api: &Client) -> bool {
    // A restore resets vsock, which may drop the first connections.
    for pause_ms in [10, 100, 1000, 3000] {
        match api.get::<AgentStatus>(&agent_route("", AGENT_TIMEOUT, &[])) {
            Ok(status) if !status.connected => std::thread::sleep(Duration::from_millis(pause_ms)),
            status => return status.is_ok(),
        }
    }
    log::error!("the clone has no agent, so its clock and addresses are still the snapshot's");
    false
}

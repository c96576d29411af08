//! Joins the guest to the pod's network.
//!
//! The pod's interface keeps its name, MAC, addresses and routes under every binding; the jailer
//! only adds things around it, named after its index. So a launch is undone by removing those, and
//! a second launch finds the pod's settings where the first one did.

mod masquerade;
mod nftables;
mod settings;
mod subnet;
mod sysctl;
mod tap;
mod tc;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use launcher::protocol::MAX_INTERFACES;
use launcher::{Binding, GuestInterface, Mac, NetworkRequest};
use netlink::{Link, LinkChange, Rtnetlink};
use rustix::process::Pid;

use self::settings::PodInterface;
use self::sysctl::Sysctl;
use crate::error::{Context, Result, bail};
use crate::procfs::ProcFs;

const PREFIX: &str = "husk-";
/// Fixed, so that a guest restored in another pod still knows its gateway.
const TAP_MAC: [u8; 6] = [0x02, b'h', b'u', b's', b'k', 1];
const BRIDGE_MAC: [u8; 6] = [0x02, b'h', b'u', b's', b'k', 2];

/// What may be done in the current network namespace.
#[derive(Clone, Copy, PartialEq)]
pub enum NetworkAccess {
    /// It is a pod's: any binding.
    Pod,
    /// It is the host's: only attach to taps that are there.
    HostTaps,
    /// It is the host's, and the launcher is not root: no interface at all.
    Denied,
    /// Only attach to taps that the caller may use.
    Unprivileged,
}

/// Whether the current network namespace is the machine's first, or that of process 1.
pub fn is_host_namespace(proc: &ProcFs, within_pod: bool) -> Result<bool> {
    let own = proc
        .myself()?
        .namespace("net")
        .context("read the network namespace")?;
    let of_init = proc
        .process(Pid::INIT)
        .and_then(|init| init.namespace("net"));
    // Settings that hold for the whole machine appear only in its first namespace.
    Ok((!within_pod && of_init.ok() == Some(own))
        || Sysctl::open()?.exists("core/netdev_max_backlog"))
}

/// The guest's interfaces. Unless it is kept, dropping this puts the pod's network back.
#[derive(Default)]
pub struct Network {
    pub interfaces: Vec<GuestInterface>,
    /// For the VMM: taps and vhost-net.
    pub passed_fds: Vec<(String, OwnedFd)>,
    /// For the DHCP server: one for each interface that has addresses.
    pub responder_taps: Vec<OwnedFd>,
    /// The pod's interfaces that have been touched, by index.
    bound: Vec<u32>,
    sysctl: Option<Sysctl>,
}

impl Network {
    pub fn bind(requests: &[NetworkRequest], access: NetworkAccess) -> Result<Self> {
        if requests.len() > MAX_INTERFACES {
            bail!("a VM can have at most {MAX_INTERFACES} network interfaces");
        }
        let mut network = Self::default();
        for request in requests
            .iter()
            .filter(|request| request.binding != Binding::None)
        {
            request.validate().context("use the network settings")?;
            match (request.binding, access) {
                _ if request.binding == Binding::User || !request.addresses.is_empty() => {
                    bail!("the user binding and address= work only with `husk run`")
                }
                (_, NetworkAccess::Pod)
                | (Binding::Tap, NetworkAccess::HostTaps | NetworkAccess::Unprivileged) => {
                    network.add(request, access)?
                }
                (Binding::Tap, NetworkAccess::Denied) => {
                    bail!("only root can give a VM one of the host's taps")
                }
                (_, NetworkAccess::Unprivileged) => bail!(
                    "the bridge, masquerade and tc bindings need root or husk-node; without them, use tap=NAME or none"
                ),
                _ => bail!(
                    "this is the host's own network, whose interfaces are never taken over; use a pod or a network namespace, or tap=NAME"
                ),
            }
        }
        Ok(network)
    }

    /// Leaves the network as it now is.
    pub fn keep(mut self) {
        self.bound.clear();
        self.sysctl = None;
    }

    /// The interfaces as JSON, for a client that configures the VMM itself.
    pub fn describe(&self) -> String {
        format!(
            "{:#}\n",
            serde_json::json!({"version": 1, "interfaces": self.interfaces})
        )
    }

    fn add(&mut self, request: &NetworkRequest, access: NetworkAccess) -> Result<()> {
        let mut netlink = Rtnetlink::open().context("open a netlink socket")?;
        let link = settings::choose_link(&mut netlink, request.interface.as_deref())?;
        let name = &link.name;
        if self
            .interfaces
            .iter()
            .any(|interface| interface.name == *name)
        {
            bail!(
                "the interface {name} is given to the guest twice; name another with interface=NAME"
            );
        }
        let (queues, settings) = if request.binding == Binding::Tap {
            let queues = tap::attach(
                &link,
                request.queue_pairs,
                access != NetworkAccess::Unprivileged,
            )
            .context(format_args!("attach to {name}"))?;
            // A macvtap receives only what is sent to its own address.
            let own_mac = link
                .mac
                .filter(|_| link.kind.as_deref() != Some("tun"))
                .map(Mac);
            (
                queues,
                GuestInterface {
                    mac: request.mac.or(own_mac),
                    mtu: link.mtu,
                    ..GuestInterface::default()
                },
            )
        } else {
            self.bind_interface(&mut netlink, &link, request)?
        };
        self.passed_fds
            .extend(queues.into_iter().map(|queue| (name.clone(), queue)));
        for _ in (0..request.queue_pairs).filter(|_| request.vhost) {
            let vhost = File::options()
                .read(true)
                .write(true)
                .open("/dev/vhost-net")
                .context("open /dev/vhost-net (is the vhost_net module loaded?)")?;
            self.passed_fds
                .push(("/dev/vhost-net".into(), vhost.into()));
        }
        self.interfaces.push(GuestInterface {
            name: name.clone(),
            queue_pairs: request.queue_pairs,
            vhost: request.vhost,
            ..settings
        });
        Ok(())
    }

    fn bind_interface(
        &mut self,
        netlink: &mut Rtnetlink,
        link: &Link,
        request: &NetworkRequest,
    ) -> Result<(Vec<OwnedFd>, GuestInterface)> {
        let name = &link.name;
        // Cilium's netkit devices carry no real Ethernet frames: their address is all zeroes, and
        // they do no ARP. A guest cannot take the place of one, but can be routed through it.
        let lacks_mac = link.mac == Some([0; 6]);
        let tap_name = tap_name(link);
        // The tap lives exactly as long as its VMM, so making it is also the claim on the interface.
        let queues = match tap::create(&tap_name, request.queue_pairs) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                bail!("another VM in this pod is using the interface {name}")
            }
            result => result.context(format_args!("make a tap for {name}"))?,
        };
        self.bound.push(link.index);
        release(netlink, link.index)
            .context(format_args!("remove an earlier VM's binding from {name}"))?;

        let pod = PodInterface::read(netlink, link)
            .context(format_args!("read the settings of {name}"))?;
        let change = LinkChange {
            mac: Some(TAP_MAC),
            mtu: Some(link.mtu),
            ..LinkChange::default()
        };
        let tap = bring_up(netlink, &tap_name, change)
            .context(format_args!("set up the tap for {name}"))?;
        let mut settings = if request.binding == Binding::Masquerade || lacks_mac {
            let sysctl = match &mut self.sysctl {
                Some(sysctl) => sysctl,
                none => none.insert(Sysctl::open()?),
            };
            masquerade::bind(netlink, sysctl, &pod, &tap, request)
                .context(format_args!("masquerade behind {name}"))?
        } else {
            let settings = pod.guest_settings(netlink, request.mac)?;
            match request.binding {
                Binding::Bridge => {
                    bridge(netlink, link, tap.index).context(format_args!("bridge {name}"))?
                }
                _ => tc::cross_connect(netlink, link.index, tap.index)
                    .context(format_args!("redirect {name} with tc"))?,
            }
            settings
        };

        if lacks_mac && request.binding != Binding::Masquerade {
            settings.note = Some(format!(
                "{name} has no MAC address, so the guest is masqueraded behind it"
            ));
        }

        if !settings.addresses.is_empty() {
            let mut divert = || {
                let name = device_name("dhcp", link.index);
                self.responder_taps.push(tap::create_plain(&name)?);
                let responder = bring_up(netlink, &name, arp_off())?;
                tc::divert_requests(netlink, tap.index, responder.index, &settings)
            };
            divert().context(format_args!(
                "set up DHCP for {name} (it needs the sch_ingress, cls_u32 and act_mirred modules)"
            ))?;
        }
        Ok((queues, settings))
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let released = self
            .bound
            .iter()
            .map(|&link| release(&mut Rtnetlink::open()?, link));
        for error in released
            .chain(self.sysctl.take().map(Sysctl::restore))
            .filter_map(io::Result::err)
        {
            eprintln!("husk-jailer: cannot put the pod's network back: {error}");
        }
    }
}

fn device_name(role: &str, link: u32) -> String {
    format!("{PREFIX}{role}{link}")
}

/// A pod's annotations tell Istio the name of the first tap, so that must be known before the pod
/// exists. No link has the index 0.
fn tap_name(link: &Link) -> String {
    device_name("tap", if link.name == "eth0" { 0 } else { link.index })
}

fn find_link(netlink: &mut Rtnetlink, name: &str) -> io::Result<Option<Link>> {
    Ok(netlink.links()?.into_iter().find(|link| link.name == name))
}

fn arp_off() -> LinkChange {
    LinkChange {
        arp: Some(false),
        ..LinkChange::default()
    }
}

/// Brings up a link that the jailer has made. It gets no IPv6 address, so it sends nothing itself.
fn bring_up(netlink: &mut Rtnetlink, name: &str, change: LinkChange) -> io::Result<Link> {
    let link = find_link(netlink, name)?.ok_or(io::ErrorKind::NotFound)?;
    netlink.suppress_link_local(link.index)?;
    netlink.change_link(
        link.index,
        LinkChange {
            up: Some(true),
            ..change
        },
    )?;
    Ok(link)
}

fn bridge(netlink: &mut Rtnetlink, pod: &Link, tap: u32) -> io::Result<()> {
    if find_link(netlink, &pod.name)?.is_some_and(|link| link.master.is_some()) {
        return Err(io::Error::other(
            "it is already a port of another bridge or bond",
        ));
    }
    let name = device_name("br", pod.index);
    netlink.add_bridge(&name, BRIDGE_MAC)?;
    // With ARP on, the pod would defend the address that the guest is about to take.
    let bridge = bring_up(netlink, &name, arp_off())?;
    for port in [pod.index, tap] {
        netlink.change_link(
            port,
            LinkChange {
                master: Some(bridge.index),
                ..LinkChange::default()
            },
        )?;
    }
    pod.mac.map_or(Ok(()), |mac| netlink.pin_to_port(mac, tap))
}

/// Removes whatever any binding has added around a pod's interface. Taps go by themselves.
fn release(netlink: &mut Rtnetlink, link: u32) -> io::Result<()> {
    if let Some(bridge) = find_link(netlink, &device_name("br", link))? {
        netlink.delete_link(bridge.index)?;
    }
    tc::disconnect(netlink, link)?;
    masquerade::release(link)
}

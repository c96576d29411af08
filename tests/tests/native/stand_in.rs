//! A node with a pod on it, and a network namespace that plays the guest.
//!
//! A relay copies frames between the tap that the jailer lends to the VMM and a tap in that
//! namespace. So the host's own network stack and DHCP client try the pod's network, on any KVM.

use std::fs;
use std::io::PipeWriter;
use std::os::fd::OwnedFd;
use std::process::Command;
use std::thread::JoinHandle;

use husk_tests::*;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

const DHCLIENT_CONFIG: &str = "option classless-routes code 121 = array of unsigned integer 8;
    request subnet-mask, routers, classless-routes, interface-mtu, domain-name-servers, domain-search, host-name,
        dhcp6.name-servers, dhcp6.domain-search;
    initial-delay 0;";

/// A pod whose `eth0` leads to the node's `pod0`. The node has a far address, which needs a route.
pub struct PodOnNode {
    pub node: Netns,
    pub pod: Pod,
}

impl PodOnNode {
    pub const FAR_IPV4: &str = "192.0.2.1";
    pub const FAR_IPV6: &str = "2001:db8::1";
    pub const NODE_MAC: &str = "ee:ee:ee:ee:ee:ee";

    /// The scripts do what a CNI plugin would, on the node and in the pod.
    pub fn new(on_node: &str, in_pod: &str) -> Self {
        Self::around(Pod::idle(), on_node, in_pod)
    }

    pub fn around(pod: Pod, on_node: &str, in_pod: &str) -> Self {
        let setup = Self {
            node: Netns::new(),
            pod,
        };
        let no_delays =
            "sysctl -q net.ipv6.conf.default.accept_dad=0 net.ipv6.conf.all.accept_dad=0";
        for netns in [&setup.node, &setup.pod.netns] {
            netns.shell(no_delays);
        }
        setup.node.shell(&format!(
            "ip address add {}/32 dev lo; ip address add {}/128 dev lo",
            Self::FAR_IPV4,
            Self::FAR_IPV6
        ));
        setup.add_link("pod0", "eth0", on_node, in_pod);
        setup
    }

    pub fn add_link(&self, outer: &str, inner: &str, on_node: &str, in_pod: &str) {
        self.node.shell(&format!(
            "ip link add {outer} address {} up type veth peer name {inner} netns {}\n{on_node}",
            Self::NODE_MAC,
            self.pod.pid
        ));
        self.pod
            .netns
            .shell(&format!("ip link set {inner} up\n{in_pod}"));
        // The kernel tells IPv6 about the carrier a little later.
        for (netns, link) in [(&self.node, outer), (&self.pod.netns, inner)] {
            wait_until("a link-local address", || {
                netns
                    .shell(&format!("ip -6 address show {link}"))
                    .contains("fe80:")
            });
        }
    }

    /// Gives the pod an `/etc` of its own, with this `resolv.conf`.
    pub fn set_resolv_conf(&self, text: &str) {
        let script = r#"mount -t tmpfs etc /etc; printf %s "$0" >/etc/resolv.conf"#;
        run(Command::new("nsenter").args([
            "-t",
            &self.pod.pid.to_string(),
            "-m",
            "sh",
            "-ec",
            script,
            text,
        ]));
    }

    pub fn launch(&self, networks: &[&str]) -> Vmm {
        let pid = self.pod.pid.to_string();
        let flags = networks.iter().flat_map(|network| ["--network", network]);
        Launch::default()
            .jailed(
                &["--pod-pid", &pid]
                    .into_iter()
                    .chain(flags)
                    .collect::<Vec<_>>(),
            )
            .spawn()
    }
}

/// The stand-in guest. Its `eth0` is wired to one of a VMM's lent taps.
pub struct Guest {
    pub netns: Netns,
    stop: Option<PipeWriter>,
    relay: Option<JoinHandle<()>>,
}

impl Guest {
    pub fn attach(vmm: &Vmm, index: usize) -> Self {
        let interface = &vmm.lent_interfaces()[index];
        let netns = Netns::new();
        let settings = "net.ipv6.conf.eth0.accept_dad=0 net.ipv6.conf.all.accept_dad=0 net.ipv6.conf.eth0.router_solicitation_delay=0";
        netns.shell(&format!(
            "ip tuntap add eth0 mode tap; ip link set eth0 address {}; sysctl -q {settings}",
            interface["mac"]
        ));
        // The jailer opens the guest's tap too, with the same framing.
        let opener = Launch::default()
            .jailed(&[
                "--netns",
                netns.path().to_str().unwrap(),
                "--network",
                "tap=eth0",
            ])
            .spawn();
        let taps = [
            lent_tap(vmm, interface["name"].as_str().unwrap()),
            lent_tap(&opener, "eth0"),
        ];
        let (stopped, stop) = std::io::pipe().unwrap();
        let relay = std::thread::spawn(move || relay(&taps, &stopped.into()));
        netns.shell("ip link set eth0 up");
        Self {
            netns,
            stop: Some(stop),
            relay: Some(relay),
        }
    }

    /// Takes a lease with ISC's client, for `-4` or `-6`, and returns its options.
    pub fn lease(&self, family: &str) -> String {
        if family == "-6" {
            wait_until("an advertised route", || {
                self.netns
                    .shell("ip -6 route show default")
                    .contains("proto ra")
            });
        }
        let folder = scratch();
        fs::write(folder.path().join("config"), DHCLIENT_CONFIG).unwrap();
        fs::write(folder.path().join("leases"), "").unwrap();
        let hook = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/native/dhcp-hook.sh");
        let mut client = Command::new("dhclient");
        client.current_dir(&folder).args([
            family, "-d", "--no-pid", "-cf", "config", "-lf", "leases", "-sf", hook, "eth0",
        ]);
        self.netns
            .enter(|| Process::spawn(&mut client))
            .stdout
            .expect("bound\n")
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.stop = None;
        let _ = self.relay.take().map(JoinHandle::join);
    }
}

fn lent_tap(vmm: &Vmm, name: &str) -> OwnedFd {
    let arguments = vmm.status().read("cmdline");
    let fd = arguments
        .split('\0')
        .find_map(|word| word.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
        .expect("a lent tap");
    let pidfd = pidfd_open(Pid::from_raw(vmm.pid as i32).unwrap(), PidfdFlags::empty()).unwrap();
    pidfd_getfd(pidfd, fd, PidfdGetfdFlags::empty()).unwrap()
}

fn relay([a, b]: &[OwnedFd; 2], stopped: &OwnedFd) {
    let mut frame = vec![0; 1 << 16];
    loop {
        let mut waits = [a, b, stopped].map(|fd| PollFd::new(fd, PollFlags::IN));
        if poll(&mut waits, None).is_ok() && !waits[2].revents().is_empty() {
            return;
        }
        for (from, to) in [(a, b), (b, a)] {
            if let Ok(len) = rustix::io::read(from, &mut frame[..]) {
                // As on a wire, a frame for a link that is down is lost.
                let _ = rustix::io::write(to, &frame[..len]);
            }
        }
    }
}

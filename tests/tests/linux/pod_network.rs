//! A Linux guest on the network of a real container.

use std::fs;
use std::io::Write;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};

use husk_tests::*;

use crate::container::Node;

/// ISC's client drops a reply whose UDP checksum is wrong; busybox's applies the routes.
const TAKE_IPV4: &str = "dhclient -1 eth0 2>/dev/null; ip address flush dev eth0 scope global
    udhcpc -q -n -O staticroutes -O mtu >/dev/null 2>&1";
const TAKE_IPV6: &str =
    "until ip -6 route | grep -q default && ! ip address | grep -q tentative; do sleep 0.1; done
    dhclient -6 -1 eth0 2>/dev/null; while ip address | grep -q tentative; do sleep 0.1; done";
const ECHO_SERVER: &str = "socat TCP6-LISTEN:7,fork,reuseaddr EXEC:cat,nofork >/dev/null 2>&1 &
    until grep -q :0007 /proc/net/tcp6; do sleep 0.1; done";

fn boot(vmm: &mut Vmm, script: &[&str]) {
    vmm.add_lent_interfaces();
    vmm.boot_linux("");
    vmm.shell(&script.join("\n"));
}

/// `peer` reaches the guest at the pod's `address`, and the guest reaches it back at `peer_address`.
#[track_caller]
fn assert_reachable_both_ways(vmm: &mut Vmm, address: &str, peer: &Netns, peer_address: &str) {
    let address: IpAddr = address.parse().unwrap();
    let stream = peer
        .enter(|| TcpStream::connect_timeout(&SocketAddr::new(address, 7), wait_timeout()))
        .expect("the guest is reached");
    stream.set_read_timeout(Some(wait_timeout())).unwrap();
    echo_through(&stream, &random_bytes(1, 200_000));

    let listener = peer.enter(|| TcpListener::bind((peer_address, 0)).unwrap());
    listener.set_nonblocking(true).unwrap();
    vmm.start_script(&format!(
        "socat -u TCP:{} -",
        listener.local_addr().unwrap()
    ));
    let (mut stream, caller) = wait_for("the guest's call", || listener.accept().ok());
    assert_eq!(caller.ip(), address);
    stream.write_all(b"hello").unwrap();
    drop(stream);
    assert_eq!(vmm.finish_script(), "hello");
}

fn the_guest_is_the_pod(plugin: &'static str, networks: [&str; 3]) {
    let node = Node::new(plugin);
    let (mut container, neighbour) = (node.start_container(), node.start_container());
    let mounts = shell("findmnt -nlo TARGET");
    let mut last = None;
    for network in networks {
        eprintln!("network: {network}");
        // Each start after the first is as after a container's restart.
        drop(last.take());
        let vmm = last.insert(container.launch(network));
        boot(vmm, &[TAKE_IPV4, TAKE_IPV6, ECHO_SERVER]);
        for (family, gateway) in ["10.22.0.1", "fd22::1"].into_iter().enumerate() {
            assert_reachable_both_ways(vmm, &container.addresses[family], &node.netns, gateway);
            assert_reachable_both_ways(
                vmm,
                &container.addresses[family],
                &neighbour.netns,
                &neighbour.addresses[family],
            );
        }
    }

    let mut vmm = last.unwrap();
    vmm.status().assert_in_pod_of(ProcessStatus(container.pid));
    vmm.status().assert_unprivileged(JAIL_USER);
    let cgroups = container.cgroups();
    let read = |file: &str| {
        cgroups
            .iter()
            .find_map(|cgroup| fs::read_to_string(cgroup.join(file)).ok())
    };
    let charged = || {
        read("memory.current")
            .or(read("memory.usage_in_bytes"))
            .unwrap()
            .trim()
            .parse::<u64>()
            .unwrap()
    };
    assert!(
        charged() >= vmm.status().kib("RssAnon") * 1024,
        "the guest's memory is not charged to the pod"
    );
    let members: Vec<u32> = read("cgroup.procs")
        .unwrap()
        .lines()
        .map(|pid| pid.parse().unwrap())
        .collect();

    container.delete();
    vmm.process.wait();
    assert!(
        members.contains(&vmm.pid) && !members.iter().any(|&pid| ProcessStatus(pid).is_alive())
    );
    assert!(cgroups.iter().all(|cgroup| !cgroup.exists()), "{cgroups:?}");
    assert_eq!(shell("findmnt -nlo TARGET"), mounts);
}

#[test]
fn the_guest_is_the_pod_under_the_bridge_plugin() {
    the_guest_is_the_pod("bridge", ["bridge", "tc,vhost", "masquerade"]);
}

#[test]
fn the_guest_is_the_pod_under_the_ptp_plugin() {
    the_guest_is_the_pod(
        "ptp",
        ["masquerade,vhost,port=7", "tc", "bridge,vhost,queues=2"],
    );
}

#[test]
fn a_lone_address_behind_a_silent_gateway_with_jumbo_frames() {
    let (node, pod) = (Netns::new(), Pod::idle());
    node.shell(&format!(
        "ip link add pod0 address ee:ee:ee:ee:ee:ee mtu 9000 up type veth peer name eth0 mtu 9000 netns {}
        ip address add 192.0.2.1/32 dev lo; ip route add 10.1.0.2 dev pod0; sysctl -q net.ipv4.conf.pod0.arp_ignore=8",
        pod.pid
    ));
    pod.netns.shell(
        "ip link set eth0 up; ip address add 10.1.0.2/32 dev eth0; ip route add 169.254.1.1 dev eth0; ip route add default via 169.254.1.1
        ip neighbour add 169.254.1.1 lladdr ee:ee:ee:ee:ee:ee dev eth0 nud permanent",
    );
    let mut vmm = Launch::default()
        .jailed(&["--pod-pid", &pod.pid.to_string(), "--network", "bridge"])
        .spawn();
    boot(&mut vmm, &[TAKE_IPV4, ECHO_SERVER]);
    assert_contains(&vmm.shell("ethtool -k eth0"), "tx-checksumming: on");
    vmm.shell("/usr/bin/ping -c 1 -W 100 -M do -s 8972 192.0.2.1");
    node.shell("ping -c 1 -W 100 -M do -s 8972 10.1.0.2");
    assert_reachable_both_ways(&mut vmm, "10.1.0.2", &node, "192.0.2.1");
}

//! Every binding, on the shapes that CNI plugins give a pod's network.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};

use husk_tests::*;
use rustix::fs::StatVfsMountFlags;

use crate::jailer::{Base, refusal};
use crate::stand_in::{Guest, Site};

const BINDINGS: [&str; 3] = ["bridge", "tc", "masquerade"];
const POD_IPV4: &str = "10.1.0.2";
const POD_IPV6: &str = "fd00::2";

const NODE_IPV4: &str = "ip address add 10.1.0.1/24 dev pod0";
const PLAIN_IPV4: &str = "ip address add 10.1.0.2/24 dev eth0; ip route add default via 10.1.0.1";
const NODE_IPV6: &str = "ip address add fd00::1/64 dev pod0";
const PLAIN_IPV6: &str = "ip address add fd00::2/64 dev eth0; ip route add default via fd00::1";
const LINK_SCOPED_GATEWAY: &str = "ip address add 10.1.0.2/32 dev eth0
    ip route add 169.254.1.1 dev eth0 scope link; ip route add default via 169.254.1.1";

/// Sends 1 MiB over TCP to a listener on `port` in `server`, and returns the client's address as seen there.
#[track_caller]
fn transfer(client: &Netns, address: &str, port: u16, server: &Netns) -> String {
    let address: IpAddr = address.parse().unwrap();
    let any = if address.is_ipv4() { "0.0.0.0" } else { "::" };
    let listener = server.enter(|| TcpListener::bind((any, port)).unwrap());
    let target = SocketAddr::new(address, listener.local_addr().unwrap().port());
    let stream = client
        .enter(|| TcpStream::connect_timeout(&target, patience()))
        .expect("the server is reached");
    stream.set_read_timeout(Some(patience())).unwrap();
    listener.set_nonblocking(true).unwrap();
    let (accepted, peer) = wait_for("the connection", || listener.accept().ok());
    std::thread::spawn(move || std::io::copy(&mut &accepted, &mut &accepted));
    echo_through(&stream, &random_bytes(1, 1 << 20));
    peer.ip().to_string()
}

/// The guest is reached at the pod's address, and has that address when it calls out.
#[track_caller]
fn assert_connected(site: &Site, guest: &Guest, address: &str) {
    transfer(&site.node, address, 0, &guest.netns);
    let far = if address.contains(':') {
        Site::FAR_IPV6
    } else {
        Site::FAR_IPV4
    };
    assert_eq!(transfer(&guest.netns, far, 0, &site.node), address);
}

/// Runs `test` on a new site for each binding.
fn in_each_binding(on_node: &str, in_pod: &str, test: impl Fn(&Site, &Guest)) {
    for binding in BINDINGS {
        eprintln!("binding: {binding}");
        let site = Site::new(on_node, in_pod);
        site.set_resolv_conf(&format!(
            "nameserver 10.96.0.10\nnameserver fd00::a\nsearch {}",
            search_list().join(" ")
        ));
        let vmm = site.launch(&[binding]);
        test(&site, &Guest::attach(&vmm, 0));
    }
}

/// Longer than 255 bytes, even when compressed.
fn search_list() -> Vec<String> {
    (0..12)
        .map(|index| format!("a-rather-long-namespace-{index}.svc.cluster.local."))
        .collect()
}

#[test]
fn the_guest_takes_the_pods_settings_by_dhcp() {
    in_each_binding(NODE_IPV4, PLAIN_IPV4, |site, guest| {
        let lease = guest.lease("-4");
        for option in [
            "new_host_name=pod\n",
            "new_domain_name_servers=10.96.0.10\n",
            &format!("new_domain_search={}\n", search_list().join(" ")),
        ] {
            assert_contains(&lease, option);
        }
        assert_connected(site, guest, POD_IPV4);
    });
}

#[test]
fn a_lone_address_with_a_link_scoped_gateway() {
    let proxy_arp = "ip route add 10.1.0.2 dev pod0; ip route add default dev lo; sysctl -q net.ipv4.conf.pod0.proxy_arp=1 net.ipv4.conf.pod0.forwarding=1";
    in_each_binding(proxy_arp, LINK_SCOPED_GATEWAY, |site, guest| {
        guest.lease("-4");
        assert_connected(site, guest, POD_IPV4);
    });
}

#[test]
fn a_gateway_that_never_answers_arp() {
    let in_pod = format!(
        "{LINK_SCOPED_GATEWAY}; ip neighbour add 169.254.1.1 lladdr {} dev eth0 nud permanent",
        Site::NODE_MAC
    );
    in_each_binding(
        "ip route add 10.1.0.2 dev pod0; sysctl -q net.ipv4.conf.pod0.arp_ignore=8",
        &in_pod,
        |site, guest| {
            guest.lease("-4");
            assert_connected(site, guest, POD_IPV4);
        },
    );
}

#[test]
fn jumbo_frames_pass_unfragmented() {
    let (on_node, in_pod) = (
        format!("{NODE_IPV4}; ip link set pod0 mtu 9000"),
        format!("{PLAIN_IPV4}; ip link set eth0 mtu 9000"),
    );
    in_each_binding(&on_node, &in_pod, |site, guest| {
        guest.lease("-4");
        guest
            .netns
            .shell(&format!("ping -c 1 -M do -s 8972 {}", Site::FAR_IPV4));
        assert_connected(site, guest, POD_IPV4);
    });
}

#[test]
fn a_route_mtu_below_the_links_reaches_the_guest() {
    in_each_binding(
        NODE_IPV4,
        &format!("{PLAIN_IPV4} mtu 1450"),
        |site, guest| {
            assert_contains(&guest.lease("-4"), "new_interface_mtu=1450\n");
            assert_connected(site, guest, POD_IPV4);
        },
    );
}

#[test]
fn a_dual_stack_pod() {
    in_each_binding(
        &format!("{NODE_IPV4}; {NODE_IPV6}"),
        &format!("{PLAIN_IPV4}; {PLAIN_IPV6}"),
        |site, guest| {
            guest.lease("-4");
            let lease = guest.lease("-6");
            assert_contains(&lease, "new_dhcp6_name_servers=fd00::a\n");
            assert_contains(&lease, &search_list().join(" "));
            assert_connected(site, guest, POD_IPV4);
            assert_connected(site, guest, POD_IPV6);
        },
    );
}

#[test]
fn an_ipv6_only_pod_with_a_link_local_gateway() {
    let in_pod = "ip address add fd00::2/128 dev eth0; ip route add default via fe80::ecee:eeff:feee:eeee dev eth0";
    in_each_binding("ip route add fd00::2 dev pod0", in_pod, |site, guest| {
        guest.lease("-6");
        assert_connected(site, guest, POD_IPV6);
    });
}

#[test]
fn dhcp_is_between_the_guest_and_its_own_server_only() {
    in_each_binding(NODE_IPV4, PLAIN_IPV4, |site, guest| {
        let other_server = site.node.enter(|| UdpSocket::bind("0.0.0.0:67").unwrap());
        other_server.set_nonblocking(true).unwrap();
        guest.lease("-4");
        assert_eq!(
            other_server.recv(&mut [0; 600]).unwrap_err().kind(),
            ErrorKind::WouldBlock
        );
    });
}

#[test]
fn the_dhcp_server_has_no_privilege_and_ends_with_the_vmm() {
    let site = Site::new(NODE_IPV4, PLAIN_IPV4);
    let vmm = site.launch(&["bridge"]);
    let is_server = |process: &ProcessStatus| process.read("comm") == "husk-dhcp\n";
    let server = wait_for("the server", || {
        site.pod
            .cgroup
            .processes()
            .into_iter()
            .map(ProcessStatus)
            .find(is_server)
    });
    assert_eq!(
        [server.field("Uid"), server.field("CapEff")],
        ["107 107 107 107", "0000000000000000"]
    );
    server.assert_in_pod_of(ProcessStatus(site.pod.pid));
    let mount = rustix::fs::statvfs(format!("/proc/{}/exe", server.0)).unwrap();
    assert!(
        mount.f_flag.contains(StatVfsMountFlags::RDONLY),
        "the pod could overwrite the jailer"
    );
    drop(vmm);
    wait_until("the server to end", || !server.is_alive());
}

#[test]
fn under_masquerade_the_pods_own_processes_carry_on() {
    let site = Site::new(NODE_IPV4, PLAIN_IPV4);
    let vmm = site.launch(&["masquerade"]);
    let (guest, sidecar) = (Guest::attach(&vmm, 0), &site.pod.netns);
    assert_contains(&guest.lease("-4"), "new_ip_address=10.0.2.2\n");
    transfer(sidecar, Site::FAR_IPV4, 0, &site.node);
    transfer(&site.node, POD_IPV4, 0, sidecar);
    for address in ["127.0.0.1", POD_IPV4] {
        transfer(sidecar, address, 0, sidecar);
        // As `kubectl port-forward` does.
        transfer(sidecar, address, 0, &guest.netns);
    }
    let closed =
        sidecar.enter(|| TcpStream::connect_timeout(&"127.0.0.1:9".parse().unwrap(), patience()));
    assert_eq!(closed.unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn under_masquerade_only_the_listed_ports_reach_the_guest() {
    let site = Site::new(
        &format!("{NODE_IPV4}; ip route add 172.20.0.0/24 via {POD_IPV4}"),
        PLAIN_IPV4,
    );
    let vmm = site.launch(&["masquerade,port=80,port=53/udp,subnet=172.20.0.0/24"]);
    let guest = Guest::attach(&vmm, 0);
    guest.lease("-4");
    transfer(&site.node, POD_IPV4, 80, &guest.netns);
    transfer(&site.pod.netns, "127.0.0.1", 80, &guest.netns);

    let _unlisted = guest
        .netns
        .enter(|| TcpListener::bind("0.0.0.0:81").unwrap());
    for (client, address) in [(&site.node, POD_IPV4), (&site.pod.netns, "127.0.0.1")] {
        assert_eq!(
            client
                .enter(|| TcpStream::connect((address, 81)))
                .unwrap_err()
                .kind(),
            ErrorKind::ConnectionRefused
        );
    }
    let (server, client) = (
        guest.netns.enter(|| UdpSocket::bind("0.0.0.0:53").unwrap()),
        site.node.enter(|| UdpSocket::bind("0.0.0.0:0").unwrap()),
    );
    client
        .send_to(b"routed past the pod", "172.20.0.2:53")
        .unwrap();
    client.send_to(b"listed", (POD_IPV4, 53)).unwrap();
    server.set_read_timeout(Some(patience())).unwrap();
    assert_eq!(server.recv(&mut [0; 64]).unwrap(), "listed".len());
}

#[test]
fn a_pod_in_a_user_namespace() {
    for binding in BINDINGS {
        let site = Site::around(Pod::in_user_namespace(200_000), NODE_IPV4, PLAIN_IPV4);
        let vmm = site.launch(&[binding]);
        let guest = Guest::attach(&vmm, 0);
        guest.lease("-4");
        assert_connected(&site, &guest, POD_IPV4);
        if binding == "masquerade" {
            transfer(&site.pod.netns, "127.0.0.1", 0, &guest.netns);
            transfer(&site.node, POD_IPV4, 0, &site.pod.netns);
        }
    }
}

#[test]
fn a_further_interface_has_its_own_binding() {
    let site = Site::new(NODE_IPV4, PLAIN_IPV4);
    site.add_link(
        "pod1",
        "net1",
        "ip address add 10.2.0.1/24 dev pod1",
        "ip address add 10.2.0.2/24 dev net1",
    );
    let vmm = site.launch(&["masquerade", "bridge,interface=net1,mac=02:00:00:00:00:07"]);
    let [first, second] = [0, 1].map(|index| Guest::attach(&vmm, index));
    first.lease("-4");
    second.lease("-4");
    assert_connected(&site, &first, POD_IPV4);
    transfer(&site.node, "10.2.0.2", 0, &second.netns);
    assert_contains(
        &site.node.shell("ip neighbour show 10.2.0.2"),
        "02:00:00:00:00:07",
    );
}

#[test]
fn a_pod_can_start_again_in_any_binding_but_not_twice_at_once() {
    let site = Site::new(NODE_IPV4, PLAIN_IPV4);
    for binding in [
        "bridge",
        "bridge",
        "tc",
        "tc",
        "masquerade",
        "masquerade",
        "bridge",
        "masquerade",
        "tc",
        "bridge",
    ] {
        let vmm = site.launch(&[binding]);
        let guest = Guest::attach(&vmm, 0);
        guest.lease("-4");
        assert_connected(&site, &guest, POD_IPV4);
    }
    let vmm = site.launch(&["bridge"]);
    assert_contains(
        &refusal(&mut Base::new().jailer(&[
            "--pod-pid",
            &site.pod.pid.to_string(),
            "--network",
            "tc",
        ])),
        "another VM in this pod",
    );
    let guest = Guest::attach(&vmm, 0);
    guest.lease("-4");
    assert_connected(&site, &guest, POD_IPV4);
}

#[test]
fn a_launch_that_fails_or_asks_for_nothing_leaves_the_network_as_it_was() {
    let site = Site::new(
        &format!("{NODE_IPV4}; {NODE_IPV6}"),
        &format!("{PLAIN_IPV4}; {PLAIN_IPV6}"),
    );
    let state = || {
        site.pod.netns.shell("ip -d address; ip route; ip -6 route; tc qdisc; nft list ruleset; sysctl -a -r 'forwarding|accept_ra'")
    };
    let (before, pid) = (state(), site.pod.pid.to_string());
    for binding in BINDINGS {
        for (flags, cause) in [
            (
                ["--network", "tc,interface=net9"],
                "no Ethernet interface \"net9\"",
            ),
            (["--resource-limit", "no-file=99999999999"], "no-file limit"),
        ] {
            assert_contains(
                &refusal(
                    Base::new()
                        .jailer(&["--pod-pid", &pid, "--network", binding])
                        .args(flags),
                ),
                cause,
            );
            assert_eq!(state(), before, "after {binding} {flags:?}");
        }
    }
    let _running = (site.launch(&[]), site.launch(&["none"]));
    assert_eq!(state(), before);
    transfer(&site.pod.netns, Site::FAR_IPV4, 0, &site.node);
}

#[test]
fn a_tap_or_macvtap_that_is_there_is_used_as_it_is() {
    let site = Site::new(
        NODE_IPV4,
        "ip link add link eth0 name vtap0 up type macvtap mode bridge",
    );
    site.pod.netns.add_tap("tap0", "10.3.0.1/24");
    for (name, peer, address) in [
        ("vtap0", &site.node, "10.1.0.9:7"),
        ("tap0", &site.pod.netns, "10.3.0.9:7"),
    ] {
        let mut vmm = site.launch(&[&format!("tap={name}")]);
        vmm.add_lent_interfaces();
        vmm.boot_guest("net-echo:1");
        assert_contains(&vmm.result("net-echo"), "listening");
        let socket = peer.enter(|| UdpSocket::bind("0.0.0.0:0").unwrap());
        socket.set_read_timeout(Some(patience())).unwrap();
        socket.send_to(b"hello", address).unwrap();
        assert_eq!(socket.recv(&mut [0; 64]).unwrap(), 5);
    }
}

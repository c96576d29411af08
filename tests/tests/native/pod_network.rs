//! Every binding, on the shapes that CNI plugins give a pod's network.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};

use husk_tests::*;
use rustix::fs::StatVfsMountFlags;

use crate::jailer::{Base, refusal};
use crate::stand_in::{Guest, PodOnNode};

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
        .enter(|| TcpStream::connect_timeout(&target, wait_timeout()))
        .expect("the server is reached");
    stream.set_read_timeout(Some(wait_timeout())).unwrap();
    listener.set_nonblocking(true).unwrap();
    let (accepted, peer) = wait_for("the connection", || listener.accept().ok());
    std::thread::spawn(move || std::io::copy(&mut &accepted, &mut &accepted));
    echo_through(&stream, &random_bytes(1, 1 << 20));
    peer.ip().to_string()
}

/// The guest is reached at the pod's address, and has that address when it calls out.
#[track_caller]
fn assert_connected(setup: &PodOnNode, guest: &Guest, address: &str) {
    transfer(&setup.node, address, 0, &guest.netns);
    let far = if address.contains(':') {
        PodOnNode::FAR_IPV6
    } else {
        PodOnNode::FAR_IPV4
    };
    assert_eq!(transfer(&guest.netns, far, 0, &setup.node), address);
}

/// Runs `test` on a new setup for each binding.
fn in_each_binding(on_node: &str, in_pod: &str, test: impl Fn(&PodOnNode, &Guest)) {
    for binding in BINDINGS {
        eprintln!("binding: {binding}");
        let setup = PodOnNode::new(on_node, in_pod);
        setup.set_resolv_conf(&format!(
            "nameserver 10.96.0.10\nnameserver fd00::a\nsearch {}",
            search_list().join(" ")
        ));
        let vmm = setup.launch(&[binding]);
        test(&setup, &Guest::attach(&vmm, 0));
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
    in_each_binding(NODE_IPV4, PLAIN_IPV4, |setup, guest| {
        let lease = guest.lease("-4");
        for option in [
            "new_host_name=pod\n",
            "new_domain_name_servers=10.96.0.10\n",
            &format!("new_domain_search={}\n", search_list().join(" ")),
        ] {
            assert_contains(&lease, option);
        }
        assert_connected(setup, guest, POD_IPV4);
    });
}

#[test]
fn a_lone_address_with_a_link_scoped_gateway() {
    let proxy_arp = "ip route add 10.1.0.2 dev pod0; ip route add default dev lo; sysctl -q net.ipv4.conf.pod0.proxy_arp=1 net.ipv4.conf.pod0.forwarding=1";
    in_each_binding(proxy_arp, LINK_SCOPED_GATEWAY, |setup, guest| {
        guest.lease("-4");
        assert_connected(setup, guest, POD_IPV4);
    });
}

#[test]
fn a_gateway_that_never_answers_arp() {
    let in_pod = format!(
        "{LINK_SCOPED_GATEWAY}; ip neighbour add 169.254.1.1 lladdr {} dev eth0 nud permanent",
        PodOnNode::NODE_MAC
    );
    in_each_binding(
        "ip route add 10.1.0.2 dev pod0; sysctl -q net.ipv4.conf.pod0.arp_ignore=8",
        &in_pod,
        |setup, guest| {
            guest.lease("-4");
            assert_connected(setup, guest, POD_IPV4);
        },
    );
}

#[test]
fn jumbo_frames_pass_unfragmented() {
    let (on_node, in_pod) = (
        format!("{NODE_IPV4}; ip link set pod0 mtu 9000"),
        format!("{PLAIN_IPV4}; ip link set eth0 mtu 9000"),
    );
    in_each_binding(&on_node, &in_pod, |setup, guest| {
        guest.lease("-4");
        guest
            .netns
            .shell(&format!("ping -c 1 -M do -s 8972 {}", PodOnNode::FAR_IPV4));
        assert_connected(setup, guest, POD_IPV4);
    });
}

#[test]
fn a_route_mtu_below_the_links_reaches_the_guest() {
    in_each_binding(
        NODE_IPV4,
        &format!("{PLAIN_IPV4} mtu 1450"),
        |setup, guest| {
            assert_contains(&guest.lease("-4"), "new_interface_mtu=1450\n");
            assert_connected(setup, guest, POD_IPV4);
        },
    );
}

#[test]
fn a_dual_stack_pod() {
    in_each_binding(
        &format!("{NODE_IPV4}; {NODE_IPV6}"),
        &format!("{PLAIN_IPV4}; {PLAIN_IPV6}"),
        |setup, guest| {
            guest.lease("-4");
            let lease = guest.lease("-6");
            assert_contains(&lease, "new_dhcp6_name_servers=fd00::a\n");
            assert_contains(&lease, &search_list().join(" "));
            assert_connected(setup, guest, POD_IPV4);
            assert_connected(setup, guest, POD_IPV6);
        },
    );
}

#[test]
fn an_ipv6_only_pod_with_a_link_local_gateway() {
    let in_pod = "ip address add fd00::2/128 dev eth0; ip route add default via fe80::ecee:eeff:feee:eeee dev eth0";
    in_each_binding("ip route add fd00::2 dev pod0", in_pod, |setup, guest| {
        guest.lease("-6");
        assert_connected(setup, guest, POD_IPV6);
    });
}

#[test]
fn dhcp_is_between_the_guest_and_its_own_server_only() {
    in_each_binding(NODE_IPV4, PLAIN_IPV4, |setup, guest| {
        let other_server = setup.node.enter(|| UdpSocket::bind("0.0.0.0:67").unwrap());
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
    let setup = PodOnNode::new(NODE_IPV4, PLAIN_IPV4);
    let vmm = setup.launch(&["bridge"]);
    let is_server = |process: &ProcessStatus| process.read("comm") == "husk-dhcp\n";
    let server = wait_for("the server", || {
        setup
            .pod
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
    wait_until("its filter", || server.field("Seccomp") == "2");
    server.assert_in_pod_of(ProcessStatus(setup.pod.pid));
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
    let setup = PodOnNode::new(NODE_IPV4, PLAIN_IPV4);
    let vmm = setup.launch(&["masquerade"]);
    let (guest, sidecar) = (Guest::attach(&vmm, 0), &setup.pod.netns);
    assert_contains(&guest.lease("-4"), "new_ip_address=10.0.2.2\n");
    transfer(sidecar, PodOnNode::FAR_IPV4, 0, &setup.node);
    transfer(&setup.node, POD_IPV4, 0, sidecar);
    for address in ["127.0.0.1", POD_IPV4] {
        transfer(sidecar, address, 0, sidecar);
        // As `kubectl port-forward` does.
        transfer(sidecar, address, 0, &guest.netns);
    }
    let closed = sidecar
        .enter(|| TcpStream::connect_timeout(&"127.0.0.1:9".parse().unwrap(), wait_timeout()));
    assert_eq!(closed.unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn under_masquerade_only_the_listed_ports_reach_the_guest() {
    let setup = PodOnNode::new(
        &format!("{NODE_IPV4}; ip route add 172.20.0.0/24 via {POD_IPV4}"),
        PLAIN_IPV4,
    );
    let vmm = setup.launch(&["masquerade,port=80,port=53/udp,subnet=172.20.0.0/24"]);
    let guest = Guest::attach(&vmm, 0);
    guest.lease("-4");
    transfer(&setup.node, POD_IPV4, 80, &guest.netns);
    transfer(&setup.pod.netns, "127.0.0.1", 80, &guest.netns);

    let _unlisted = guest
        .netns
        .enter(|| TcpListener::bind("0.0.0.0:81").unwrap());
    for (client, address) in [(&setup.node, POD_IPV4), (&setup.pod.netns, "127.0.0.1")] {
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
        setup.node.enter(|| UdpSocket::bind("0.0.0.0:0").unwrap()),
    );
    client
        .send_to(b"routed past the pod", "172.20.0.2:53")
        .unwrap();
    client.send_to(b"listed", (POD_IPV4, 53)).unwrap();
    server.set_read_timeout(Some(wait_timeout())).unwrap();
    assert_eq!(server.recv(&mut [0; 64]).unwrap(), "listed".len());
}

#[test]
fn the_masqueraded_guest_keeps_its_address_inside_the_pods_own_network() {
    for (gateway, pod, prefix, expected) in [
        ("10.0.0.1", "10.0.7.9", 16, "10.0.2.2"),
        ("10.0.2.1", "10.0.2.9", 24, "10.0.2.2"),
        ("10.0.2.1", "10.0.2.3", 24, "10.0.2.2"),
        ("10.0.2.1", "10.0.2.2", 24, "10.0.3.2"),
    ] {
        eprintln!("pod: {pod}/{prefix}");
        let setup = PodOnNode::new(
            &format!(
                "ip address add {gateway}/{prefix} dev pod0; ip address add 10.0.2.77/{prefix} dev pod0"
            ),
            &format!("ip address add {pod}/{prefix} dev eth0; ip route add default via {gateway}"),
        );
        let vmm = setup.launch(&["masquerade"]);
        let guest = Guest::attach(&vmm, 0);
        assert_contains(&guest.lease("-4"), &format!("new_ip_address={expected}\n"));
        assert_connected(&setup, &guest, pod);
        transfer(&setup.pod.netns, "127.0.0.1", 0, &guest.netns);
        for client in [&guest.netns, &setup.pod.netns] {
            assert_eq!(transfer(client, "10.0.2.77", 0, &setup.node), pod);
        }
    }
}

#[test]
fn under_masquerade_a_service_mesh_sits_in_front_of_the_guest() {
    let setup = PodOnNode::new(NODE_IPV4, PLAIN_IPV4);
    let proxy = &setup.pod.netns;
    // As Istio does for inbound connections, and for the interface that its annotation names.
    proxy.shell(
        "nft 'add table ip mesh; add chain ip mesh in { type nat hook prerouting priority -100; };
              add rule ip mesh in iifname husk-tap0 meta l4proto tcp redirect to :15001;
              add rule ip mesh in iifname eth0 meta l4proto tcp redirect to :15006'",
    );
    let vmm = setup.launch(&["masquerade"]);
    let guest = Guest::attach(&vmm, 0);
    guest.lease("-4");
    for (client, address, port) in [
        (&setup.node, POD_IPV4, 15006),
        (&guest.netns, PodOnNode::FAR_IPV4, 15001),
    ] {
        let listener = proxy.enter(|| TcpListener::bind(("0.0.0.0", port)).unwrap());
        let _stream = client.enter(|| TcpStream::connect((address, 80)).unwrap());
        listener.accept().unwrap();
    }
    // The proxy passes an inbound connection on from an address of its own.
    let server = guest
        .netns
        .enter(|| TcpListener::bind("0.0.0.0:80").unwrap());
    let stream = proxy.enter(|| {
        use rustix::net::{AddressFamily, SocketType, bind, connect, socket};
        let address = |text: &str| text.parse::<SocketAddr>().unwrap();
        let socket = socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        bind(&socket, &address("127.0.0.6:0")).unwrap();
        connect(&socket, &address(&format!("{POD_IPV4}:80"))).unwrap();
        TcpStream::from(socket)
    });
    let (accepted, _) = server.accept().unwrap();
    std::thread::spawn(move || std::io::copy(&mut &accepted, &mut &accepted));
    echo_through(&stream, &random_bytes(1, 1 << 20));
}

#[test]
fn a_pod_in_a_user_namespace() {
    for binding in BINDINGS {
        let setup = PodOnNode::around(Pod::in_user_namespace(200_000), NODE_IPV4, PLAIN_IPV4);
        let vmm = setup.launch(&[binding]);
        let guest = Guest::attach(&vmm, 0);
        guest.lease("-4");
        assert_connected(&setup, &guest, POD_IPV4);
        if binding == "masquerade" {
            transfer(&setup.pod.netns, "127.0.0.1", 0, &guest.netns);
            transfer(&setup.node, POD_IPV4, 0, &setup.pod.netns);
        }
    }
}

#[test]
fn a_further_interface_has_its_own_binding() {
    let setup = PodOnNode::new(NODE_IPV4, PLAIN_IPV4);
    setup.add_link(
        "pod1",
        "net1",
        "ip address add 10.2.0.1/24 dev pod1",
        "ip address add 10.2.0.2/24 dev net1",
    );
    let vmm = setup.launch(&["masquerade", "bridge,interface=net1,mac=02:00:00:00:00:07"]);
    let [first, second] = [0, 1].map(|index| Guest::attach(&vmm, index));
    first.lease("-4");
    second.lease("-4");
    assert_connected(&setup, &first, POD_IPV4);
    transfer(&setup.node, "10.2.0.2", 0, &second.netns);
    assert_contains(
        &setup.node.shell("ip neighbour show 10.2.0.2"),
        "02:00:00:00:00:07",
    );
}

#[test]
fn a_pod_can_start_again_in_any_binding_but_not_twice_at_once() {
    let setup = PodOnNode::new(NODE_IPV4, PLAIN_IPV4);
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
        let vmm = setup.launch(&[binding]);
        let guest = Guest::attach(&vmm, 0);
        guest.lease("-4");
        assert_connected(&setup, &guest, POD_IPV4);
    }
    let vmm = setup.launch(&["bridge"]);
    assert_contains(
        &refusal(&mut Base::new().jailer(&[
            "--pod-pid",
            &setup.pod.pid.to_string(),
            "--network",
            "tc",
        ])),
        "another VM in this pod",
    );
    let guest = Guest::attach(&vmm, 0);
    guest.lease("-4");
    assert_connected(&setup, &guest, POD_IPV4);
}

#[test]
fn a_launch_that_fails_or_asks_for_nothing_leaves_the_network_as_it_was() {
    let setup = PodOnNode::new(
        &format!("{NODE_IPV4}; {NODE_IPV6}"),
        &format!("{PLAIN_IPV4}; {PLAIN_IPV6}"),
    );
    let state = || {
        setup.pod.netns.shell("ip -d address; ip route; ip -6 route; tc qdisc; nft list ruleset; sysctl -a -r 'forwarding|accept_ra'")
    };
    let (before, pid) = (state(), setup.pod.pid.to_string());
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
    let _running = (setup.launch(&[]), setup.launch(&["none"]));
    assert_eq!(state(), before);
    transfer(&setup.pod.netns, PodOnNode::FAR_IPV4, 0, &setup.node);
}

#[test]
fn a_tap_or_macvtap_that_is_there_is_used_as_it_is() {
    let setup = PodOnNode::new(
        NODE_IPV4,
        "ip link add link eth0 name vtap0 up type macvtap mode bridge",
    );
    setup.pod.netns.add_tap("tap0", "10.3.0.1/24");
    for (name, peer, address) in [
        ("vtap0", &setup.node, "10.1.0.9:7"),
        ("tap0", &setup.pod.netns, "10.3.0.9:7"),
    ] {
        let mut vmm = setup.launch(&[&format!("tap={name}")]);
        vmm.add_lent_interfaces();
        vmm.boot_guest("net-echo:1");
        assert_contains(&vmm.result("net-echo"), "listening");
        let socket = peer.enter(|| UdpSocket::bind("0.0.0.0:0").unwrap());
        socket.set_read_timeout(Some(wait_timeout())).unwrap();
        socket.send_to(b"hello", address).unwrap();
        assert_eq!(socket.recv(&mut [0; 64]).unwrap(), 5);
    }
}

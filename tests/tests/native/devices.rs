//! Every virtio device on both transports, driven by the bare-metal guest.

use std::fs;
use std::io::Read;
use std::net::UdpSocket;

use husk_tests::*;

const MIB: usize = 1 << 20;

pub fn fnv(bytes: &[u8]) -> String {
    let hash = bytes.iter().fold(0xcbf2_9ce4_8422_2325_u64, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    format!("{hash:016x}")
}

pub fn on_both_transports(test: impl Fn(Vmm)) {
    Transport::BOTH
        .into_iter()
        .for_each(|transport| test(Launch::new(transport).spawn()));
}

#[test]
fn devices_are_on_the_transport_that_was_asked_for() {
    for (transport, name) in [(Transport::Mmio, "mmio"), (Transport::Pci, "pci")] {
        let mut vmm = Launch::new(transport).spawn();
        vmm.write("disk", &[0; 512]);
        vmm.add_drive("disk", "disk", json!({}));
        vmm.api.put("/entropy", json!({}));
        vmm.boot_guest("devices");
        let listed = vmm.result("devices");
        let mut found: Vec<_> = listed.split(' ').collect();
        found.sort();
        assert_eq!(
            found,
            [format!("{name}/Block"), format!("{name}/EntropySource")]
        );
        assert_eq!(vmm.process.exit_code(), 0);
    }
}

#[test]
fn a_disk_is_read_and_written() {
    on_both_transports(|mut vmm| {
        let mut expected = random_bytes(1, MIB);
        vmm.write("disk", &expected);
        vmm.add_drive(
            "disk",
            "disk",
            json!({"serial": "twenty-bytes-exactly", "cache_type": "Writeback"}),
        );
        vmm.boot_guest(
            "block-info:0 block-sum:0:0:2048 block-write:0:3:1000:77 block-sum:0:0:2048",
        );
        assert_eq!(
            vmm.result("block-info"),
            "sectors=2048 read-only=false serial=twenty-bytes-exactly"
        );
        assert_eq!(vmm.result("block-sum"), fnv(&expected));
        assert_eq!(vmm.result("block-write"), "ok");
        for offset in (3 * 512..1003 * 512).step_by(8) {
            expected[offset..][..8].copy_from_slice(&(offset + 77).to_le_bytes());
        }
        assert_eq!(vmm.result("block-sum"), fnv(&expected));
        assert!(fs::read(vmm.path("disk")).unwrap() == expected);
    });
}

#[test]
fn writes_to_a_read_only_disk_or_past_the_end_fail_and_change_nothing() {
    on_both_transports(|mut vmm| {
        let content = random_bytes(2, 8 * 512);
        for (name, read_only) in [("open", false), ("sealed", true)] {
            vmm.write(name, &content);
            vmm.add_drive(name, name, json!({"is_read_only": read_only}));
        }
        vmm.boot_guest(
            "block-info:1 block-write:1:0:1:0 block-write:0:7:2:0 block-sum:0:8:1 block-sum:1:0:8",
        );
        assert_contains(&vmm.result("block-info"), "read-only=true");
        for command in ["block-write", "block-write", "block-sum"] {
            assert_eq!(vmm.result(command), "failed with IoError");
        }
        assert_eq!(vmm.result("block-sum"), fnv(&content));
        assert!(
            ["open", "sealed"]
                .iter()
                .all(|name| fs::read(vmm.path(name)).unwrap() == content)
        );
    });
}

#[test]
fn frames_of_every_size_cross_the_network() {
    for transport in Transport::BOTH {
        let netns = Netns::new();
        netns.add_tap("tap0", "10.0.0.1/24");
        netns.shell("ip link set tap0 mtu 9000");
        let mut vmm = Launch::new(transport).netns(&netns).spawn();
        vmm.api.put("/network-interfaces/eth0", json!({"iface_id": "eth0", "host_dev_name": "tap0", "guest_mac": "06:00:00:00:00:2a", "mtu": 9000}));
        let sizes: Vec<_> = (0..8972).step_by(29).chain([8972]).collect();
        vmm.boot_guest(&format!("net-echo:{}", sizes.len()));
        assert_eq!(
            vmm.result("net-echo"),
            "listening as [06, 00, 00, 00, 00, 2a]"
        );

        let socket = netns.enter(|| UdpSocket::bind("10.0.0.1:0").unwrap());
        socket.set_read_timeout(Some(wait_timeout())).unwrap();
        let (data, mut buffer) = (random_bytes(3, 9000), [0; 9000]);
        for size in sizes {
            socket.send_to(&data[..size], "10.0.0.2:7").unwrap();
            let len = socket.recv(&mut buffer).expect("an echo");
            assert!(
                buffer[..len] == data[..size],
                "a datagram of {size} bytes came back changed"
            );
        }
        assert_eq!(vmm.result("net-echo"), "ok");
    }
}

#[test]
fn vsock_streams_open_from_either_side() {
    on_both_transports(|mut vmm| {
        vmm.api
            .put("/vsock", json!({"guest_cid": 42, "uds_path": "v.sock"}));
        let listener = vmm.listen("v.sock_52");
        vmm.boot_guest("vsock-listen:7 vsock-call:51 vsock-call:52");
        let data = random_bytes(4, 2 * MIB);

        assert_eq!(vmm.result("vsock-listen"), "listening as 42");
        assert!(
            vmm.connect_vsock("v.sock", 8).is_none(),
            "nothing listens on port 8"
        );
        echo_through(&vmm.connect_vsock("v.sock", 7).unwrap(), &data);
        assert_eq!(vmm.result("vsock-listen"), format!("echoed {}", data.len()));

        assert_eq!(vmm.result("vsock-call"), "refused");
        let (stream, _) = listener.accept().unwrap();
        stream.set_read_timeout(Some(wait_timeout())).unwrap();
        echo_through(&{ stream }, &data);
        assert_eq!(vmm.result("vsock-call"), format!("echoed {}", data.len()));
    });
}

#[test]
fn the_console_carries_bytes_both_ways() {
    on_both_transports(|mut vmm| {
        vmm.api.put(
            "/console",
            json!({"ports": [{"console": true, "socket": "hvc0.sock"}]}),
        );
        vmm.boot_guest("console-echo:20000 spin");
        assert_eq!(vmm.result("console-echo"), "listening");
        echo_through(&vmm.connect("hvc0.sock"), &random_bytes(5, 20000));
    });
}

#[test]
fn a_console_on_a_file_loses_nothing() {
    on_both_transports(|mut vmm| {
        vmm.api.put(
            "/console",
            json!({"ports": [{"console": true, "file": "hvc0.log"}]}),
        );
        vmm.boot_guest("console-flood:4096");
        assert_eq!(vmm.process.exit_code(), 0);
        assert!(fs::read(vmm.path("hvc0.log")).unwrap() == vec![b'x'; 4 * MIB]);
    });
}

#[test]
fn a_console_that_nobody_reads_neither_stalls_the_guest_nor_grows() {
    on_both_transports(|mut vmm| {
        vmm.api.put(
            "/console",
            json!({"ports": [{"console": true, "socket": "hvc0.sock"}]}),
        );
        vmm.boot_guest("shell");
        let flood = |vmm: &mut Vmm| {
            vmm.process.send("console-flood:131072\n");
            assert_eq!(vmm.result("console-flood"), "ok");
            assert!(
                vmm.status().kib("RssAnon") < 32 * 1024,
                "the VMM has kept the output"
            );
        };
        flood(&mut vmm);
        let mut idle_client = vmm.connect("hvc0.sock");
        flood(&mut vmm);
        let mut first = [0];
        idle_client.read_exact(&mut first).unwrap();
        assert_eq!(&first, b"x");
    });
}

#[test]
fn the_rng_gives_new_bytes_each_time() {
    on_both_transports(|mut vmm| {
        vmm.api.put("/entropy", json!({}));
        vmm.boot_guest("rng:32 rng:32");
        let draws = [vmm.result("rng"), vmm.result("rng")];
        assert_eq!(draws.each_ref().map(String::len), [64, 64]);
        assert_ne!(draws[0], draws[1]);
    });
}

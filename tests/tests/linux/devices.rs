//! The virtio devices under Linux's drivers.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};
use std::os::fd::AsFd;
use std::process::Command;

use husk_tests::*;
use rustix::net::sockopt::{Timeout, set_socket_timeout};

const MIB: usize = 1 << 20;
const CONFIGURE_NETWORK: &str = "ip address add 10.0.0.2/24 dev eth0; ip link set eth0 up";

fn md5(data: &[u8]) -> String {
    let mut md5sum = Process::spawn(&mut Command::new("md5sum"));
    md5sum.stdin.take().unwrap().write_all(data).unwrap();
    md5sum.stdout.finish().trim_end().into()
}

/// The guest fetches `data` from socat's `address`, checks it, and sends it back there.
fn round_trip<S: Read + Write + AsFd>(
    vmm: &mut Vmm,
    data: &[u8],
    address: &str,
    mut accept: impl FnMut() -> Option<S>,
) {
    vmm.start_script(&format!("socat -b 262144 -u {address} CREATE:/tmp/data; md5sum </tmp/data; socat -b 262144 -u OPEN:/tmp/data {address}; rm /tmp/data"));
    let mut next_call = || {
        let stream = wait_for("the guest's call", &mut accept);
        for direction in [Timeout::Send, Timeout::Recv] {
            set_socket_timeout(&stream, direction, Some(wait_timeout())).unwrap();
        }
        stream
    };
    next_call().write_all(data).unwrap();
    let mut returned = Vec::with_capacity(data.len());
    next_call().read_to_end(&mut returned).unwrap();
    assert_eq!(vmm.finish_script(), md5(data));
    assert!(
        returned == data,
        "{} bytes came back, changed",
        returned.len()
    );
}

fn round_trip_over_tcp(vmm: &mut Vmm, netns: &Netns, data: &[u8]) {
    let listener = netns.enter(|| TcpListener::bind("10.0.0.1:0").unwrap());
    listener.set_nonblocking(true).unwrap();
    round_trip(
        vmm,
        data,
        &format!("TCP:{}", listener.local_addr().unwrap()),
        || listener.accept().ok().map(|(stream, _)| stream),
    );
}

fn a_jailed_vm_in_a_pod_uses_every_device(transport: Transport) {
    let pod = Pod::idle();
    pod.netns.add_tap("tap0", "10.0.0.1/24");
    let mut vmm = Launch::new(transport)
        .jailed(&["--pod-pid", &pod.pid.to_string()])
        .spawn();
    vmm.api.put(
        "/machine-config",
        json!({"vcpu_count": 2, "mem_size_mib": 256}),
    );
    vmm.api.put(
        "/network-interfaces/eth0",
        json!({"iface_id": "eth0", "host_dev_name": "tap0"}),
    );
    vmm.api
        .put("/vsock", json!({"guest_cid": 3, "uds_path": "v.sock"}));
    vmm.api.put(
        "/console",
        json!({"ports": [{"console": true, "socket": "hvc0.sock"}]}),
    );
    vmm.boot_linux("");
    assert_eq!(vmm.shell("cat /sys/devices/system/cpu/online"), "0-1");
    assert_eq!(
        vmm.shell("readlink -f /sys/block/vda")
            .contains("/pci0000:00/"),
        transport == Transport::Pci
    );
    vmm.status().assert_in_pod_of(ProcessStatus(pod.pid));
    vmm.status().assert_unprivileged(JAIL_USER);

    let mut hvc0 = vmm.connect("hvc0.sock");
    let mut hvc0_output = Stream::new(hvc0.try_clone().unwrap());
    hvc0_output.expect("guest: ready");
    hvc0.write_all(b"echo $((6 * 7)) on $(readlink /proc/$$/fd/1)\n")
        .unwrap();
    hvc0_output.expect("42 on /dev/hvc0");

    let data = random_bytes(1, 64 * MIB);
    vmm.shell(CONFIGURE_NETWORK);
    round_trip_over_tcp(&mut vmm, &pod.netns, &data);
    let listener = vmm.listen("v.sock_5000");
    listener.set_nonblocking(true).unwrap();
    round_trip(&mut vmm, &data, "VSOCK-CONNECT:2:5000", || {
        listener.accept().ok().map(|(stream, _)| stream)
    });

    vmm.start_script("mkdir /written; echo writing; for n in 1 2 3 4 5 6 7 8; do cp /bin/busybox /written/$n; sync; done");
    vmm.process.stdout.expect("writing");
    vmm.api.patch("/vm", json!({"state": "Paused"}));
    assert_eq!(vmm.api.get("/")["state"], "Paused");
    let disk_time = || {
        fs::metadata(vmm.path("root.ext4"))
            .unwrap()
            .modified()
            .unwrap()
    };
    let paused_at = disk_time();
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_eq!(disk_time(), paused_at);
    vmm.api.patch("/vm", json!({"state": "Resumed"}));
    vmm.finish_script();

    vmm.process.send("poweroff\n");
    assert_eq!(vmm.process.exit_code(), 0);
    run(Command::new("e2fsck").arg("-fn").arg(vmm.path("root.ext4")));
    run(Command::new("debugfs").current_dir(&vmm.folder).args([
        "-R",
        "dump /written/8 written",
        "root.ext4",
    ]));
    assert!(
        fs::read(vmm.path("written")).unwrap()
            == fs::read(fixture("busybox/root/bin/busybox")).unwrap()
    );
}

#[test]
fn a_jailed_vm_in_a_pod_uses_every_device_on_mmio() {
    a_jailed_vm_in_a_pod_uses_every_device(Transport::Mmio);
}

#[test]
fn a_jailed_vm_in_a_pod_uses_every_device_on_pci() {
    a_jailed_vm_in_a_pod_uses_every_device(Transport::Pci);
}

fn offloads_and_jumbo_frames(transport: Transport, vhost: bool) {
    let netns = Netns::new();
    netns.add_tap("tap0", "10.0.0.1/24");
    netns.shell("ip link set tap0 mtu 9000");
    let mut vmm = Launch::new(transport).netns(&netns).spawn();
    vmm.api.put(
        "/network-interfaces/eth0",
        json!({"iface_id": "eth0", "host_dev_name": "tap0", "mtu": 9000, "vhost_net": vhost}),
    );
    vmm.boot_linux("");
    vmm.shell(CONFIGURE_NETWORK);
    vmm.shell("/usr/bin/ping -c 1 -W 100 -M do -s 8972 10.0.0.1");
    let features = vmm.shell("cat /sys/class/net/eth0/device/features");
    for (bit, name) in [
        (0, "checksums"),
        (7, "large receives"),
        (11, "large sends"),
        (15, "mergeable buffers"),
        (28, "indirect descriptors"),
        (29, "EVENT_IDX"),
    ] {
        assert_eq!(&features[bit..=bit], "1", "{name}");
    }
    let has_worker = vmm
        .status()
        .threads()
        .iter()
        .any(|thread| thread.name().starts_with("vhost-"));
    assert_eq!(
        has_worker || shell("ps -eo comm").contains(&format!("vhost-{}", vmm.pid)),
        vhost
    );

    let data = random_bytes(2, 8 * MIB);
    round_trip_over_tcp(&mut vmm, &netns, &data);
    // Packets larger than the MTU, each way, show that segmentation was left to the other side.
    let counts = vmm.shell("cd /sys/class/net/eth0/statistics; cat rx_packets tx_packets");
    let packets: usize = counts
        .lines()
        .map(|count| count.parse::<usize>().unwrap())
        .min()
        .unwrap();
    assert!(packets < data.len() / 9000 * 3 / 2, "{counts}");

    vmm.api.patch("/vm", json!({"state": "Paused"}));
    vmm.api.patch("/vm", json!({"state": "Resumed"}));
    vmm.shell("ethtool -K eth0 tx off tso off sg off >/dev/null");
    round_trip_over_tcp(&mut vmm, &netns, &data[..MIB]);
}

#[test]
fn offloads_and_jumbo_frames_in_the_vmm() {
    offloads_and_jumbo_frames(Transport::Pci, false);
}

#[test]
fn offloads_and_jumbo_frames_with_vhost_net() {
    Transport::BOTH
        .into_iter()
        .for_each(|transport| offloads_and_jumbo_frames(transport, true));
}

#[test]
fn named_ports_half_closed_streams_and_an_unread_console() {
    let mut vmm = Launch::new(Transport::Pci).spawn();
    let ports = json!([{"console": true, "socket": "hvc0.sock"}, {"name": "org.qemu.guest_agent.0", "socket": "agent.sock"}, {"name": "log", "file": "port.log"}]);
    vmm.api.put("/console", json!({"ports": ports}));
    vmm.api
        .put("/vsock", json!({"guest_cid": 3, "uds_path": "v.sock"}));
    vmm.boot_linux("");
    let port = |name: &str| {
        format!("/dev/$(grep -lx {name} /sys/class/virtio-ports/*/name | cut -d/ -f5)")
    };

    vmm.shell(&format!("echo to the file >{}", port("log")));
    wait_until("the port's file", || {
        fs::read(vmm.path("port.log")).unwrap() == b"to the file\n"
    });
    // A second client takes the place of the first.
    for seed in 0..2 {
        let (client, data) = (vmm.connect("agent.sock"), random_bytes(seed, MIB));
        vmm.start_script(&format!("exec 3<>{}; until head -c {MIB} <&3 >/tmp/data && [ -s /tmp/data ]; do :; done; cat /tmp/data >&3", port("org.qemu.guest_agent.0")));
        echo_through(&client, &data);
        vmm.finish_script();
    }
    vmm.shell("head -c 4000000 /dev/zero >/dev/hvc0");

    // The host stops sending, and still hears the answer.
    vmm.start_script("socat -t 1000 VSOCK-LISTEN:7 'EXEC:wc -c'");
    let mut stream = wait_for("the guest to listen", || vmm.connect_vsock("v.sock", 7));
    stream.write_all(&[0; 100_000]).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    assert_eq!(std::io::read_to_string(stream).unwrap(), "100000\n");
    vmm.finish_script();

    // The guest does the same.
    vmm.start_script("echo question | socat -t 1000 - VSOCK-LISTEN:8");
    let mut stream = wait_for("the guest to listen", || vmm.connect_vsock("v.sock", 8));
    assert_eq!(std::io::read_to_string(&stream).unwrap(), "question\n");
    stream.write_all(b"answer").unwrap();
    drop(stream);
    assert_eq!(vmm.finish_script(), "answer");
}

#[test]
fn a_block_device_and_a_read_only_disk() {
    let mut vmm = Vmm::spawn();
    let content = random_bytes(3, 4 * MIB);
    vmm.write("sealed", &content);
    vmm.write("backing", &vec![0; 4 * MIB]);
    let device = LoopDevice::new(&vmm.path("backing"), 512);
    vmm.add_drive(
        "sealed",
        "sealed",
        json!({"is_read_only": true, "serial": "SN-1"}),
    );
    vmm.add_drive("device", &device.path, json!({"cache_type": "Writeback"}));
    vmm.boot_linux("");
    assert_eq!(
        vmm.shell(
            "cd /sys/block; cat vdb/ro vdc/ro vdc/size vdc/queue/write_cache vdb/serial | xargs"
        ),
        "1 0 8192 write back SN-1"
    );
    vmm.shell("dd if=/dev/vdb of=/dev/vdc bs=1M conv=fsync 2>/dev/null");
    // Only a flush takes the data from the device's cache to the file behind it.
    assert!(fs::read(vmm.path("backing")).unwrap() == content);
}

#[test]
fn several_queues_discard_and_direct_io_on_large_sectors() {
    let netns = Netns::new();
    netns.shell("ip tuntap add tap0 mode tap multi_queue; ip link set tap0 up; ip address add 10.0.0.1/24 dev tap0");
    let mut vmm = Launch::new(Transport::Pci).netns(&netns).spawn();
    let (folder, mut expected) = (vmm.folder.display().to_string(), random_bytes(1, 1 << 20));
    vmm.write("device", &expected);
    shell(&format!("qemu-img create -f qcow2 {folder}/image 4M"));
    let device = LoopDevice::new(&vmm.path("device"), 4096);
    vmm.api.put(
        "/machine-config",
        json!({"vcpu_count": 2, "mem_size_mib": 128}),
    );
    vmm.add_drive(
        "image",
        "image",
        json!({"format": "qcow2", "num_queues": 2}),
    );
    vmm.add_drive(
        "device",
        &device.path,
        json!({"direct": true, "cache_type": "Writeback"}),
    );
    vmm.api.put(
        "/network-interfaces/eth0",
        json!({"iface_id": "eth0", "host_dev_name": "tap0", "num_queue_pairs": 2}),
    );
    vmm.boot_linux("");

    // Each processor has its own queue, and writes every other 16 KiB, so both meet in every cluster.
    vmm.shell(
        "for cpu in 0 1; do (for block in $(seq $cpu 2 31); do
           taskset $((cpu + 1)) dd if=/dev/vdc of=/dev/vdb bs=16k skip=$block seek=$block count=1 iflag=direct oflag=direct
         done 2>/dev/null) & done; wait
         blkdiscard -o 65536 -l 131072 /dev/vdb
         dd if=/dev/zero of=/dev/vdc bs=512 seek=7 count=3 oflag=direct 2>/dev/null",
    );
    assert_eq!(
        vmm.shell("cat /sys/block/vdc/queue/logical_block_size"),
        "512"
    );
    vmm.shell("ip address add 10.0.0.2/24 dev eth0; ip link set eth0 up; for cpu in 1 2; do taskset $cpu ping -c 1 -W 60 10.0.0.1; done");
    let metrics = vmm.api.request("GET", "/metrics", Value::Null).body;
    for (device, queue) in [
        ("block:image", 0),
        ("block:image", 1),
        ("net:eth0", 1),
        ("net:eth0", 3),
    ] {
        let prefix = format!(
            "husk_queue_requests_total{{vm=\"anonymous-instance\",device=\"{device}\",queue=\"{queue}\"}} "
        );
        assert_ne!(
            metrics
                .lines()
                .find_map(|line| line.strip_prefix(&prefix))
                .unwrap(),
            "0",
            "{device} {queue}"
        );
    }
    vmm.process.send("poweroff\n");
    assert_eq!(vmm.process.exit_code(), 0);

    let mut image = expected[..512 << 10].to_vec();
    image[64 << 10..192 << 10].fill(0);
    vmm.write("expected", &image);
    shell(&format!(
        "cd {folder}; qemu-img check image; qemu-img compare image expected"
    ));
    expected[7 * 512..10 * 512].fill(0);
    assert!(fs::read(vmm.path("device")).unwrap() == expected);
}

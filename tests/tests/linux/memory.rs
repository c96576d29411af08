//! Memory that comes and goes, and disks and queues that only Linux drives.

use std::fs;

use husk_tests::*;

const MIB: u64 = 1024;

#[test]
fn freed_memory_leaves_the_vmm_and_plugged_memory_reaches_the_guest() {
    let mut vmm = Launch::new(Transport::Pci).spawn();
    vmm.api.put(
        "/balloon",
        json!({"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true}),
    );
    vmm.api
        .put("/hotplug/memory", json!({"total_size_mib": 256}));
    // By default Linux reports nothing until 128 MiB are free.
    vmm.boot_linux("memhp_default_state=online_movable page_reporting.page_reporting_order=5");
    let resident = |vmm: &Vmm| vmm.status().kib("RssAnon");
    vmm.shell("dd if=/dev/zero of=/tmp/big bs=1M count=64 2>/dev/null");
    let full = resident(&vmm);
    vmm.shell("rm /tmp/big");
    wait_until("free pages to be reported", || {
        resident(&vmm) < full - 40 * MIB
    });

    let total = |vmm: &mut Vmm| {
        vmm.shell("awk '/MemTotal/ { print $2 }' /proc/meminfo")
            .parse::<u64>()
            .unwrap()
    };
    let before = total(&mut vmm);
    for size in [160, 0] {
        vmm.api
            .patch("/hotplug/memory", json!({"requested_size_mib": size}));
        wait_until("the guest to follow", || {
            vmm.api.get("/hotplug/memory")["plugged_size_mib"] == size
        });
        wait_until("its total to follow", || {
            total(&mut vmm) == before + size * MIB
        });
        if size != 0 {
            vmm.shell("mount -o remount,size=200M /tmp; dd if=/dev/zero of=/tmp/big bs=1M count=130 2>/dev/null; rm /tmp/big");
        }
    }
    assert!(resident(&vmm) < full + 16 * MIB);
}

/// A loop device with 4 KiB sectors, until it is dropped.
struct LargeSectors(String);

impl Drop for LargeSectors {
    fn drop(&mut self) {
        let _ = std::process::Command::new("losetup")
            .args(["--detach", &self.0])
            .status();
    }
}

#[test]
fn several_queues_discard_and_direct_io_on_large_sectors() {
    let netns = Netns::new();
    netns.shell("ip tuntap add tap0 mode tap multi_queue; ip link set tap0 up; ip address add 10.0.0.1/24 dev tap0");
    let mut vmm = Launch::new(Transport::Pci).netns(&netns).spawn();
    let (folder, mut expected) = (vmm.folder.display().to_string(), random_bytes(1, 1 << 20));
    vmm.write("device", &expected);
    shell(&format!("qemu-img create -f qcow2 {folder}/image 4M"));
    shell("[ -e /dev/loop-control ] || modprobe loop");
    let device = LargeSectors(
        shell(&format!(
            "losetup --find --show --sector-size 4096 {folder}/device"
        ))
        .trim()
        .into(),
    );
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
        &device.0,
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

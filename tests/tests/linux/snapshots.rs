//! A busy Linux guest, saved and restored over and over.

use std::fs;
use std::net::TcpListener;
use std::time::Duration;

use husk_tests::*;

/// Each loop counts its rounds, and notes any data that comes back changed.
const WORK: &str = "
ip address add 10.0.0.2/24 dev eth0; ip link set eth0 up
dd if=/dev/urandom of=/tmp/blob bs=64k count=4 2>/dev/null; touch /tmp/disk /tmp/net
(while :; do
  dd if=/tmp/blob of=/dev/vdb bs=16k oflag=direct
  dd if=/dev/vdb bs=16k count=16 iflag=direct | cmp - /tmp/blob || echo disk >>/tmp/bad
  dd if=/dev/zero of=/dev/vdb bs=256k count=1 oflag=direct; echo >>/tmp/disk
done) >/dev/null 2>&1 &
(while :; do socat -t 600 - TCP:10.0.0.1:7 </tmp/blob | cmp - /tmp/blob >>/tmp/bad 2>&1; echo >>/tmp/net; done) >/dev/null 2>&1 &
";

/// Waits for a whole new round of each loop.
const PROGRESS: &str = "
for loop in disk net; do
  goal=$(($(wc -l </tmp/$loop) + 2)); while [ $(wc -l </tmp/$loop) -lt $goal ]; do sleep 0.2; done
done; cat /tmp/bad 2>/dev/null || true";

fn survives_restores(transport: Transport, vhost_net: bool, restores: usize, gap: Duration) {
    let (folder, netns) = (scratch(), Netns::new());
    let path = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
    netns.add_tap("tap0", "10.0.0.1/24");
    let listener = netns.enter(|| TcpListener::bind("10.0.0.1:7").unwrap());
    std::thread::spawn(move || {
        listener
            .incoming()
            .flatten()
            .for_each(|stream| drop(std::io::copy(&mut &stream, &mut &stream)))
    });
    shell(&format!(
        "cd {}; cp {} root; qemu-img create -f qcow2 data 8M; truncate -s 2M pmem",
        path(""),
        fixture("busybox/root.ext4").display()
    ));

    let mut vmm = Launch::new(transport).netns(&netns).spawn();
    vmm.api.put(
        "/machine-config",
        json!({"vcpu_count": 2, "mem_size_mib": 96, "track_dirty_pages": true}),
    );
    vmm.add_drive("root", &path("root"), json!({"is_root_device": true}));
    vmm.add_drive(
        "data",
        &path("data"),
        json!({"format": "qcow2", "num_queues": 2}),
    );
    vmm.api.put(
        "/network-interfaces/eth0",
        json!({"iface_id": "eth0", "host_dev_name": "tap0", "guest_mac": "06:00:00:00:00:02", "vhost_net": vhost_net}),
    );
    vmm.api
        .put("/vsock", json!({"guest_cid": 3, "uds_path": "v.sock"}));
    vmm.api.put(
        "/console",
        json!({"ports": [{"console": true, "socket": "hvc.sock"}]}),
    );
    vmm.api.put("/entropy", json!({}));
    vmm.api.put(
        "/balloon",
        json!({"amount_mib": 4, "deflate_on_oom": true, "stats_polling_interval_s": 1}),
    );
    vmm.api
        .put("/pmem/p", json!({"id": "p", "path_on_host": path("pmem")}));
    vmm.api
        .put("/hotplug/memory", json!({"total_size_mib": 128}));
    vmm.boot_kernel(&fixture("small-kernel/vmlinux"), None, "");
    vmm.shell(WORK);
    assert_eq!(vmm.shell(PROGRESS), "");

    for round in 0..=restores {
        if round == restores {
            assert_eq!(vmm.shell(PROGRESS), "", "data came back changed");
        }
        vmm.api.patch("/vm", json!({"state": "Paused"}));
        // The first diff has every page that was ever written, so it is whole.
        vmm.api.put("/snapshot/create", json!({"snapshot_path": path("state"), "mem_file_path": path("memory"), "snapshot_type": "Diff"}));
        drop(vmm);
        if round == restores {
            std::thread::sleep(gap);
        }
        vmm = Launch::default().netns(&netns).spawn();
        vmm.api.put("/snapshot/load", json!({"snapshot_path": path("state"), "mem_file_path": path("memory"), "track_dirty_pages": true, "resume_vm": true}));
        assert_eq!(vmm.shell("sleep 0.3; echo awake"), "awake");
    }
    // The host may give up on a stream during the gap, which cuts it short but changes no byte.
    let complaints = vmm.shell(PROGRESS);
    assert!(
        complaints.lines().all(|line| line.contains("EOF on -")),
        "{complaints}"
    );

    assert_eq!(
        vmm.shell("for cpu in 1 2; do taskset $cpu sleep 1; done; head -c 8 /dev/hwrng | wc -c"),
        "8"
    );
    vmm.shell("echo kept | dd of=/dev/pmem0 conv=fsync 2>/dev/null; echo after >/dev/hvc0; socat VSOCK-LISTEN:5 EXEC:cat &");
    assert!(fs::read(path("pmem")).unwrap().starts_with(b"kept"));
    Stream::new(vmm.connect("hvc.sock")).expect("after");
    echo_through(
        &wait_for("the guest's vsock", || vmm.connect_vsock("v.sock", 5)),
        b"still here",
    );
    vmm.api.patch("/balloon", json!({"amount_mib": 6}));
    wait_until("the balloon", || {
        vmm.api.get("/balloon/statistics")["actual_mib"] == 6
    });
}

#[test]
fn twenty_restores_and_a_minutes_gap_on_pci() {
    survives_restores(Transport::Pci, false, 20, Duration::from_secs(60));
}

#[test]
fn restores_on_mmio() {
    survives_restores(Transport::Mmio, false, 3, Duration::ZERO);
}

#[test]
fn restores_with_vhost_net() {
    survives_restores(Transport::Pci, true, 2, Duration::ZERO);
}

/// The kernel keeps time by the TSC, as it does on real hardware.
#[test]
fn clock_realtime_moves_the_tsc_on_by_the_time_since_the_snapshot() {
    let mut vmm = Vmm::spawn();
    let initrd = fixture("busybox/initramfs.cpio");
    vmm.boot_kernel(
        &fixture("small-kernel/vmlinux"),
        Some(&initrd),
        "clocksource=tsc tsc=reliable",
    );
    vmm.shell("until grep -qx tsc /sys/devices/system/clocksource/*/current_clocksource; do sleep 0.2; done");
    let uptime = |vmm: &mut Vmm| {
        vmm.shell("cut -d. -f1 /proc/uptime")
            .parse::<u64>()
            .unwrap()
    };
    let before = uptime(&mut vmm);
    let mut request =
        json!({"snapshot_path": vmm.path("state"), "mem_file_path": vmm.path("memory")});
    vmm.api.patch("/vm", json!({"state": "Paused"}));
    vmm.api.put("/snapshot/create", request.clone());
    std::thread::sleep(Duration::from_secs(10));

    let mut restored = Vmm::spawn();
    (request["resume_vm"], request["clock_realtime"]) = (true.into(), true.into());
    restored.api.put("/snapshot/load", request);
    assert!(uptime(&mut restored) >= before + 10);
}

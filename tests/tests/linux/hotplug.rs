//! Devices and vCPUs that come and go, under Debian's kernel with nothing added to help it.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::Path;

use husk_tests::*;

const MIB: u64 = 1 << 20;

/// Sets `$dev` to the guest's name for the drive `$1`, once it is there.
const FIND_DRIVE: &str = r#"drive() {
  until dev=$(grep -lx "$1" /sys/block/vd*/serial 2>/dev/null) && dev=${dev%/serial} && dev=${dev##*/} && true 2>/dev/null </dev/$dev; do sleep 0.05; done
}"#;

fn boot(vmm: &mut Vmm, mut machine: Value, more_args: &str) {
    machine["on_reset"] = "Restart".into();
    vmm.api.patch("/machine-config", machine);
    vmm.boot_stock_kernel(more_args);
}

fn with_drive(vmm: &mut Vmm, id: &str, script: &str) -> String {
    vmm.shell(&format!("{FIND_DRIVE}\ndrive {id}; {script}"))
}

/// Plugs in a drive whose file, in `folder`, starts with its id.
fn plug_drive(vmm: &Vmm, folder: &Path, id: &str) {
    let path = folder.join(id);
    fs::write(&path, id).unwrap();
    File::options()
        .write(true)
        .open(&path)
        .unwrap()
        .set_len(MIB)
        .unwrap();
    vmm.add_drive(
        id,
        path.to_str().unwrap(),
        json!({"cache_type": "Writeback"}),
    );
}

fn unplug(vmm: &Vmm, path: &str) {
    let response = vmm.api.request(
        "DELETE",
        path,
        json!({"timeout_ms": wait_timeout().as_millis() as u64}),
    );
    assert_eq!(response.status, 204, "{}", response.body);
}

fn reboot(vmm: &mut Vmm) {
    vmm.process.send("reboot -f\n");
    vmm.process.stdout.expect("guest: ready");
    vmm.process.stdout.expect("\n");
}

fn save_and_restore(vmm: Vmm, folder: &Path) -> Vmm {
    let mut request =
        json!({"snapshot_path": folder.join("state"), "mem_file_path": folder.join("memory")});
    vmm.api.patch("/vm", json!({"state": "Paused"}));
    vmm.api.put("/snapshot/create", request.clone());
    drop(vmm);
    let restored = Vmm::spawn();
    request["resume_vm"] = true.into();
    restored.api.put("/snapshot/load", request);
    restored
}

/// A distribution does this with a udev rule.
fn bring_cpu_online(vmm: &mut Vmm, index: u8) -> String {
    vmm.shell(&format!(
        "cd /sys/devices/system/cpu; until [ -e cpu{index}/online ]; do sleep 0.05; done
         echo 1 >cpu{index}/online; taskset -c {index} cat online"
    ))
}

#[test]
fn a_drive_keeps_its_address_and_data_through_unplugs_growth_a_snapshot_and_a_reboot() {
    let (folder, mut vmm) = (scratch(), Launch::new(Transport::Pci).spawn());
    vmm.api
        .put("/hotplug/memory", json!({"total_size_mib": 256}));
    boot(&mut vmm, json!({"max_vcpu_count": 4}), "");
    let address_and_data =
        "basename $(dirname $(realpath /sys/block/$dev/device)); head -c 4 /dev/$dev";
    for id in ["A", "B"] {
        plug_drive(&vmm, folder.path(), id);
        assert_eq!(with_drive(&mut vmm, id, "head -c 1 /dev/$dev"), id);
    }
    with_drive(
        &mut vmm,
        "B",
        "printf kept | dd of=/dev/$dev conv=fsync 2>/dev/null",
    );
    let expected = "0000:00:03.0\nkept";
    assert_eq!(with_drive(&mut vmm, "B", address_and_data), expected);

    unplug(&vmm, "/drives/A");
    assert_eq!(vmm.shell("cat /sys/block/vd*/serial"), "B");
    vmm.api
        .patch("/drives/B", json!({"drive_id": "B", "size_bytes": 3 * MIB}));
    with_drive(
        &mut vmm,
        "B",
        "until [ $(cat /sys/block/$dev/size) = 6144 ]; do sleep 0.05; done",
    );
    vmm.api.patch("/machine-config", json!({"vcpu_count": 2}));
    assert_eq!(bring_cpu_online(&mut vmm, 1), "0-1");
    vmm.api
        .patch("/hotplug/memory", json!({"requested_size_mib": 128}));
    let wait_for_memory = |vmm: &mut Vmm| {
        vmm.shell("until [ $(awk '/MemTotal/ { print $2 }' /proc/meminfo) -gt 300000 ]; do sleep 0.1; done");
    };
    wait_for_memory(&mut vmm);

    let mut vmm = save_and_restore(vmm, folder.path());
    assert_eq!(with_drive(&mut vmm, "B", address_and_data), expected);
    vmm.api.patch("/machine-config", json!({"vcpu_count": 3}));
    assert_eq!(bring_cpu_online(&mut vmm, 2), "0-2");
    vmm.api.patch("/machine-config", json!({"vcpu_count": 2}));

    reboot(&mut vmm);
    assert_eq!(with_drive(&mut vmm, "B", address_and_data), expected);
    assert_eq!(vmm.shell("nproc; cat /sys/block/vd*/size"), "2\n6144");
    wait_for_memory(&mut vmm);
    plug_drive(&vmm, folder.path(), "C");
    assert_contains(
        &with_drive(&mut vmm, "C", address_and_data),
        "0000:00:02.0\nC",
    );
}

#[test]
fn vcpus_go_and_come_back() {
    let mut vmm = Launch::default().spawn();
    boot(
        &mut vmm,
        json!({"vcpu_count": 3, "max_vcpu_count": 254}),
        "",
    );
    assert_eq!(vmm.shell("cat /sys/devices/system/cpu/possible"), "0-253");
    vmm.api.patch("/machine-config", json!({"vcpu_count": 1}));
    assert_eq!(vmm.api.get("/machine-config")["vcpu_count"], 1);
    assert_eq!(vmm.shell("nproc"), "1");
    vmm.api.patch("/machine-config", json!({"vcpu_count": 2}));
    assert_eq!(bring_cpu_online(&mut vmm, 1), "0-1");
}

#[test]
fn interfaces_and_pmem_come_and_go_and_no_interface_is_renamed() {
    let (folder, netns) = (scratch(), Netns::new());
    netns.add_tap("tap0", "10.0.0.1/24");
    let mut vmm = Launch::new(Transport::Pci).netns(&netns).spawn();
    // The initramfs lacks the driver for pmem, so that comes on a drive.
    let modules = "libnvdimm nd_btt nd_pmem nd_virtio virtio_pmem";
    vmm.add_modules_drive(folder.path(), modules);
    boot(&mut vmm, json!({}), "");
    vmm.shell(&format!(
        "cd /tmp; tar -xf /dev/vda; for module in {modules}; do insmod $module.ko; done"
    ));

    for vhost_net in [false, true] {
        let interface =
            json!({"iface_id": "eth0", "host_dev_name": "tap0", "vhost_net": vhost_net});
        vmm.api.put("/network-interfaces/eth0", interface);
        vmm.shell(
            "until [ -e /sys/class/net/eth0 ]; do sleep 0.05; done
             ip address add 10.0.0.2/24 dev eth0; ip link set eth0 up; ping -c 1 -w 60 10.0.0.1",
        );
        // systemd names an interface after its slot, if the kernel lists one.
        assert_eq!(vmm.shell("ls /sys/bus/pci/slots"), "");
        unplug(&vmm, "/network-interfaces/eth0");
        assert_eq!(vmm.shell("ls /sys/class/net"), "lo");
        netns.shell("ip neighbour flush all");
    }

    for text in ["first", "other"] {
        // The guest sees 2 MiB, and writes past the end of the file.
        vmm.write(text, &vec![0; 1 << 20]);
        vmm.api
            .put("/pmem/p", json!({"id": "p", "path_on_host": text}));
        vmm.shell(&format!(
            "until true 2>/dev/null </dev/pmem0; do sleep 0.05; done; printf {text} | dd of=/dev/pmem0 bs=1M seek=1 conv=fsync 2>/dev/null"
        ));
        unplug(&vmm, "/pmem/p");
        assert!(fs::read(vmm.path(text)).unwrap()[1 << 20..].starts_with(text.as_bytes()));
        assert!(!vmm.status().read("maps").contains(text));
    }
}

#[test]
fn drives_beyond_the_root_bus_are_behind_root_ports_and_interrupt_without_msi() {
    let (folder, mut vmm) = (scratch(), Launch::new(Transport::Pci).spawn());
    (0..31).for_each(|index| plug_drive(&vmm, folder.path(), &format!("d{index}")));
    boot(&mut vmm, json!({"max_device_count": 33}), "pci=nomsi");
    plug_drive(&vmm, folder.path(), "late");
    let path_and_data = "realpath /sys/block/$dev/device | cut -d/ -f5,6; dd if=/dev/$dev bs=512 count=1 iflag=direct 2>/dev/null | head -c 3";
    let check = |vmm: &mut Vmm| {
        assert_eq!(
            with_drive(vmm, "late", path_and_data),
            "0000:00:1f.1/0000:02:00.0\nlat"
        );
        assert_eq!(
            with_drive(vmm, "d30", path_and_data),
            "0000:00:1f.0/0000:01:00.0\nd30"
        );
    };
    check(&mut vmm);
    assert_contains(&vmm.shell("grep -m1 virtio /proc/interrupts"), "fasteoi");
    let mut vmm = save_and_restore(vmm, folder.path());
    check(&mut vmm);
    unplug(&vmm, "/drives/d30");
    assert_eq!(vmm.shell("ls -d /sys/block/vd* | wc -l"), "31");
}

/// Without ACPI hotplug, this is what Firecracker's documents tell a user to do.
#[test]
fn a_guest_that_rescans_and_removes_by_hand_is_not_waited_for() {
    let (folder, mut vmm) = (scratch(), Launch::new(Transport::Pci).spawn());
    vmm.boot_linux("acpiphp.disable=1");
    plug_drive(&vmm, folder.path(), "A");
    vmm.shell("echo 1 >/sys/bus/pci/rescan");
    assert_eq!(with_drive(&mut vmm, "A", "head -c 1 /dev/$dev"), "A");
    vmm.shell("echo 1 >/sys/bus/pci/devices/0000:00:02.0/remove");
    let response = vmm
        .api
        .request("DELETE", "/drives/A", json!({"timeout_ms": 0}));
    assert_eq!(response.status, 204, "{}", response.body);
}

/// Its descriptors, its threads and its interrupt routes.
fn resources_of(vmm: &Vmm) -> [usize; 3] {
    let metrics = vmm.api.request("GET", "/metrics", Value::Null).body;
    let gauge = metrics
        .lines()
        .find(|line| line.starts_with("husk_interrupt_routes"));
    let routes = gauge.unwrap().rsplit(' ').next().unwrap().parse().unwrap();
    // Those of API clients come and go, as do the threads of a busy disk.
    let (status, passing) = (vmm.status(), ["api", "disk-io"]);
    let is_lasting = |thread: &ProcessStatus| {
        let name = thread.name();
        !name.is_empty() && !passing.iter().any(|it| name.starts_with(it))
    };
    let descriptors = status.list("fd").into_iter().filter(|fd| {
        fs::read_link(format!("/proc/{}/fd/{fd}", vmm.pid))
            .is_ok_and(|to| !to.to_string_lossy().starts_with("socket:"))
    });
    [
        descriptors.count(),
        status.threads().into_iter().filter(is_lasting).count(),
        routes,
    ]
}

#[test]
fn two_hundred_plugs_and_unplugs_under_io_leak_no_descriptor_thread_or_route() {
    let (folder, mut vmm) = (scratch(), Launch::new(Transport::Pci).spawn());
    plug_drive(&vmm, folder.path(), "steady");
    boot(&mut vmm, json!({}), "");
    // One loop checks the drive that stays. The other reads each new drive until it is taken away.
    vmm.shell(
        "(while :; do dd if=/dev/vda bs=4k count=8 iflag=direct | grep -q steady || echo bad >/tmp/bad; sleep 0.2; done) >/dev/null 2>&1 &
         (while :; do if [ -b /dev/vdb ]; then echo reading >/dev/console; while dd if=/dev/vdb of=/dev/null bs=4k iflag=direct; do :; done
           while [ -b /dev/vdb ]; do sleep 0.02; done; echo gone >/dev/console; else sleep 0.02; fi; done) >/dev/null 2>&1 &",
    );
    let before = resources_of(&vmm);
    let file = File::create_new(folder.path().join("passing")).unwrap();
    file.set_len(64 * MIB).unwrap();
    for round in 0..200 {
        vmm.api.lend("lent", &[file.as_fd()]);
        vmm.add_drive("passing", "lent", json!({"cache_type": "Writeback"}));
        vmm.process.stdout.expect("reading");
        if round == 0 {
            assert!(
                resources_of(&vmm)
                    .iter()
                    .zip(before)
                    .all(|(now, before)| *now > before)
            );
        }
        unplug(&vmm, "/drives/passing");
        vmm.process.stdout.expect("gone");
    }
    assert_eq!(resources_of(&vmm), before);
    assert_eq!(vmm.shell("cat /tmp/bad 2>/dev/null || true"), "");
    assert_eq!(vmm.api.get("/health")["healthy"], true);
}

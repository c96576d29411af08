//! `husk attach`, `detach` and `resize`, with a distribution's kernel.

use husk_tests::*;

use crate::run::with_root;

const RUN: &str = "husk run --kernel $FIXTURES/stock-kernel/vmlinux \
    --modules $FIXTURES/stock-kernel/modules --rootfs root --append quiet -m 256";
/// Generous, since the guest may be running on an emulated processor.
const TIMEOUT: &str = "--timeout 5m";

/// Runs a shell script in the guest. It must not contain a single quote.
#[track_caller]
pub fn guest(husk: &Husk, script: &str) -> String {
    husk.run(&format!("husk exec -- sh -ec '{script}'"))
}

pub fn wait_for_agent(husk: &Husk) {
    husk.run("husk probe --ping --wait --timeout 5m");
}

/// The guest's name for the disk with this serial number, once it has one.
fn disk_name(husk: &Husk, serial: &str) -> String {
    let script = format!("grep -lx {serial} /sys/block/vd*/serial 2>/dev/null | cut -d/ -f4");
    wait_for(serial, || {
        Some(guest(husk, &script)).filter(|name| !name.is_empty())
    })
}

fn memory_mib(husk: &Husk) -> u64 {
    let script = r#"awk "/MemTotal/ { print int(\$2 / 1024) }" /proc/meminfo"#;
    guest(husk, script).parse().unwrap()
}

#[test]
fn a_guest_keeps_its_new_disk_vcpu_and_memory_through_a_clone_and_a_reboot() {
    let husk = with_root();
    let _run = husk.spawn(&format!("{RUN} --max-cpus 3 --max-memory 1G"));
    wait_for_agent(&husk);
    let boot_memory = memory_mib(&husk);

    husk.run("husk attach --id a --disk a.raw,create,size=4M; husk attach --id b --disk size=8M");
    let [a, b] = ["a", "b"].map(|serial| disk_name(&husk, serial));
    guest(
        &husk,
        &format!("echo first >/dev/{a}; echo second >/dev/{b}; sync"),
    );
    let address = |name: &str| guest(&husk, &format!("readlink -f /sys/block/{name}/device/.."));
    let b_address = address(&b);
    husk.run(&format!("husk detach {TIMEOUT} a"));
    assert_eq!(husk.run("head -1 a.raw"), "first");
    assert_eq!(guest(&husk, "ls /sys/block | grep vd"), b);
    husk.run(&format!(
        "husk resize {TIMEOUT} --cpus 2 --memory 512M --disk b=16M"
    ));

    let assert_changed = || {
        let b = disk_name(&husk, "b");
        wait_until("the disk's new size", || {
            guest(&husk, &format!("cat /sys/block/{b}/size")) == "32768"
        });
        wait_until("the new memory", || memory_mib(&husk) == boot_memory + 256);
        assert_eq!(
            guest(&husk, &format!("head -1 /dev/{b}; nproc")),
            "second\n2"
        );
        assert_eq!(address(&b), b_address);
        let status = husk.json("husk status --json");
        assert_eq!([&status["vcpus"], &status["memory_mib"]], [2, 512]);
    };
    assert_changed();
    husk.run("husk snapshot --stop saved");
    let mut clone = husk.spawn("husk run --from-snapshot saved");
    wait_for_agent(&husk);
    assert_changed();
    husk.run("husk reboot");
    clone.stderr.expect("is rebooting");
    wait_for_agent(&husk);
    assert_changed();

    husk.run(&format!("husk resize {TIMEOUT} --cpus 1 --memory 256M"));
    assert_eq!(
        (guest(&husk, "nproc"), memory_mib(&husk)),
        ("1".into(), boot_memory)
    );
}

#[test]
fn a_guest_can_use_an_attached_tap_and_give_it_up() {
    let (husk, netns) = (with_root(), Netns::new());
    netns.shell("ip tuntap add lan mode tap; ip address add 10.9.0.1/24 dev lan; ip link set lan mtu 1400 up");
    let _run = netns.enter(|| husk.spawn(RUN));
    wait_for_agent(&husk);
    husk.run("husk attach --network tap=lan,mac=02:00:00:00:00:09");
    husk.run("husk probe --wait 5m --file /sys/class/net/eth0/address --equals 02:00:00:00:00:09");
    let script = "ip address add 10.9.0.2/24 dev eth0; ip link set eth0 up
        ping -c 1 -w 120 10.9.0.1 >/dev/null; cat /sys/class/net/eth0/mtu";
    assert_eq!(guest(&husk, script), "1400");
    husk.run(&format!("husk detach {TIMEOUT} eth0"));
    assert_eq!(guest(&husk, "ls /sys/class/net"), "lo");
}

#[test]
fn a_command_that_wrote_to_an_attached_disk_ends_with_a_clean_shutdown() {
    let husk = with_root();
    husk.run("truncate -s 16M data.ext4; mkfs.ext4 -q data.ext4");
    let script = "until [ -e /dev/vda ]; do sleep 1; done; read go; mkdir /mnt; mount /dev/vda /mnt; echo kept >/mnt/file";
    let mut run = husk.spawn(&format!("{RUN} -- sh -ec '{script}'"));
    wait_for_agent(&husk);
    husk.run("husk attach --disk data.ext4,write");
    run.send("go\n");
    assert_eq!(run.exit_code(), 0);
    assert_eq!(
        husk.run("debugfs -R 'cat /file' data.ext4 2>/dev/null"),
        "kept"
    );
}

#[test]
fn the_stock_agent_brings_new_vcpus_online_too() {
    let husk = Husk::with(&["stock-kernel", "qemu-agent"]);
    let boot =
        "--kernel $FIXTURES/stock-kernel/vmlinux --initrd $FIXTURES/qemu-agent/initramfs.cpio";
    let _run = husk.spawn(&format!("husk run {boot} --append quiet --max-cpus 3"));
    wait_for_agent(&husk);
    husk.assert_exits(
        &format!("husk resize {TIMEOUT} --cpus 3"),
        0,
        "has 3 vCPUs\n",
    );
    assert_eq!(guest(&husk, "nproc"), "3");
}

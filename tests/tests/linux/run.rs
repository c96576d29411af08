//! `husk run --rootfs`: a command in a VM, as in a container.

use husk_tests::*;
use rustix::process::Signal;

pub const SMALL: &str = "husk run --kernel $FIXTURES/small-kernel/vmlinux --rootfs root";

/// With a root that has BusyBox, and no C library.
pub fn with_root() -> Husk {
    let husk = Husk::with(&["small-kernel", "stock-kernel", "busybox"]);
    husk.run(
        "mkdir -p root/bin root/etc; cp -L $FIXTURES/busybox/root/bin/busybox root/bin/
         root/bin/busybox --install root/bin; cp $FIXTURES/busybox/root/etc/passwd $FIXTURES/busybox/root/etc/os-release root/etc/",
    );
    husk
}

#[test]
fn a_command_gets_its_input_and_gives_its_exact_output_and_status() {
    let husk = with_root();
    let input = random_bytes(1, 1 << 20);
    std::fs::write(husk.path("input"), &input).unwrap();
    husk.run("mkdir -m 750 'root/my dir'; ln -s ../bin/sh 'root/my dir/link'; chown -h 7:8 'root/my dir'");
    let script = r#"cat; printf "[%s]" "$@" "$A" "$PWD" $(hostname) $(stat -c %a:%u:%g .) $(readlink link) >&2; exit 42"#;
    let line = format!(
        "{SMALL} --name box -e 'A=b c' -w '/my dir' -- sh -c '{script}' sh '$(x) ;' '' <input >output"
    );
    let outcome = husk.try_run(&line);
    assert_eq!(
        (outcome.code, &*outcome.stderr),
        (42, "[$(x) ;][][b c][/my dir][box][750:7:8][../bin/sh]")
    );
    assert!(std::fs::read(husk.path("output")).unwrap() == input);
    husk.assert_nothing_is_left();
}

#[test]
fn a_distributions_kernel_gets_its_modules_and_a_plain_user_is_told_what_confines_the_vmm() {
    let husk = with_root();
    // The guest's root can take more than the half of its memory that Linux would allow.
    // The user has a /dev/kvm of their own, and copies of what lies in root's folders.
    let user = "setpriv --reuid 4242 --regid 4242 --clear-groups";
    let line = format!(
        "cp -L $FIXTURES/stock-kernel/vmlinux .; mkdir modules programs run; chown 4242 run scratch
         mount --bind $FIXTURES/stock-kernel/modules modules; mount --bind $(dirname $(command -v husk)) programs
         mount -t tmpfs none scratch; mknod -m 666 scratch/kvm c 10 232; mount --bind scratch/kvm /dev/kvm
         {user} programs/husk run --kernel vmlinux --modules modules --rootfs root --disk size=1M --watchdog reset \
           -- sh -c 'cat /sys/module/vmw_vsock_virtio_transport/initstate /sys/block/vda/size; ls /dev/watchdog; fallocate -l 300M /large'"
    );
    std::fs::write(husk.path("script"), line).unwrap();
    let outcome = husk.try_run("unshare --mount sh -e script");
    assert_eq!(
        (outcome.code, &*outcome.stdout),
        (0, "live\n2048\n/dev/watchdog\n"),
        "{outcome:#?}"
    );
    assert_contains(&outcome.stderr, "confined by Landlock");
}

#[test]
fn signals_reach_the_command_and_its_disk_is_left_clean() {
    let husk = with_root();
    husk.run("truncate -s 16M data.raw; mke2fs -qt ext4 data.raw; mkdir root/mnt");
    let script =
        "mount /dev/vda /mnt; trap \"echo bye >/mnt/note; exit 9\" TERM; echo up; sleep 999 & wait";
    let mut run = husk.spawn(&format!(
        "{SMALL} --disk data.raw,write --grace-period 5m -- sh -c '{script}'"
    ));
    run.stdout.expect("up");
    run.signal(Signal::TERM);
    assert_eq!((run.exit_code(), &*run.stderr.finish()), (9, ""));
    assert_eq!(husk.run("debugfs -R 'cat note' data.raw"), "bye");
    assert!(
        !husk
            .run("e2fsck -fn data.raw; dumpe2fs -h data.raw")
            .contains("needs_recovery")
    );
}

#[test]
fn what_keeps_a_command_from_running_is_said() {
    let husk = with_root();
    husk.assert_exits(
        &format!("{SMALL} -- nothing"),
        127,
        "cannot run \"nothing\"",
    );
    husk.assert_exits(
        &format!("{SMALL} --append rdinit=/nothing -- true"),
        3,
        "] Kernel panic - not syncing",
    );
    husk.assert_exits(
        &format!("{SMALL} --memory 32M -- true"),
        125,
        "needs --memory",
    );
    husk.assert_exits(
        &format!("{SMALL} --modules root -- true"),
        125,
        "has no modules.dep",
    );
}

#[test]
fn sigterm_during_boot_shuts_the_guest_down_once_it_listens() {
    let husk = with_root();
    // With this command disabled, only the power button is left.
    let mut run = husk.spawn(&format!(
        "{SMALL} --grace-period 5m --append 'quiet HUSK_AGENT_DISABLE=guest-shutdown'"
    ));
    wait_until("the VM to start", || {
        husk.run("husk list").contains("running")
    });
    run.signal(Signal::TERM);
    assert_eq!(run.exit_code(), 0);
    run.stdout.expect("reboot: Power down");
    husk.assert_nothing_is_left();
}

/// Runs `line` in a pod at 10.9.0.`host`, which has a /32 address, as under Calico.
pub fn pod_on(node: &Netns, host: u8, husk: &Husk, line: &str) -> Pod {
    let netns = Netns::new();
    node.shell(&format!(
        "ip link add pod{host} mtu 1400 type veth peer eth0 mtu 1400 netns {}; ip link set pod{host} up
         ip address add 10.9.0.1/32 dev pod{host}; ip route add 10.9.0.{host} dev pod{host}
         ip address add fd09:{host}::1/64 dev pod{host} nodad",
        netns.path().display()
    ));
    netns.shell(&format!(
        "ip link set eth0 up; ip address add 10.9.0.{host}/32 dev eth0; ip address add fd09:{host}::2/64 dev eth0 nodad
         ip route add 10.9.0.1 dev eth0; ip route add default via 10.9.0.1"
    ));
    let mut command = husk.command(&format!("exec {line}"));
    Pod::run(netns, command.env("KUBERNETES_SERVICE_HOST", "10.9.0.1"))
}

/// What the server on port 80 of that pod says.
pub fn greeting(node: &Netns, host: u8) -> String {
    let connect = || std::net::TcpStream::connect(format!("10.9.0.{host}:80")).ok();
    std::io::read_to_string(wait_for("the guest's server", || node.enter(connect))).unwrap()
}

#[test]
fn three_clones_have_their_own_pods_addresses_the_time_and_their_own_random_numbers() {
    let (husk, node) = (with_root(), Netns::new());
    let mut first = pod_on(
        &node,
        2,
        &husk,
        &format!("{SMALL} --name first -m 128 --append quiet"),
    );
    husk.run("husk probe --wait 5m -- sh -c 'ip route | grep default'; husk exec date -s 2001-01-01; husk snapshot saved");
    assert_eq!(husk.run("husk exec sh -c 'echo still here'"), "still here");
    first.kill();

    let script = "date +%s; ip -4 -o address show eth0 | wc -l; head -c 16 /dev/urandom | xxd -p; echo up; nc -l -p 80 -e echo hello";
    let mut clones = [(3, "bridge"), (4, "tc"), (5, "masquerade")].map(|(host, binding)| {
        let line =
            format!("husk run --from-snapshot saved --network {binding} -- sh -c '{script}'");
        (host, pod_on(&node, host, &husk, &line))
    });
    let mut draws = std::collections::BTreeSet::new();
    for (host, clone) in &mut clones {
        let output = clone.process.stdout.expect("up\n");
        let [time, addresses, draw] = output.lines().collect::<Vec<_>>()[..] else {
            panic!("{output}")
        };
        let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
        assert!(
            now.abs_diff(time.parse().unwrap()) < 600 && addresses == "1",
            "{output}"
        );
        assert!(draws.insert(draw.to_owned()));
        assert_eq!(greeting(&node, *host), "hello\n");
    }
}

#[test]
fn in_a_pod_the_agent_takes_the_pods_address_without_dhcp() {
    let (husk, node) = (with_root(), Netns::new());
    let script = "hostname; cat /sys/class/net/eth0/mtu; ip route get 192.0.2.1; echo up; nc -l -p 80 -e echo hello";
    let mut pod = pod_on(&node, 7, &husk, &format!("{SMALL} -- sh -c '{script}'"));
    assert_contains(
        &pod.process.stdout.expect("up\n"),
        "pod\n1400\n192.0.2.1 via 10.9.0.1 dev eth0",
    );
    node.shell("ping -c 1 -w 60 fd09:7::2");
    assert_eq!(greeting(&node, 7), "hello\n");
    assert_eq!(pod.process.exit_code(), 0);
}

#[test]
fn a_distributions_kernel_can_reboot_without_firmware() {
    let husk = with_root();
    let kernel = "--kernel $FIXTURES/stock-kernel/vmlinux --modules $FIXTURES/stock-kernel/modules";
    // After a reset the memory device interrupts at once, before the kernel has set the PIC up.
    let mut run = husk.spawn(&format!(
        "husk run {kernel} --rootfs root --append quiet --max-memory 1G"
    ));
    husk.run("husk probe --ping --wait --timeout 5m; husk reboot");
    run.stderr.expect("is rebooting");
    husk.run("husk probe --ping --wait --timeout 5m");
}

#[test]
fn a_triple_fault_is_told_apart_from_a_reboot() {
    let outcome = with_root().try_run(&format!("{SMALL} --append reboot=t -- reboot -f"));
    assert_contains(&outcome.stderr, "triple fault");
}

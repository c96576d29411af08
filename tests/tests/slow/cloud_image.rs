//! A Debian cloud image with nothing of Husk's in it, from compressed qcow2, in a pod.
//!
//! Its seed is a ConfigDrive. The cluster test boots the same image with NoCloud.

use husk_tests::*;
use rustix::process::Signal;

const USER_DATA: &str = "\
#cloud-config
# Caf\u{e9}, with a Windows line end:\r
runcmd:
  - mkdir -p /run/cluster-api
  - echo success >/run/cluster-api/bootstrap-success.complete
";

#[test]
fn it_boots_runs_its_user_data_takes_ssh_and_shuts_down() {
    let husk = Husk::with(&["cloud-image"]);
    std::fs::write(husk.path("cloud.yaml"), USER_DATA).unwrap();
    // The copy can be written, so only Husk keeps it as it is.
    husk.run("cp $FIXTURES/cloud-image/disk.qcow2 debian.qcow2; chmod u+w debian.qcow2; ssh-keygen -qt ed25519 -N '' -f key");
    let (node, netns) = (Netns::new(), Netns::new());
    node.shell(&format!(
        "ip link add pod type veth peer eth0 netns {}; ip link set pod up; ip address add 10.9.0.1/24 dev pod",
        netns.path().display()
    ));
    netns.shell("ip link set eth0 up; ip address add 10.9.0.7/24 dev eth0; ip route add default via 10.9.0.1");
    let mut command = husk.command(
        "exec husk run --disk debian.qcow2,size=8G --memory 512M --user-data cloud.yaml --ssh-key key.pub \
         --seed configdrive --hostname web --serial-number S-1 --grace-period 10m");
    let mut pod = Pod::run(netns, command.env("KUBERNETES_SERVICE_HOST", "10.9.0.1"));
    pod.process.stdout.expect("GRUB");

    let sentinel =
        "husk probe --file /run/cluster-api/bootstrap-success.complete --equals success --wait 4m";
    assert!(
        (0..4).any(|_| husk.try_run(sentinel).code == 0),
        "the user data did not run"
    );
    assert_eq!(
        husk.try_run("husk cp :/var/lib/cloud/instance/user-data.txt -")
            .stdout,
        USER_DATA
    );
    let ssh = "ssh -F none -i key -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=known debian@10.9.0.7";
    let facts = "'uname -n; cat /sys/block/vda/size; ip -4 -o address show scope global'";
    let answer = wait_for("sshd", || {
        Some(node.enter(|| husk.try_run(&format!("{ssh} {facts}")))).filter(|ssh| ssh.code == 0)
    });
    assert!(answer.stdout.starts_with("web\n16777216\n"), "{answer:#?}");
    assert!(answer.stdout.contains("10.9.0.7/24"), "{answer:#?}");
    let identity = husk.run("husk exec cat /sys/class/dmi/id/product_serial /sys/class/dmi/id/product_uuid /var/lib/cloud/data/instance-id");
    let identity: Vec<_> = identity.lines().collect();
    assert_eq!((identity[0], identity[1]), ("S-1", identity[2]));

    ProcessStatus(pod.pid).signal(Signal::TERM);
    pod.process.stdout.expect("reboot: Power down");
    assert_eq!(pod.process.exit_code(), 0);
    husk.run("cmp debian.qcow2 $FIXTURES/cloud-image/disk.qcow2");
    husk.assert_nothing_is_left();
}

#[test]
fn it_boots_with_secure_boot_and_keeps_a_boot_entry_that_it_wrote() {
    let husk = Husk::with(&["cloud-image"]);
    let run = "husk run --firmware uefi-secure --uefi-vars vars --memory 512M \
               --disk $FIXTURES/cloud-image/disk.qcow2";
    let report = husk.run(&format!(
        r"{run} -- sh -c 'dmesg | grep Secure; efibootmgr --create --disk /dev/vda --part 2 \
            --label written-by-the-guest --loader /EFI/BOOT/BOOTX64.EFI'"
    ));
    assert_contains(&report, "Secure boot enabled");

    let mut again = husk.spawn(run);
    assert_contains(
        &again.stdout.expect("GRUB: loading Linux"),
        "\"written-by-the-guest\"",
    );
}

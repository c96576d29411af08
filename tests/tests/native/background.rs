//! `husk run --detach`, and the commands for what it leaves.

use husk_tests::*;

const DETACH: &str = "husk run --detach --kernel $GUEST -m 16";

#[test]
fn a_detached_vms_output_and_status_outlive_it_until_they_are_removed() {
    let husk = Husk::new();
    let mut shell = husk.spawn(&format!("{DETACH} --name web --append do=spin"));
    // Whoever reads its output is not kept waiting for the VM.
    assert_eq!((&*shell.stdout.finish(), shell.exit_code()), ("web\n", 0));
    let (mut logs, mut wait) = (husk.spawn("husk logs -f web"), husk.spawn("husk wait web"));
    logs.stdout.expect("guest: ready");
    assert_eq!(husk.json("husk status web --json")["state"], "running");
    husk.assert_exits("husk rm web", 1, "give --force");
    husk.assert_exits("husk stop web --grace-period soon", 2, "soon");
    husk.assert_exits("husk stop web --force", 0, "stopped by force");
    assert_eq!((logs.exit_code(), wait.exit_code()), (0, 4));

    husk.assert_exits("husk logs", 0, "web was stopped by force");
    assert_eq!(husk.json("husk list --json"), json!([]));
    assert_contains(&husk.run("husk list --all"), "web   exited (4)");
    husk.assert_exits(&format!("{DETACH} --name web"), 125, "husk rm web");
    husk.run("husk rm web");
    husk.assert_exits("husk wait web", 125, "no VM named web");

    // A mistake is told in the terminal, and leaves no record.
    husk.assert_exits(
        &format!("{DETACH} --disk missing"),
        125,
        "cannot read missing",
    );
    assert_eq!(husk.json("husk list --all --json"), json!([]));
}

#[test]
fn all_vms_are_stopped_and_removed_at_once_and_a_job_ends_at_its_timeout() {
    let husk = Husk::new();
    let spin = format!("{DETACH} --append do=spin");
    let names = husk.run(&format!(
        "{spin} --timeout 1ms --grace-period 0; {spin}; {spin}"
    ));
    assert_eq!(names, "vm\nvm-2\nvm-3");
    husk.assert_exits("husk wait vm", 124, "");
    husk.assert_exits("husk logs vm", 0, "at the end of its --timeout");
    husk.assert_exits("husk logs", 1, "several detached VMs (vm, vm-2, vm-3)");

    husk.run("kill -KILL $(husk status vm-2 --json | jq .pid)");
    husk.assert_exits("husk wait vm-2", 137, "");
    husk.run(&format!("husk rm --all; {spin}; husk stop --all --force"));
    let left = husk.run("husk list --all --json | jq -r '.[] | .name, .exit_status'");
    assert_eq!(left, "vm\n4\nvm-3\n4");
    husk.run(&format!("{spin}; husk rm --all --force"));
    assert_eq!(husk.json("husk list --all --json"), json!([]));
}

#[test]
fn mistakes_from_docker_get_the_right_hint() {
    let husk = Husk::new();
    husk.run("qemu-img create -qf qcow2 disk.qcow2 1M; mkdir root; tar -cf image.tar root");
    for (words, code, hint) in [
        ("disk.qcow2", 125, "--disk disk.qcow2"),
        ("debian:12", 125, "--image debian:12"),
        ("root", 125, "--rootfs root"),
        ("--rm -it debian:12 bash", 2, "a command goes after --"),
        ("-d --image debian:12", 2, "give --detach"),
        (
            "--rootfs image.tar",
            125,
            "--image docker-archive:image.tar",
        ),
        ("--image image.tar", 125, "oci-archive:image.tar"),
        ("--kernel $GUEST --volumes root", 125, "-v HOST:GUEST"),
        ("--kernel $GUEST --volume root", 2, "HOST:GUEST"),
        ("--kernel $GUEST --pull never", 125, "for --image"),
        ("--disk disk.qcow2 --append quiet", 125, "needs --kernel"),
        (
            "--kernel $GUEST --network none -p 80",
            125,
            "--network user",
        ),
        ("--kernel $GUEST --dns 192.0.2.1", 125, "--dns needs"),
    ] {
        Netns::new().enter(|| husk.assert_exits(&format!("husk run {words}"), code, hint));
    }
}

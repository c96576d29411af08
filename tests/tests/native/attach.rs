//! The host's side of `husk attach`, `detach` and `resize`.
//!
//! The bare-metal guest takes no interrupts. So it finds a new device only by a reboot, and never
//! gives one up. The Linux tests cover a guest that does.

use husk_tests::*;

use crate::clones::SUM;

const RUN: &str = "husk run --kernel $GUEST --append do=shell -m 16";
const FORCE: &str = "husk detach --force --timeout 0";

fn reboot(run: &mut Process) {
    run.send("\n");
    run.stdout.expect("guest: ready");
}

fn ids(husk: &Husk, name: &str, kind: &str) -> Vec<String> {
    let status = husk.json(&format!("husk status --json --name {name}"));
    status[kind].as_object().unwrap().keys().cloned().collect()
}

#[test]
fn a_clone_has_the_disks_that_were_attached_and_grown_and_not_those_that_were_detached() {
    let husk = Husk::new();
    husk.run("mkdir sub; seq 300000 | head -c 1M >sub/base.raw; truncate -s 1M first.raw");
    let mut run = husk.spawn(&format!(
        "{RUN} --append root=none --name vm --disk first.raw,write"
    ));
    run.ask(SUM);
    // The path is relative to a folder that `husk run` is not in.
    assert_eq!(
        husk.run("export HUSK_NAME=vm; cd sub; husk attach --disk base.raw"),
        "disk1"
    );
    assert_eq!(
        husk.run("husk attach --disk sub/base.raw --id again"),
        "again"
    );
    husk.run(&format!(
        "{FORCE} disk0; {FORCE} again; husk resize --disk disk1=3M"
    ));
    // The detached image is no longer locked.
    husk.run("qemu-img resize -f raw first.raw 2M");
    reboot(&mut run);
    assert_contains(&run.ask("block-info:0"), "disk1");
    run.ask("block-write:0:5000:100:1");
    let whole = "block-sum:0:0:6144";
    let sum = run.ask(whole);
    assert_eq!(husk.run("stat -c %s sub/base.raw"), "1048576");

    husk.run("husk snapshot --stop saved");
    assert_eq!(husk.run("ls saved | grep -c file-"), "1");
    let mut clone = husk.spawn("husk run --from-snapshot saved --name clone");
    assert_eq!(clone.ask(whole), sum);
    husk.await_running("clone");
    assert_eq!(ids(&husk, "clone", "disks"), ["disk1"]);

    // A clone can be changed and saved in turn.
    husk.run("husk resize --disk disk1=4M; husk attach --disk size=2M; husk snapshot --stop saved");
    let mut clone = husk.spawn("husk run --from-snapshot saved --name clone");
    // The new disk has the place of the first that was detached.
    assert_contains(&clone.ask("block-info:0"), "sectors=4096 ");
    assert_contains(&clone.ask("block-info:1"), "sectors=8192 ");
    assert_eq!(clone.ask("block-sum:1:0:6144"), sum);
}

#[test]
fn attaching_and_detaching_leaves_no_descriptor_and_no_scratch_file_in_a_pod() {
    let husk = Husk::new();
    let pod = "env KUBERNETES_SERVICE_HOST=none.invalid";
    let mut run = husk.spawn(&format!("{pod} {RUN} --network none"));
    run.ask("date");
    let open_files = format!(
        "ls -l /proc/{}/fd | grep -cF \"$WORK/scratch/\" || true",
        run.id()
    );
    for _ in 0..3 {
        assert_eq!(husk.run("husk attach --disk size=1M"), "disk0");
        assert_eq!(husk.run("ls scratch | wc -l"), "1");
        husk.run(&format!("{FORCE} disk0"));
        assert_eq!([husk.run("ls scratch"), husk.run(&open_files)], ["", "0"]);
    }
    // The VMM refuses this one, after `husk run` has made its file.
    husk.assert_exits("husk attach --disk size=1M,queues=999", 1, "num_queues");
    assert_eq!([husk.run("ls scratch"), husk.run(&open_files)], ["", "0"]);
    husk.run("husk attach --disk size=1M; husk stop --force");
    run.wait();
    husk.assert_nothing_is_left();
}

#[test]
fn a_change_that_cannot_be_made_names_its_cause_and_changes_nothing() {
    let husk = Husk::new();
    husk.run("truncate -s 2M disk.raw");
    let mut run = husk.spawn(&format!("{RUN} --append root=none --disk disk.raw,write"));
    let sum = run.ask(SUM);
    for (line, cause) in [
        ("attach --disk missing.raw", "missing.raw"),
        ("attach --disk disk.raw,write", "is using it"),
        ("attach --disk size=1M --id disk0", "disk0 already"),
        ("attach --disk size=1M --id ../vm", "letters, digits"),
        ("attach --network bridge", "need the jailer"),
        ("detach disk7", "no device disk7; it has disk0"),
        ("detach disk0 --timeout 100ms", "--force takes it away"),
        ("resize --disk disk7=1G", "no disk disk7"),
        ("resize --disk disk0=1M", "shrink"),
        ("resize --cpus 2", "--max-cpus"),
        ("resize --memory 1G", "--max-memory"),
    ] {
        husk.assert_exits(&format!("husk {line}"), 1, cause);
    }
    assert_eq!(ids(&husk, "disk", "disks"), ["disk0"]);
    assert_eq!(run.ask(SUM), sum);
    husk.assert_exits(&format!("{RUN} --cpus 2 --max-cpus 1"), 125, "--max-cpus");
    husk.assert_exits(&format!("{RUN} --max-memory 8"), 125, "--max-memory");
}

#[test]
fn vcpus_and_devices_can_be_added_up_to_the_flags_that_made_room_for_them() {
    let husk = Husk::new();
    let mut run = husk.spawn(&format!("{RUN} --max-cpus 3 --max-devices 9"));
    run.ask("date");
    husk.run("for disk in 1 2 3 4 5 6; do husk attach --disk size=1M; done");
    husk.assert_exits("husk attach --disk size=1M", 1, "--max-devices");
    husk.assert_exits("husk resize --cpus 4", 1, "at most 3 vCPUs");
    husk.assert_exits("husk resize --cpus 2", 0, "it has no agent");
    husk.assert_exits(
        "husk resize --cpus 1 --timeout 0",
        1,
        "has not given its vCPUs up",
    );
    husk.run("husk resize --cpus 2");
    // A reboot would complete the removal, if that had not been withdrawn.
    reboot(&mut run);
    assert_eq!(husk.json("husk status --json")["vcpus"], 2);
}

#[test]
fn a_guest_without_the_memory_driver_is_reported_and_the_limits_are_named() {
    let husk = Husk::new();
    let mut run = husk.spawn(&format!("{RUN} --max-memory 272"));
    run.ask("date");
    husk.assert_exits(
        "husk resize -m 100 --timeout 100ms",
        1,
        "has 16 so far; it may lack",
    );
    husk.assert_exits(
        "husk resize -m 274",
        1,
        "from 16 MiB, its --memory, to 272 MiB",
    );
    husk.assert_exits("husk resize -m 16", 0, "vm has 16 MiB");
}

#[test]
fn a_vm_with_a_file_that_husk_run_does_not_have_is_not_saved() {
    use std::os::fd::AsFd;

    let husk = Husk::new();
    let mut run = husk.spawn(&format!("{RUN} --disk size=1M"));
    run.ask(SUM);
    let other = tempfile::tempfile().unwrap();
    other.set_len(1 << 20).unwrap();
    let api = Api {
        socket: husk.path("run/vm/api.sock"),
    };
    api.lend("other", &[other.as_fd()]);
    api.patch(
        "/drives/disk0",
        json!({"drive_id": "disk0", "path_on_host": "other"}),
    );
    husk.assert_exits(
        "husk snapshot saved",
        1,
        "\"other\" was given to the VMM through its API",
    );
    run.ask(SUM);
}

#[test]
fn a_tap_can_take_the_place_of_another_and_a_clone_gets_it() {
    let (husk, netns) = (Husk::new(), Netns::new());
    netns.shell("ip tuntap add old mode tap; ip tuntap add new mode tap multi_queue; ip link set old up; ip link set new up");
    let has_carrier = |tap: &str| {
        netns
            .shell(&format!("ip link show {tap}"))
            .contains("LOWER_UP")
    };
    let mut run = netns.enter(|| husk.spawn(&format!("{RUN} --network tap=old")));
    run.ask("date");
    husk.assert_exits(
        "husk attach --network tap=absent",
        1,
        "cannot find the tap absent",
    );
    husk.assert_exits("husk attach --network tap=lo", 1, "not a tap");
    husk.assert_exits("husk attach --network tap=old", 1, "has old already");
    assert_eq!(husk.run("husk attach --network tap=new,queues=2"), "eth1");
    husk.run(&format!("{FORCE} eth0"));
    assert_eq!([has_carrier("old"), has_carrier("new")], [false, true]);

    husk.run("husk snapshot --stop saved");
    wait_until("the tap to be closed", || !has_carrier("new"));
    let mut clone = netns.enter(|| husk.spawn("husk run --from-snapshot saved"));
    clone.ask("date");
    husk.await_running("saved");
    let status = husk.json("husk status --json");
    assert_eq!(status["interfaces"], json!({"eth1": "new"}));
    assert!(has_carrier("new"));
}

#[test]
fn a_vm_with_the_most_vcpus_and_devices_can_be_run_and_cloned() {
    let husk = Husk::new();
    // vsock, the console and the entropy device are always there.
    let disks = " --disk size=1M".repeat(spec::limits::DEVICES - 3);
    let cpus = spec::limits::VCPUS;
    let mut run = husk.spawn(&format!("{RUN} --name vm --cpus {cpus}{disks}"));
    run.ask("date");
    husk.assert_exits("husk attach --disk size=1M", 1, "at most 160");
    husk.run("husk snapshot --stop saved");
    let mut clone = husk.spawn("husk run --from-snapshot saved");
    clone.ask("date");
    let vcpus = wait_for("the start", || {
        husk.json("husk list --json")[0]["vcpus"].as_u64()
    });
    assert_eq!(vcpus, 254);
    assert_eq!(ids(&husk, "saved", "disks").len(), 157);
}

#[test]
fn more_devices_than_linux_has_interrupt_vectors_for_get_a_warning() {
    let husk = Husk::new();
    let disks = " --disk size=1M".repeat(100);
    let [one, two] = [1, 2].map(|cpus| {
        let line = format!("husk run --kernel $GUEST --append do=pvpanic --cpus {cpus}{disks}");
        husk.try_run(&line).stderr
    });
    assert_contains(&one, "at least 2 vCPUs for 103 devices");
    assert!(!two.contains("vCPUs"), "{two}");
}

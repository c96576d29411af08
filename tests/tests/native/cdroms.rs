//! `husk run` with CD-ROMs, and with disks that ask for more than their bus or their host has.

use husk_tests::*;
use rustix::process::Signal;

const RUN: &str = "husk run --kernel $GUEST --append do=shell";

#[test]
fn a_disc_is_changed_and_freed_and_a_clone_has_the_one_that_was_in_the_drive() {
    let husk = Husk::new();
    husk.run("seq 9999 >a.iso; seq 99999 >b.raw; qemu-img convert -O qcow2 b.raw b.img");
    let mut run = husk.spawn(&format!("{RUN} --disk size=1M,bus=scsi --cdrom a.iso"));
    run.stdout.expect("guest: ready");
    let disc = |id: &str| husk.json("husk status --json")["disks"][id].to_string();
    let is_locked = |image| {
        husk.try_run(&format!("qemu-io -f raw -c quit {image}"))
            .code
            != 0
    };
    assert!(is_locked("a.iso"));

    husk.assert_exits("husk insert missing.iso", 1, "cannot read");
    husk.assert_exits(
        "husk eject --id disk0",
        1,
        "no CD-ROM drive disk0; it has cdrom0",
    );
    assert_contains(&disc("cdrom0"), "a.iso");
    husk.run("husk insert b.img");
    assert_eq!([is_locked("a.iso"), is_locked("b.img")], [false, true]);
    assert_eq!(husk.run("husk attach --cdrom none"), "cdrom1");
    husk.assert_exits("husk eject", 1, "several CD-ROM drives");
    husk.run("husk insert --id cdrom1 a.iso; husk eject --id cdrom1; rm a.iso");
    husk.run("husk snapshot --stop saved");
    run.wait();

    let mut clone = husk.spawn("husk run --from-snapshot saved");
    clone.send("devices\n");
    assert_eq!(
        clone.stdout.line_after("devices: ").matches("Scsi").count(),
        3
    );
    husk.await_running("saved");
    assert_contains(&disc("cdrom0"), "b.img");
    husk.run("husk reboot --force");
    clone.stdout.expect("guest: ready");
    assert_eq!(
        [disc("cdrom1"), is_locked("b.img").to_string()],
        ["\"\"", "true"]
    );
    clone.signal(Signal::QUIT);
    clone.wait();
    husk.assert_nothing_is_left();
    husk.assert_exits("husk run --cdrom b.img,write", 2, "cannot be written");
}

#[test]
fn vms_write_one_image_together_only_if_all_of_them_say_so() {
    let husk = Husk::new();
    let shared = format!("{RUN} --disk both.raw,create,size=1M,shareable");
    let mut vms = ["one", "two"].map(|name| {
        let mut vm = husk.spawn(&format!("{shared} --name {name}"));
        vm.stdout.expect("guest: ready");
        vm
    });
    let mut ask = |index: usize, command: &str| {
        vms[index].send(&format!("{command}\n"));
        let name = command.split(':').next().unwrap();
        vms[index].stdout.line_after(&format!("{name}: "))
    };
    let blank = ask(1, "block-sum:0:0:8");
    assert_eq!(ask(0, "block-write:0:0:8:1"), "ok");
    assert_eq!(ask(1, "block-write:0:4:4:2"), "ok");
    assert_eq!(ask(0, "block-sum:0:0:8"), ask(1, "block-sum:0:0:8"));
    assert_ne!(ask(1, "block-sum:0:0:8"), blank);
    husk.assert_exits(&format!("{RUN} --disk both.raw,write"), 125, "is using it");

    // A clone's writes are its own.
    husk.run("husk snapshot --name one saved; cp both.raw before");
    let mut clone = husk.spawn("husk run --from-snapshot saved");
    clone.send("block-write:0:0:8:3\n");
    assert_eq!(clone.stdout.line_after("block-write: "), "ok");
    husk.run("cmp both.raw before");
}

#[test]
fn a_long_serial_number_is_cut_and_direct_io_is_given_up_with_a_word() {
    let husk = Husk::new();
    let serial = "0123456789".repeat(4);
    let script = format!(
        "mkdir ram; mount -t ramfs none ram
         husk run --kernel $GUEST --append \"do=block-info:0 do=pvpanic\" \
           --disk ram/a.raw,create,size=1M,direct,serial={serial} --disk size=1M,bus=scsi,serial={serial}"
    );
    let output = husk.try_run(&format!("unshare -m sh -ec '{script}'"));
    assert_contains(&output.stdout, &format!("serial={}\n", &serial[..20]));
    assert_contains(
        &output.stderr,
        &format!("disk1 is cut to {:?}", &serial[..36]),
    );
    assert_contains(&output.stderr, "ram/a.raw has no direct I/O");
}

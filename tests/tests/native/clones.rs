//! `husk snapshot` and `husk run --from-snapshot`.

use husk_tests::*;

pub const SUM: &str = "block-sum:0:0:2048";

#[test]
fn each_clone_starts_from_the_saved_disk_and_keeps_its_writes_to_itself() {
    let husk = Husk::new();
    husk.run("seq 300000 | head -c 1M >base.raw");
    let mut first = husk.spawn("husk run --name first --kernel $GUEST --append do=shell -m 64 --disk base.raw --disk size=1M");
    first.ask("block-write:0:0:10:1");
    first.ask("block-write:1:0:2048:2");
    let saved = [SUM, "block-sum:1:0:2048"].map(|sum| first.ask(sum));
    husk.assert_exits("husk snapshot saved", 0, "saved first");
    first.ask("block-write:0:0:10:3");
    let before = husk.run("cksum base.raw saved/*");

    let mut clones = [(); 2].map(|()| husk.spawn("husk run --from-snapshot saved"));
    for clone in &mut clones {
        assert_eq!([SUM, "block-sum:1:0:2048"].map(|sum| clone.ask(sum)), saved);
        clone.ask("block-write:0:100:10:4");
    }
    let second = clones[0].ask(SUM);
    assert_eq!(husk.run("cksum base.raw saved/*"), before);

    // A clone replaces the snapshot that it and its sibling run from.
    husk.run("husk snapshot --name saved --stop saved");
    let mut third = husk.spawn("husk run --from-snapshot saved --name third");
    assert_eq!(third.ask(SUM), second);
    wait_until("the saved clone to end", || {
        clones.iter_mut().any(|clone| clone.status().is_some())
    });
    let sibling = clones
        .iter_mut()
        .find_map(|clone| clone.status().is_none().then_some(clone));
    assert_eq!(sibling.unwrap().ask(SUM), second);
    // It has its kernel for a reboot, too.
    third.send("\n");
    third.stdout.expect("guest: ready");
    assert_eq!(third.ask(SUM), second);

    husk.assert_exits("husk snapshot --name first .", 1, "no part of a snapshot");
    husk.assert_exits(
        "echo more >>base.raw; husk run --from-snapshot saved",
        125,
        "base.raw has changed",
    );
    husk.assert_exits(
        "echo '{\"version\": 2}' >saved/snapshot.json; husk run --from-snapshot saved",
        125,
        "version 2",
    );
}

#[test]
fn a_full_disk_leaves_the_previous_snapshot_whole_and_the_vm_running() {
    let husk = Husk::new();
    let mut run = husk.spawn("husk run --kernel $GUEST --append do=shell -m 64 --disk size=1M");
    let sum = run.ask(SUM);
    let script = "mount -t tmpfs -o size=64M none small; husk snapshot small/saved
        cat /dev/zero >small/filler || true; ! husk snapshot small/saved || exit; rm small/filler; cp -r small copy";
    husk.assert_exits(
        &format!("mkdir small; unshare --mount sh -ec '{script}'"),
        0,
        "cannot save vm",
    );
    assert_eq!(husk.run("ls -A copy"), "saved");
    assert_eq!(run.ask(SUM), sum);
    assert_eq!(
        husk.spawn("husk run --from-snapshot copy/saved").ask(SUM),
        sum
    );
}

#[test]
fn a_disk_with_an_external_data_file_can_be_cloned() {
    let husk = Husk::new();
    husk.run("qemu-img create -f qcow2 -o data_file=data disk.qcow2 1M");
    let disk = "--disk disk.qcow2,data-file=data,write";
    let mut run = husk.spawn(&format!(
        "husk run --kernel $GUEST --append do=shell -m 16 {disk}"
    ));
    for seed in 1..4 {
        run.ask(&format!("block-write:0:{seed}00:10:{seed}"));
        let sum = run.ask(SUM);
        husk.run("husk snapshot --stop saved");
        run = husk.spawn("husk run --from-snapshot saved");
        assert_eq!(run.ask(SUM), sum);
    }
}

#[test]
fn a_streamed_snapshot_needs_none_of_the_files_that_the_vm_had() {
    let husk = Husk::new();
    husk.run("yes | head -c 2M >base.raw; cp $GUEST kernel");
    let mut run = husk.spawn("husk run --kernel kernel --append do=shell -m 64 --disk base.raw");
    assert_eq!(run.ask("block-write:0:0:4:7"), "ok");
    let sum = run.ask(SUM);

    // A reader that goes away leaves the VM running, even with --stop.
    husk.run("husk snapshot --stop - | head -c 1 >/dev/null");
    assert_eq!(run.ask(SUM), sum);
    husk.run("mkdir saved; husk snapshot --stop - | tar -x -C saved; rm base.raw kernel");
    husk.assert_nothing_is_left();
    let mut clone = husk.spawn("husk run --from-snapshot saved");
    assert_eq!(clone.ask(SUM), sum);
}

//! `husk snapshot` and `husk run --from-snapshot`.

use husk_tests::*;

const SUM: &str = "block-sum:0:0:2048";

#[track_caller]
fn ask(run: &mut Process, command: &str) -> String {
    run.send(&format!("{command}\n"));
    run.stdout
        .line_after(&format!("{}: ", command.split(':').next().unwrap()))
}

#[test]
fn each_clone_starts_from_the_saved_disk_and_keeps_its_writes_to_itself() {
    let husk = Husk::new();
    husk.run("seq 300000 | head -c 1M >base.raw");
    let mut first = husk.spawn("husk run --name first --kernel $GUEST --append do=shell -m 64 --disk base.raw --disk size=1M");
    ask(&mut first, "block-write:0:0:10:1");
    ask(&mut first, "block-write:1:0:2048:2");
    let saved = [SUM, "block-sum:1:0:2048"].map(|sum| ask(&mut first, sum));
    husk.says("husk snapshot saved", 0, "saved first");
    ask(&mut first, "block-write:0:0:10:3");
    let before = husk.run("cksum base.raw saved/*");

    let mut clones = [(); 2].map(|()| husk.spawn("husk run --from-snapshot saved"));
    for clone in &mut clones {
        assert_eq!(
            [SUM, "block-sum:1:0:2048"].map(|sum| ask(clone, sum)),
            saved
        );
        ask(clone, "block-write:0:100:10:4");
    }
    let second = ask(&mut clones[0], SUM);
    assert_eq!(husk.run("cksum base.raw saved/*"), before);

    // A clone replaces the snapshot that it and its sibling run from.
    husk.run("husk snapshot --name saved --stop saved");
    let mut third = husk.spawn("husk run --from-snapshot saved --name third");
    assert_eq!(ask(&mut third, SUM), second);
    let sibling = clones
        .iter_mut()
        .find_map(|clone| clone.status().is_none().then_some(clone));
    assert_eq!(ask(sibling.unwrap(), SUM), second);
    // It has its kernel for a reboot, too.
    third.send("\n");
    third.stdout.expect("guest: ready");
    assert_eq!(ask(&mut third, SUM), second);

    husk.says("husk snapshot --name first .", 1, "no part of a snapshot");
    husk.says(
        "echo more >>base.raw; husk run --from-snapshot saved",
        125,
        "base.raw has changed",
    );
    husk.says(
        "echo '{\"version\": 2}' >saved/snapshot.json; husk run --from-snapshot saved",
        125,
        "version 2",
    );
}

#[test]
fn a_full_disk_leaves_the_previous_snapshot_whole_and_the_vm_running() {
    let husk = Husk::new();
    let mut run = husk.spawn("husk run --kernel $GUEST --append do=shell -m 64 --disk size=1M");
    let sum = ask(&mut run, SUM);
    let script = "mount -t tmpfs -o size=64M none small; husk snapshot small/saved
        cat /dev/zero >small/filler || true; ! husk snapshot small/saved || exit; rm small/filler; cp -r small copy";
    husk.says(
        &format!("mkdir small; unshare --mount sh -ec '{script}'"),
        0,
        "cannot save vm",
    );
    assert_eq!(husk.run("ls -A copy"), "saved");
    assert_eq!(ask(&mut run, SUM), sum);
    assert_eq!(
        ask(&mut husk.spawn("husk run --from-snapshot copy/saved"), SUM),
        sum
    );
}

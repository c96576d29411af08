//! The disks of `husk run`: formats, overlays, sizes and manifests, judged by `qemu-img`.

use husk_tests::*;
use rustix::process::Signal;

/// Runs the guest's commands with these options, and gives their results.
#[track_caller]
fn guest(husk: &Husk, options: &str, commands: &[&str]) -> Vec<String> {
    let mut run = husk.spawn(&format!("husk run {options}"));
    let results = commands.iter().map(|command| {
        run.send(&format!("{command}\n"));
        run.stdout
            .line_after(&format!("{}: ", command.split(':').next().unwrap()))
    });
    let results = results.collect();
    run.signal(Signal::QUIT);
    assert_eq!(run.exit_code(), 4);
    results
}

#[track_caller]
fn with_disk(husk: &Husk, disk: &str, commands: &[&str]) -> Vec<String> {
    guest(
        husk,
        &format!("--kernel $GUEST --append do=shell --disk {disk}"),
        commands,
    )
}

#[track_caller]
fn refused(husk: &Husk, disk: &str, words: &str) {
    husk.says(
        &format!("husk run --kernel $GUEST --append do=pvpanic --disk {disk}"),
        125,
        words,
    );
}

const WRITE: &str = "block-write:0:100:300:7";
const SUM: &str = "block-sum:0:0:2048";
const INFO: &str = "block-info:0";

fn with_images() -> Husk {
    let husk = Husk::new();
    husk.run("seq 300000 | head -c 1M >base.raw; qemu-img convert -c -O qcow2 base.raw base.img");
    husk
}

#[test]
fn an_image_stays_untouched_unless_told_and_a_kept_overlay_is_sound() {
    let husk = with_images();
    let before = husk.run("cksum base.*");
    let original = with_disk(&husk, "base.raw,readonly", &[SUM]).remove(0);
    for base in ["base.raw", "base.img"] {
        let sums = with_disk(&husk, base, &[SUM, WRITE, SUM]);
        assert!(sums[0] == original && sums[2] != original);
        let kept = format!("{base},overlay=over-{base}");
        assert_eq!(with_disk(&husk, &kept, &[SUM, WRITE]), [&original, "ok"]);
        assert_eq!(with_disk(&husk, &kept, &[SUM])[0], sums[2]);
        husk.run(&format!("qemu-img check over-{base}"));
    }
    assert_eq!(husk.run("cksum base.*"), before);
    husk.assert_nothing_is_left();

    refused(&husk, "base.img,overlay=over-base.raw", "is an overlay of");
    refused(&husk, "base.raw,overlay=base.img", "not an overlay");
    refused(&husk, "over-base.raw,format=qcow2", "add backing=FILE");
    let chained = with_disk(&husk, "over-base.img,backing=base.img", &[SUM]);
    assert_eq!(
        with_disk(&husk, "base.raw,write", &[WRITE, SUM])[1],
        chained[0]
    );
    husk.run("qemu-img compare base.raw over-base.img");
}

#[test]
fn a_header_on_a_raw_disk_gains_the_guest_nothing() {
    let husk = with_images();
    with_disk(&husk, "data.img,create,size=2M", &[WRITE]);
    // What a guest could have written.
    husk.run(
        "qemu-img create -f qcow2 -b base.raw -F raw evil 1M; dd if=evil of=data.img conv=notrunc",
    );
    for disk in ["data.img,write", "data.img"] {
        assert_contains(&with_disk(&husk, disk, &[INFO])[0], "sectors=4096 ");
    }
    refused(&husk, "base.img,write", "give format=qcow2 or format=raw");
    husk.run("gzip <base.raw >packed.img");
    refused(&husk, "packed.img", "unpack it");
    refused(&husk, "base.raw,format=qcow2", "not a qcow2 image");
}

#[test]
fn disks_grow_and_never_shrink() {
    let husk = with_images();
    let disks = [
        "size=3G",
        "base.img,size=3G",
        "base.raw,overlay=over.qcow2,size=3G",
        "new.qcow2,create,size=3G",
        "base.img,format=qcow2,write,size=3G",
        "base.raw,write,size=3G",
    ];
    with_disk(&husk, "base.raw,overlay=over.qcow2", &[WRITE]);
    let ends = disks.map(|disk| {
        with_disk(
            &husk,
            &format!("{disk},serial=mine"),
            &[INFO, "block-write:0:6291448:8:1", "block-sum:0:6291400:56"],
        )
    });
    assert_eq!(
        ends[0][..2],
        ["sectors=6291456 read-only=false serial=mine", "ok"]
    );
    assert!(ends.iter().all(|end| *end == ends[0]), "{ends:#?}");
    husk.run("for image in over.qcow2 new.qcow2 base.img; do qemu-img check $image; done");
    husk.run("qemu-img compare base.img base.raw");
    refused(&husk, "base.raw,write,size=1G", "would lose data");

    let mut holder = husk.spawn("husk run --kernel $GUEST --append do=shell --disk base.raw,write");
    holder.stdout.expect("guest: ready");
    refused(&husk, "base.raw,write,size=4G", "it is in use");
    refused(&husk, "base.raw,write", "base.raw");
}

#[test]
fn a_disk_that_cannot_boot_gets_a_message() {
    let husk = Husk::new();
    husk.says("husk run --disk size=1M", 125, "boot");
}

#[test]
fn a_manifest_runs_with_its_volumes_and_renders_as_a_pod() {
    let husk = with_images();
    husk.run(
        "mkdir -p v/.kernel v/root/disk v/data v/settings; cp $GUEST v/.kernel/guest
         cp base.img v/root/disk/any.raw; cp base.img v/data/disk.img; echo on >v/settings/mode",
    );
    let manifest = "\
apiVersion: kubevirt.io/v1
kind: VirtualMachineInstance
metadata: {name: web}
spec:
  domain:
    memory: {guest: 100M}
    firmware:
      kernelBoot: {kernelArgs: do=shell, container: {image: kernel, kernelPath: /guest}}
    devices:
      autoattachPodInterface: false
      disks:
        - {name: root, serial: first}
        - {name: data, serial: second, disk: {readonly: true}}
  volumes:
    - {name: root, containerDisk: {image: disk}}
    - {name: data, persistentVolumeClaim: {claimName: data}}
    - {name: spare, emptyDisk: {capacity: 2Mi}}
    - {name: settings, configMap: {name: settings}}
    - {name: seed, cloudInitNoCloud: {userData: '#cloud-config'}}
";
    std::fs::write(husk.path("vm.yaml"), manifest).unwrap();
    let seen = guest(
        &husk,
        "vm.yaml --volumes v",
        &[INFO, "block-info:1", "block-info:2", "memory", "devices"],
    );
    assert_eq!(seen[0], "sectors=2048 read-only=false serial=first");
    // A claim is raw, whatever it holds.
    let sectors = std::fs::metadata(husk.path("base.img")).unwrap().len() / 512;
    assert_eq!(
        seen[1],
        format!("sectors={sectors} read-only=true serial=second")
    );
    assert_contains(&seen[2], "sectors=4096 ");
    assert_contains(&seen[3], "-6000000");
    assert_eq!(seen[4].matches("Block").count(), 5);

    husk.says("husk run vm.yaml --volumes nowhere", 125, "nowhere");
    assert_contains(&husk.run("husk render - <vm.yaml"), "kind: 'Pod'");
    husk.says(
        "sed s/serial/serail/ vm.yaml | husk render -",
        1,
        "disks[1].serail",
    );
}

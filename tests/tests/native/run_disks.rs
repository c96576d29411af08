//! The disks of `husk run`: formats, overlays and sizes, judged by `qemu-img`.

use husk_tests::*;
use rustix::process::Signal;

/// Runs the guest's commands with these options, and gives their results.
#[track_caller]
pub fn guest(husk: &Husk, options: &str, commands: &[&str]) -> Vec<String> {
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
    husk.assert_exits(
        &format!("husk run --kernel $GUEST --append do=pvpanic --disk {disk}"),
        125,
        words,
    );
}

const WRITE: &str = "block-write:0:100:300:7";
const SUM: &str = "block-sum:0:0:2048";
pub const INFO: &str = "block-info:0";

pub fn with_images() -> Husk {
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
    husk.run(
        "qemu-img create -q -f qcow2 -b base.raw -F raw short.qcow2 1M
         qemu-img bitmap --add new.qcow2 changes",
    );
    for disk in [
        "base.raw,overlay=short.qcow2",
        "new.qcow2,format=qcow2,write",
    ] {
        refused(&husk, &format!("{disk},size=4G"), "needs `qemu-img resize`");
    }

    let mut holder = husk.spawn("husk run --kernel $GUEST --append do=shell --disk base.raw,write");
    holder.stdout.expect("guest: ready");
    refused(&husk, "base.raw,write,size=4G", "it is in use");
    refused(&husk, "base.raw,write", "base.raw");
}

#[test]
fn a_disk_that_cannot_boot_ends_the_run_with_the_likely_cause() {
    let husk = Husk::new();
    husk.run("echo '#cloud-config' >user-data");
    let (no_loader, uefi) = ("no drive is bootable", "boots only by UEFI");
    let partition = |table, flag| {
        format!("parted -s disk mklabel {table} mkpart primary 1MiB 100% set 1 {flag}")
    };
    let cases = [
        ("true".into(), no_loader),
        ("mkfs.fat disk".into(), no_loader),
        ("mkfs.exfat disk".into(), no_loader),
        ("mke2fs -q disk".into(), no_loader),
        (partition("msdos", "boot off"), no_loader),
        (partition("msdos", "boot on"), no_loader),
        (
            partition("msdos", "boot on; mkfs.fat --offset 2048 disk"),
            no_loader,
        ),
        (partition("gpt", "esp on"), uefi),
        (partition("msdos", "esp on"), uefi),
    ];
    for (format, cause) in cases {
        husk.run(&format!("rm -f disk; truncate -s 8M disk; {format}"));
        let firmware = if cause == uefi { "--firmware bios" } else { "" };
        // The seed disk is a FAT file system, whose first sector only prints an apology.
        for seed in ["", "--user-data user-data"] {
            husk.assert_exits(
                &format!("husk run --disk disk {seed} {firmware}"),
                125,
                cause,
            );
        }
    }
}

#[test]
fn in_a_pod_the_kubelet_can_measure_what_the_guest_writes() {
    let husk = with_images();
    let start = |name: &str| {
        let mut run = husk.spawn(&format!(
            "env KUBERNETES_SERVICE_HOST=pod husk run --name {name} --network none --kernel $GUEST --append do=shell --disk base.raw"
        ));
        run.send("block-write:0:0:2048:7\n");
        assert_eq!(run.stdout.line_after("block-write: "), "ok");
        run
    };
    // The kubelet walks the pod's volumes, as `du` does.
    let mib_used = || husk.run("du -sk scratch | cut -f1").parse::<u32>().unwrap() >> 10;
    let (mut first, mut killed) = (start("first"), start("second"));
    assert_eq!(mib_used(), 2);
    killed.signal(Signal::KILL);
    killed.wait();
    let mut restarted = start("second");
    assert_eq!(mib_used(), 2);
    for run in [&mut first, &mut restarted] {
        run.signal(Signal::QUIT);
        assert_eq!(run.exit_code(), 4);
    }
    husk.assert_nothing_is_left();
}

#[test]
fn many_disks_with_many_queues_fit_under_a_low_soft_descriptor_limit() {
    let husk = with_images();
    let disks = "--disk base.raw,readonly,queues=32 ".repeat(20);
    husk.assert_exits(
        &format!("prlimit --nofile=64:8192 husk run --kernel $GUEST --append do=pvpanic {disks}"),
        3,
        "panic",
    );
}

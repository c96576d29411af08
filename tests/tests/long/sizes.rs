//! Jobs of ten times the usual size. Each prints its times, for a reader to compare, and asserts
//! only what does not depend on the host's speed.

use std::env;
use std::time::Instant;

use husk_tests::*;

use crate::{LINUX, SHELL, with_root};

fn timed<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let (began, result) = (Instant::now(), work());
    eprintln!("{what}: {:.2?}", began.elapsed());
    result
}

/// Starts, saves, clones and moves a VM, which must give the same `answer` each time. Gives the
/// memory that its VMM had taken, in KiB.
fn live_a_life(flags: &str, size: &str, question: &str) -> u64 {
    let husk = Husk::new();
    let line = format!("husk {SHELL} {flags}");
    let (mut first, answer) = timed(&format!("{size}, start"), || {
        let mut run = husk.spawn(&format!("{line} --name first"));
        let answer = run.ask(question);
        (run, answer)
    });
    let memory = ProcessStatus(first.id()).vmm().kib("RssAnon");
    eprintln!("{size}, the VMM's memory: {memory} KiB");
    timed(&format!("{size}, snapshot"), || {
        husk.run("husk snapshot saved")
    });
    timed(&format!("{size}, clone"), || {
        let mut clone = husk.spawn("husk run --name clone --from-snapshot saved");
        assert_eq!(clone.ask(question), answer);
    });
    let mut moved = husk.spawn(&format!("{line} --name moved --incoming unix:socket"));
    moved.stderr.expect("is waiting");
    timed(&format!("{size}, migration"), || {
        husk.run("husk migrate first unix:socket")
    });
    assert_eq!(first.exit_code(), 0);
    assert_eq!(moved.ask(question), answer);
    memory
}

#[test]
fn ten_times_the_vcpus_take_at_most_ten_times_the_memory() {
    let [usual, most] = [26, 254].map(|count| {
        live_a_life(
            &format!("--cpus {count}"),
            &format!("{count} vCPUs"),
            "cpuid:11:1",
        )
    });
    assert!(most <= 10 * usual);
}

#[test]
fn ten_times_the_disks_take_at_most_ten_times_the_memory() {
    let [usual, most] = [10, 100].map(|count| {
        // So many need root ports, which move the PCI configuration window.
        let flags = format!("--max-devices {} --append ecam=0xc0000000", count + 40);
        let flags = flags + &" --disk size=1G".repeat(count);
        let last = format!("block-info:{}", count - 1);
        live_a_life(&flags, &format!("{count} disks"), &last)
    });
    assert!(most <= 10 * usual);
}

#[test]
fn an_image_of_10_gib_is_pulled_in_64_mib_of_memory() {
    for gib in [1, 10] {
        let husk = Husk::new();
        // tar stores each link as a file of its own, and zstd finds that they repeat.
        let mut maker = Process::spawn(&mut husk.command(&format!(
            r#"mkdir files; head -c 1M /dev/urandom >files/1
            for name in $(seq 2 {}); do ln files/1 files/$name; done
            tar -c --hard-dereference files | zstd -o layer
            id=$(zstd -dc layer | openssl dgst -sha256 -r | cut -d' ' -f1)
            jq -n --arg id sha256:$id '{{os: "linux", architecture: "amd64", rootfs: {{type: "layers", diff_ids: [$id]}}}}' >config
            echo '[{{"Config": "config", "Layers": ["layer"]}}]' >manifest.json
            tar -cf image.tar manifest.json config layer"#,
            gib << 10
        )));
        assert_eq!(maker.exit_code(), 0);
        let pull = "prlimit --data=67108864 husk images pull --json docker-archive:image.tar";
        let image = timed(&format!("{gib} GiB, pull"), || husk.json(pull));
        assert!(image["size_bytes"].as_u64().unwrap() >= gib << 30);
        let (disk, last) = (&image["disk"], gib << 10);
        husk.run(&format!(
            "debugfs -R 'cat files/{last}' {disk} | cmp - files/1"
        ));
    }
}

#[test]
fn linux_uses_100_disks() {
    let (husk, disks) = (with_root(), " --disk size=1M".repeat(100));
    let script = "for disk in /dev/vd*; do echo $disk >$disk; done; sync
        echo 1 >/proc/sys/vm/drop_caches; head -qn1 /dev/vd* | sort -u | wc -l";
    let line = format!("husk {LINUX} --cpus 2 {disks} -- sh -ec '{script}'");
    assert_eq!(timed("Linux, 100 disks", || husk.run(&line)), "100");
}

/// Nothing is read until the guest asks, so the size of a folder does not slow a start or a clone.
#[test]
fn linux_and_its_clone_use_a_share_of_a_million_files() {
    let folder = env::var("HUSK_MILLION_FILES").expect("`tools/dev long sizes` makes the files");
    let husk = with_root();
    for (size, shared, inside) in [("1,000", "/1000", ""), ("1,000,000", "", "/1000")] {
        let script = format!("sh -c 'ls /many{inside} | wc -l'");
        let listed = timed(&format!("{size} files, start and list 1,000"), || {
            husk.run(&format!(
                "husk {LINUX} --detach --name first -v '{folder}{shared}:/many:ro' >/dev/null
                 husk exec first -- {script}"
            ))
        });
        let cloned = timed(&format!("{size} files, save, clone and list"), || {
            husk.run(&format!(
                "husk snapshot --stop first saved; husk rm --force first
                 husk run --from-snapshot saved -- {script}"
            ))
        });
        assert_eq!([listed, cloned], ["1000"; 2]);
    }
}

/// virtiofsd has a descriptor open for each file that the guest has cached.
#[test]
fn linux_reads_more_files_of_a_share_than_virtiofsd_can_open_only_if_it_drops_its_cache() {
    let husk = with_root();
    husk.run("for n in 1 2 3; do mkdir -p many/$n; (cd many/$n; seq 1000 | xargs touch); done");
    let script = "if ls -lR /many >/dev/null; then exit 1; fi
        for n in 1 2 3; do echo 2 >/proc/sys/vm/drop_caches; sleep 2; ls -l /many/$n | grep -c ^-; done";
    let output = husk.try_run(&format!(
        "prlimit --nofile=2500 setpriv --bounding-set -sys_resource \
         husk {LINUX} -v many:/many -- sh -ec '{script}'"
    ));
    assert_eq!(output.stdout, "1000\n".repeat(3), "{output:?}");
    assert_contains(&output.stderr, "Too many open files");
}

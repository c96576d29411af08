//! A save reads only the pages in use. These tests check that it misses none.

use std::path::PathBuf;
use std::process::Command;

use husk_tests::*;

use crate::run::{SMALL, with_root};

const CHECKSUMS: &str = "husk exec -- sh -c 'md5sum /tmp/*'";

fn write_random_file(husk: &Husk, name: &str) {
    husk.run("husk probe --ping --wait --timeout 5m");
    husk.run(&format!(
        "husk exec -- sh -c 'head -c 6m /dev/urandom >/tmp/{name}'"
    ));
}

fn start_clone(husk: &Husk) -> Process {
    let clone = husk.spawn("husk run --from-snapshot saved");
    husk.run("husk probe --ping --wait --timeout 5m");
    clone
}

#[test]
fn a_clone_of_a_clone_has_the_pages_that_each_wrote_or_never_touched() {
    let husk = with_root();
    let mut _run = husk.spawn(&format!("{SMALL} --append quiet -m 4G"));
    write_random_file(&husk, "first");
    let mut expected = husk.run(CHECKSUMS);
    for name in ["second", "third"] {
        husk.run("husk snapshot --stop saved");
        _run = start_clone(&husk);
        // The clone does not read the earlier files, so their pages stay in the snapshot's.
        write_random_file(&husk, name);
        expected += &format!(
            "\n{}",
            husk.run(&format!("husk exec -- md5sum /tmp/{name}"))
        );
    }
    husk.run("husk snapshot --stop saved");
    let _clone = start_clone(&husk);
    assert_eq!(husk.run(CHECKSUMS), expected);
}

/// Swap space on a loop device, for as long as this lives.
struct Swap(LoopDevice);

impl Swap {
    fn new(husk: &Husk) -> Self {
        // On tmpfs, a page of a sparse file would be charged to the cgroup that swaps to it, and be
        // swapped out in its turn, to itself.
        husk.run("head -c 256M /dev/zero >swap; mkswap -q swap");
        let swap = Self(LoopDevice::new(&husk.path("swap"), 512));
        husk.run(&format!("swapon {}", swap.0.path));
        swap
    }
}

impl Drop for Swap {
    fn drop(&mut self) {
        let _ = Command::new("swapoff").arg(&self.0.path).status();
    }
}

#[test]
fn pages_in_swap_are_saved_and_swap_that_others_use_costs_nothing() {
    let husk = with_root();
    let (_swap, cgroups) = (Swap::new(&husk), [Cgroup::new(), Cgroup::new()]);
    let reclaim = |cgroup: &Cgroup| {
        let files = cgroup
            .folders
            .iter()
            .map(|folder| folder.join("memory.reclaim"));
        let file = files.into_iter().find(|file: &PathBuf| file.exists());
        // It reports an error for not finding this much.
        let _ = std::fs::write(
            file.expect("this needs the memory controller of cgroup v2"),
            "1G",
        );
    };
    let start = |cgroup: &Cgroup, flags: &str| {
        let line = format!(
            "{}exec {SMALL} --append quiet {flags}",
            cgroup.join_script()
        );
        Process::spawn(&mut husk.command(&line))
    };
    let vmm_in = |cgroup: &Cgroup| {
        let mut processes = cgroup.processes().into_iter().map(ProcessStatus);
        processes
            .find(|process| process.field("Name") == "husk-vmm")
            .unwrap()
    };
    let _ = std::fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory");

    let mut swapped = start(&cgroups[0], "--name swapped -m 128");
    write_random_file(&husk, "file");
    let expected = husk.run(CHECKSUMS);
    husk.run("husk pause");
    reclaim(&cgroups[0]);
    assert!(vmm_in(&cgroups[0]).kib("VmSwap") > 6 << 10);

    let mut resident = start(&cgroups[1], "--name resident -m 8G");
    husk.run(
        "export HUSK_NAME=resident; husk probe --ping --wait --timeout 5m; husk snapshot other",
    );
    // Reading all of 8 GiB would take 16 MiB of page tables.
    assert!(vmm_in(&cgroups[1]).kib("VmPTE") < 8 << 10);
    husk.run("husk stop --force --name resident; husk snapshot --stop --name swapped saved");
    resident.wait();
    swapped.wait();
    let _clone = start_clone(&husk);
    assert_eq!(husk.run(CHECKSUMS), expected);
}

#[test]
fn a_liveness_probe_that_a_pause_cuts_into_passes() {
    let husk = with_root();
    let _run = husk.spawn(&format!("{SMALL} --append quiet"));
    husk.run("husk probe --ping --wait --timeout 5m");
    // It fails once the test lets it, as one would that had run out of time.
    let check = "touch /tmp/began; until [ -e /tmp/go ]; do sleep 0.1; done; false";
    let line = format!("husk probe --pass-if-paused --timeout 5m -- sh -c '{check}'");
    let mut probe = husk.spawn(&line);
    husk.run(
        "husk probe --wait 5m --file /tmp/began; husk pause; husk resume; husk exec touch /tmp/go",
    );
    assert_eq!(probe.exit_code(), 0);
    husk.assert_exits(&line, 1, "exited with status 1");
}

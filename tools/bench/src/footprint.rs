//! What a VM costs while it does nothing.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use husk_tests::{Api, ProcessStatus, json, program, test_guest};

use crate::peer::{Kind, Peer};
use crate::report::Better::Lower;
use crate::running::Running;
use crate::start::{folder_with_disk, idle_guest};
use crate::{Bench, Sample};

const SETTLE: Duration = Duration::from_millis(100);

/// The sum of a field of `smaps` over all mappings but the guest's 128 MiB, in MiB.
fn beside_guest_memory(process: ProcessStatus, field: &str) -> f64 {
    let (mut is_guest, mut total) = (false, 0);
    for line in process.read("smaps").lines() {
        let mut words = line.split_whitespace();
        match (
            words.next(),
            words.next().and_then(|kib| kib.parse::<u64>().ok()),
        ) {
            (Some("Size:"), Some(kib)) => is_guest = (128 << 10..132 << 10).contains(&kib),
            (Some(name), Some(kib)) if name == field && !is_guest => total += kib,
            _ => {}
        }
    }
    total as f64 / 1024.0
}

fn with_idle_vm(peer: &Peer, look: impl Fn(&Running) -> f64) -> Option<Sample> {
    let folder = folder_with_disk();
    let mut vmm = Running::spawn(&mut peer.unless_variant()?.command(&idle_guest(), folder.path()));
    vmm.until("ready");
    sleep(SETTLE);
    Some(Sample(look(&vmm), None))
}

pub fn all(bench: &mut Bench) {
    bench.measure(
        "Resident memory beside guest RAM",
        "MiB",
        Lower,
        1,
        |peer| with_idle_vm(peer, |vmm| beside_guest_memory(vmm.status(), "Rss:")),
    );
    bench.measure(
        "Resident memory of `husk run` and its VMM",
        "MiB",
        Lower,
        1,
        |peer| (peer.kind == Kind::Husk).then(supervised),
    );
    bench.measure("Wake-ups of an idle VMM", "a second", Lower, 1, |peer| {
        with_idle_vm(peer, |vmm| {
            let before = vmm.own_wake_ups();
            sleep(Duration::from_secs(1));
            (vmm.own_wake_ups() - before) as f64
        })
    });
    for count in [10, 100] {
        bench.measure(
            &format!("Start of the last of {count} VMs at once"),
            "ms",
            Lower,
            1,
            |peer| crowd(peer, count).map(|(time, _)| Sample(time, None)),
        );
        bench.measure(
            &format!("Proportional memory of each of {count} VMs"),
            "MiB",
            Lower,
            1,
            |peer| crowd(peer, count).map(|(_, memory)| Sample(memory, None)),
        );
    }
}

fn supervised() -> Sample {
    let folder = folder_with_disk();
    let mut command = Command::new(program("husk"));
    command.current_dir(folder.path()).args([
        "run",
        "--name",
        &format!("bench-{}", std::process::id()),
    ]);
    command
        .args([
            "--memory",
            "128M",
            "--grace-period",
            "0",
            "--append",
            "do=spin",
            "--kernel",
        ])
        .arg(test_guest());
    let mut run = Running::spawn(&mut command);
    run.until("ready");
    sleep(SETTLE);
    let processes = run
        .status()
        .children()
        .into_iter()
        .map(ProcessStatus)
        .chain([run.status()]);
    let memory = processes
        .map(|process| beside_guest_memory(process, "Rss:"))
        .sum();
    run.status().signal(rustix::process::Signal::TERM);
    husk_tests::wait_until("husk run to end", || !run.status().is_alive());
    Sample(memory, None)
}

/// The last VM's start time, and the mean memory. Each is paused once it runs, as this guest spins.
fn crowd(peer: &Peer, count: usize) -> Option<(f64, f64)> {
    (peer.kind == Kind::Husk).then_some(())?;
    let mut time = 0.0;
    let start = |_| {
        let folder = folder_with_disk();
        let mut vmm = Running::spawn(&mut peer.command(&idle_guest(), folder.path()));
        time = vmm.milliseconds_until("gu");
        Api {
            socket: folder.path().join("api.sock"),
        }
        .patch("/vm", json!({"state": "Paused"}));
        (vmm, folder)
    };
    let vms: Vec<_> = (0..count).map(start).collect();
    let memory: f64 = vms
        .iter()
        .map(|(vmm, _)| beside_guest_memory(vmm.status(), "Pss:"))
        .sum();
    // Closing a VM takes the kernel a while, so all are told at once.
    vms.iter()
        .for_each(|(vmm, _)| vmm.status().signal(rustix::process::Signal::KILL));
    Some((time, memory / count as f64))
}

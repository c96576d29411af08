//! What a VM costs while it does nothing.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use husk_tests::{Cgroup, ProcessStatus, TempDir};
use rustix::process::Signal;

use crate::peer::{Peer, PeerKind};
use crate::process::VmmProcess;
use crate::report::Direction::LowerIsBetter;
use crate::start::{FIRST_OUTPUT, folder_with_disk, husk_run, idle_guest};
use crate::{Bench, Sample};

const SETTLE: Duration = Duration::from_millis(100);
const CHARGED_VMS: usize = 20;

pub fn all(bench: &mut Bench) {
    let name = "Memory charged for one more VM";
    bench.measure(name, "MiB", LowerIsBetter, 1, |peer| {
        let peer = peer.unless_io_uring()?;
        Some(charged(|folder| peer.command(&idle_guest(), folder)))
    });
    let name = "Memory charged for one more `husk run`";
    bench.measure(name, "MiB", LowerIsBetter, 1, |peer| {
        (peer.kind == PeerKind::Husk).then(|| charged(husk_run))
    });
    let name = "Wake-ups of an idle VMM";
    bench.measure(name, "a second", LowerIsBetter, 1, |peer| {
        peer.unless_io_uring().map(wake_ups)
    });
    let name = "Start of the last of 100 VMs at once";
    bench.measure(name, "ms", LowerIsBetter, 1, |peer| {
        (peer.kind == PeerKind::Husk).then(|| last_of_many(peer))
    });
}

/// VMs that have started, and are then held by SIGSTOP, since this guest spins.
#[derive(Default)]
struct StoppedVms(Vec<(VmmProcess, TempDir)>);

impl StoppedVms {
    /// Gives the time that it took to start.
    fn add(&mut self, command: impl Fn(&Path) -> Command, settle: Duration) -> f64 {
        let folder = folder_with_disk();
        let mut vmm = VmmProcess::spawn(&mut command(folder.path()));
        let time = vmm.milliseconds_to_output(FIRST_OUTPUT);
        sleep(settle);
        signal_with_children(&vmm, Signal::STOP);
        self.0.push((vmm, folder));
        time
    }
}

impl Drop for StoppedVms {
    /// Closing a VM takes the kernel a while, so all are told at once.
    fn drop(&mut self) {
        (self.0.iter()).for_each(|(vmm, _)| signal_with_children(vmm, Signal::KILL));
    }
}

fn signal_with_children(process: &VmmProcess, signal: Signal) {
    let children = process.status().children().into_iter().map(ProcessStatus);
    children
        .chain([process.status()])
        .for_each(|it| it.signal(signal));
}

/// How much a cgroup's memory grows with each VM after its first, the kernel's own included.
fn charged(command: impl Fn(&Path) -> Command) -> Sample {
    let cgroup = Cgroup::new();
    let in_cgroup = |folder: &Path| {
        let (inner, mut shell) = (command(folder), Command::new("sh"));
        shell
            .current_dir(folder)
            .arg("-ec")
            .arg(cgroup.join_script() + "exec \"$0\" \"$@\"");
        shell.arg(inner.get_program()).args(inner.get_args());
        shell
    };
    let usage = || {
        let names = ["memory.current", "memory.usage_in_bytes"];
        let mut files = (cgroup.folders.iter()).flat_map(|folder| names.map(|it| folder.join(it)));
        let text = files.find_map(|file| fs::read_to_string(file).ok());
        let bytes: f64 = text
            .expect("the memory controller is on")
            .trim()
            .parse()
            .unwrap();
        bytes / f64::from(1 << 20)
    };
    let mut vms = StoppedVms::default();
    vms.add(in_cgroup, SETTLE);
    let before = usage();
    for _ in 0..CHARGED_VMS {
        vms.add(in_cgroup, SETTLE);
    }
    Sample((usage() - before) / CHARGED_VMS as f64, None)
}

fn wake_ups(peer: &Peer) -> Sample {
    let folder = folder_with_disk();
    let mut vmm = VmmProcess::spawn(&mut peer.command(&idle_guest(), folder.path()));
    vmm.wait_for_output("ready");
    sleep(SETTLE);
    let before = vmm.vmm_wake_ups();
    sleep(Duration::from_secs(1));
    Sample((vmm.vmm_wake_ups() - before) as f64, None)
}

fn last_of_many(peer: &Peer) -> Sample {
    let mut vms = StoppedVms::default();
    let mut add = || vms.add(|folder| peer.command(&idle_guest(), folder), Duration::ZERO);
    (1..100).for_each(|_| _ = add());
    Sample(add(), None)
}

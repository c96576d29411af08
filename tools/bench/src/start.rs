//! From a process's start to its guest's first output.

use std::fs;
use std::os::unix::fs::chown;
use std::path::Path;
use std::process::Command;

use client::Client;
use husk_tests::{Api, JAIL_USER, TempDir, json, program, scratch, test_guest};

use crate::peer::{GuestConfig, Peer};
use crate::process::VmmProcess;
use crate::report::Direction::LowerIsBetter;
use crate::report::Row;
use crate::{Bench, Sample};

/// The bare-metal guest's first two bytes. One alone could be a VMM's own.
pub const FIRST_OUTPUT: &str = "gu";

/// A folder with a small disk in it, named `disk`.
pub fn folder_with_disk() -> TempDir {
    let folder = scratch();
    fs::write(folder.path().join("disk"), vec![0; 1 << 20]).unwrap();
    folder
}

pub fn idle_guest() -> GuestConfig {
    GuestConfig::bare_metal("spin").with_disk(Path::new("disk"))
}

pub fn all(bench: &mut Bench) {
    bench.measure("Start to first output", "ms", LowerIsBetter, 5, |peer| {
        peer.unless_io_uring().map(plain)
    });
    let (row, husk) = (
        Row::new("`husk run` to first output", "ms", LowerIsBetter),
        bench.husk(),
    );
    bench.compare(row, 5, by_husk_run, ("`husk-vmm` alone", || plain(&husk)));
    bench.measure("Start through the jailer", "ms", LowerIsBetter, 5, jailed);
    for memory_mib in [128, 4096] {
        let name = format!("Start from a snapshot of {memory_mib} MiB");
        let peers = bench
            .peers
            .iter()
            .filter_map(Peer::if_firecracker_api)
            .filter(|_| bench.wants(&name));
        let snapshots: Vec<_> = peers
            .map(|peer| (peer.kind, snapshot(peer, memory_mib)))
            .collect();
        bench.measure(&name, "ms", LowerIsBetter, 5, |peer| {
            snapshots
                .iter()
                .find(|(kind, _)| *kind == peer.kind)
                .map(|(_, folder)| restore(peer, folder.path()))
        });
    }
}

/// `husk run` on the VM of [`idle_guest`], under a name of its own.
pub fn husk_run(folder: &Path) -> Command {
    let mut command = Command::new(program("husk"));
    command.current_dir(folder);
    command
        .args(["run", "--quiet", "--name"])
        .arg(folder.file_name().unwrap());
    command.args(["--memory", "128M", "--grace-period", "0", "--disk", "disk"]);
    command
        .args(["--append", "do=spin", "--kernel"])
        .arg(test_guest());
    command
}

fn plain(peer: &Peer) -> Sample {
    let folder = folder_with_disk();
    let mut vmm = VmmProcess::spawn(&mut peer.command(&idle_guest(), folder.path()));
    Sample(vmm.milliseconds_to_output(FIRST_OUTPUT), None)
}

fn by_husk_run() -> Sample {
    let folder = folder_with_disk();
    let mut run = VmmProcess::spawn(&mut husk_run(folder.path()));
    Sample(run.milliseconds_to_output(FIRST_OUTPUT), None)
}

fn jailed(peer: &Peer) -> Option<Sample> {
    let (base, user) = (scratch(), JAIL_USER.to_string());
    let mut command = Command::new(peer.unless_io_uring()?.jailer.as_ref()?);
    let root = base
        .path()
        .join(peer.program.file_name()?)
        .join("bench/root");
    fs::create_dir_all(&root).unwrap();
    fs::copy(test_guest(), root.join("kernel")).unwrap();
    fs::write(root.join("disk"), vec![0; 1 << 20]).unwrap();
    chown(root.join("disk"), Some(JAIL_USER), Some(JAIL_USER)).unwrap();
    let flags = peer.firecracker_flags(
        &GuestConfig {
            kernel: "kernel".into(),
            ..idle_guest()
        },
        &root,
    );
    command
        .args([
            "--id",
            "bench",
            "--uid",
            &user,
            "--gid",
            &user,
            "--exec-file",
        ])
        .arg(&peer.program);
    command
        .arg("--chroot-base-dir")
        .arg(base.path())
        .arg("--")
        .args(flags);
    let mut vmm = VmmProcess::spawn(&mut command);
    let time = vmm.milliseconds_to_output(FIRST_OUTPUT);
    vmm.status()
        .children()
        .into_iter()
        .for_each(|child| husk_tests::ProcessStatus(child).signal(rustix::process::Signal::KILL));
    Some(Sample(time, None))
}

/// Makes a snapshot of a guest that prints zeroes without end.
fn snapshot(peer: &Peer, memory_mib: u64) -> TempDir {
    let folder = folder_with_disk();
    let guest = GuestConfig {
        memory_mib,
        ..GuestConfig::bare_metal("serial-flood:1000000").with_disk(Path::new("disk"))
    };
    let mut vmm = VmmProcess::spawn(&mut peer.command(&guest, folder.path()));
    vmm.wait_for_output("ready\n00");
    let api = Api {
        socket: folder.path().join("api.sock"),
    };
    api.patch("/vm", json!({"state": "Paused"}));
    api.put(
        "/snapshot/create",
        json!({"snapshot_path": "state", "mem_file_path": "memory"}),
    );
    folder
}

fn restore(peer: &Peer, folder: &Path) -> Sample {
    let socket = folder.join("api.sock");
    let _ = fs::remove_file(&socket);
    let backend = json!({"backend_type": "File", "backend_path": "memory"});
    let body = json!({"snapshot_path": "state", "mem_backend": backend, "resume_vm": true});
    let client = Client::new(socket);
    let request = client.request("PUT", "/snapshot/load").json(&body).unwrap();
    let mut command = Command::new(&peer.program);
    command.current_dir(folder).args(peer.api_flags());
    let mut vmm = VmmProcess::spawn(&mut command);
    // The guest's output may come before the answer, so the answer is not waited for.
    let _pending = loop {
        match request.start() {
            Ok(pending) => break pending,
            Err(error) => assert!(
                vmm.started.elapsed() < husk_tests::wait_timeout(),
                "no API: {error}"
            ),
        }
        std::thread::yield_now();
    };
    Sample(vmm.milliseconds_to_output("00"), None)
}

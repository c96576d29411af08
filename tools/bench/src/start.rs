//! From a process's start to its guest's first output.

use std::fs;
use std::io::Write;
use std::os::unix::fs::chown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use husk_tests::{Api, JAIL_USER, TempDir, fixture, json, scratch, test_guest};

use crate::peer::{Guest, Peer};
use crate::report::Better::Lower;
use crate::running::Running;
use crate::{Bench, Sample};

/// The bare-metal guest's first two bytes. One alone could be a VMM's own.
const FIRST_OUTPUT: &str = "gu";
const INIT_OUTPUT: &str = "INIT";

/// A folder with a small disk in it, named `disk`.
pub fn folder_with_disk() -> TempDir {
    let folder = scratch();
    fs::write(folder.path().join("disk"), vec![0; 1 << 20]).unwrap();
    folder
}

pub fn idle_guest() -> Guest {
    Guest::bare("spin").with_disk(Path::new("disk"))
}

pub fn all(bench: &mut Bench) {
    bench.measure("Start to first output", "ms", Lower, 5, |peer| {
        let folder = folder_with_disk();
        let mut command = peer.unless_variant()?.command(&idle_guest(), folder.path());
        Some(Sample(
            Running::spawn(&mut command).milliseconds_until(FIRST_OUTPUT),
            None,
        ))
    });
    bench.measure("Start through the jailer", "ms", Lower, 5, jailed);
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
        bench.measure(&name, "ms", Lower, 5, |peer| {
            snapshots
                .iter()
                .find(|(kind, _)| *kind == peer.kind)
                .map(|(_, folder)| restore(peer, folder.path()))
        });
    }
}

pub fn linux(bench: &mut Bench) {
    bench.measure("Linux to init", "ms", Lower, 2, |peer| {
        let folder = scratch();
        fs::copy(fixture("busybox/root.ext4"), folder.path().join("disk")).unwrap();
        let tuning = "i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce";
        // Linux hands init the words that it does not know.
        let init = format!("init=/bin/echo {INIT_OUTPUT}");
        let command_line = format!("console=ttyS0 quiet root=/dev/vda ro {tuning} {init}");
        let guest = Guest {
            kernel: fixture("small-kernel/vmlinux"),
            command_line,
            ..idle_guest()
        };
        let mut command = peer.unless_variant()?.command(&guest, folder.path());
        Some(Sample(
            Running::spawn(&mut command).milliseconds_until(INIT_OUTPUT),
            None,
        ))
    });
}

fn jailed(peer: &Peer) -> Option<Sample> {
    let (base, user) = (scratch(), JAIL_USER.to_string());
    let mut command = Command::new(peer.unless_variant()?.jailer.as_ref()?);
    let root = base
        .path()
        .join(peer.program.file_name()?)
        .join("bench/root");
    fs::create_dir_all(&root).unwrap();
    fs::copy(test_guest(), root.join("kernel")).unwrap();
    fs::write(root.join("disk"), vec![0; 1 << 20]).unwrap();
    chown(root.join("disk"), Some(JAIL_USER), Some(JAIL_USER)).unwrap();
    let flags = peer.firecracker_flags(
        &Guest {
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
    let mut vmm = Running::spawn(&mut command);
    let time = vmm.milliseconds_until(FIRST_OUTPUT);
    vmm.status()
        .children()
        .into_iter()
        .for_each(|child| husk_tests::ProcessStatus(child).signal(rustix::process::Signal::KILL));
    Some(Sample(time, None))
}

/// Of a guest that prints zeroes without end.
fn snapshot(peer: &Peer, memory_mib: u64) -> TempDir {
    let folder = folder_with_disk();
    let guest = Guest {
        memory_mib,
        ..Guest::bare("serial-flood:1000000").with_disk(Path::new("disk"))
    };
    let mut vmm = Running::spawn(&mut peer.command(&guest, folder.path()));
    vmm.until("ready\n00");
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
    let body =
        json!({"snapshot_path": "state", "mem_backend": backend, "resume_vm": true}).to_string();
    let request = format!(
        "PUT /snapshot/load HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let mut command = Command::new(&peer.program);
    command.current_dir(folder).args(peer.api_flags());
    let mut vmm = Running::spawn(&mut command);
    let mut client = loop {
        match UnixStream::connect(&socket) {
            Ok(client) => break client,
            Err(error) => assert!(
                vmm.began.elapsed() < husk_tests::patience(),
                "no API: {error}"
            ),
        }
        std::thread::yield_now();
    };
    client.write_all(request.as_bytes()).unwrap();
    Sample(vmm.milliseconds_until("00"), None)
}

//! Live migration from one VMM to another, through a Unix socket.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use client::Client;
use husk_tests::{Value, json, scratch, wait_for, wait_timeout, wait_until};

use crate::peer::{GuestConfig, Peer, PeerKind};
use crate::process::VmmProcess;
use crate::report::Direction::LowerIsBetter;
use crate::report::Row;
use crate::{Bench, Sample};

/// How long the guest is watched on the target, in case it stalls once more.
const AFTERMATH: Duration = Duration::from_millis(100);

pub fn all(bench: &mut Bench) {
    // Cloud Hypervisor cannot migrate on PVM, which has no nested state for it to save.
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap();
    let has_standard_kvm = cpu
        .split_whitespace()
        .any(|flag| ["vmx", "svm"].contains(&flag));
    for (workload, rewritten_mib) in [("idle", 0), ("rewriting 64 MiB", 64)] {
        for gib in [1, 16] {
            let guest = GuestConfig {
                memory_mib: gib << 10,
                ..GuestConfig::bare_metal(&format!("rewrite:{rewritten_mib}"))
            };
            let rows = ["downtime", "time"].map(|measure| {
                let name = format!("Migration {measure}, {gib} GiB, {workload}");
                Row::new(&name, "ms", LowerIsBetter)
            });
            bench.measure_together(rows, 1, |peer| match peer.kind {
                PeerKind::Firecracker { .. } => None,
                PeerKind::CloudHypervisor if !has_standard_kvm => None,
                _ => Some(migrate(peer, &guest)),
            });
        }
    }
}

/// The longest gap in the guest's output, and the time until its first output on the target.
fn migrate(peer: &Peer, guest: &GuestConfig) -> [Sample; 2] {
    let (here, there) = (scratch(), scratch());
    let (here, there) = (here.path(), there.path());
    let link = there.join("link");
    let mut source = VmmProcess::spawn(&mut source_command(peer, guest, here));
    source.wait_for_output("rewrite: go");
    let before = source.time_output();
    let mut target = start_target(peer, guest, there, &link);
    let after = target.time_output();
    wait_until("the target's socket", || link.exists());

    let began = send(peer, here, &link);
    let arrived = after
        .recv_timeout(wait_timeout())
        .expect("the guest arrives");
    thread::sleep(AFTERMATH);
    let mut times = Vec::from_iter(before.try_iter().chain(after.try_iter()));
    times.retain(|time| *time > began);
    times.extend([began, arrived]);
    times.sort();
    let downtime = times
        .windows(2)
        .map(|pair| pair[1] - pair[0])
        .max()
        .unwrap();
    [downtime, arrived - began].map(|time| Sample(time.as_secs_f64() * 1e3, None))
}

fn source_command(peer: &Peer, guest: &GuestConfig, folder: &Path) -> Command {
    let mut command = peer.command(guest, folder);
    match peer.kind {
        PeerKind::Qemu => command.args(["-qmp", "unix:api.sock,server,nowait"]),
        PeerKind::CloudHypervisor => command.args(["--api-socket", "api.sock"]),
        _ => &mut command,
    };
    command
}

fn start_target(peer: &Peer, guest: &GuestConfig, folder: &Path, link: &Path) -> VmmProcess {
    let (url, socket) = (format!("unix:{}", link.display()), folder.join("api.sock"));
    let spawn = |flags: &[&str]| {
        let target = VmmProcess::spawn(Command::new(&peer.program).current_dir(folder).args(flags));
        connect(&socket);
        (target, Client::new(&socket))
    };
    match peer.kind {
        PeerKind::Qemu => VmmProcess::spawn(peer.command(guest, folder).args(["-incoming", &url])),
        PeerKind::CloudHypervisor => {
            let (target, api) = spawn(&["--api-socket", "api.sock"]);
            // It answers only at the end.
            let body = json!({"receiver_url": url});
            thread::spawn(move || api.put("/api/v1/vm.receive-migration", &body).map(drop));
            target
        }
        _ => {
            let (target, api) = spawn(peer.api_flags());
            api.put("/vm/config", &peer.firecracker_config(guest))
                .unwrap();
            api.put("/migration/receive", &json!({"connection": link}))
                .unwrap();
            target
        }
    }
}

/// Starts the migration, and tells when.
fn send(peer: &Peer, folder: &Path, link: &Path) -> Instant {
    let (url, socket) = (format!("unix:{}", link.display()), folder.join("api.sock"));
    let (route, body) = match peer.kind {
        PeerKind::Qemu => {
            let mut monitor = BufReader::new(connect(&socket));
            qmp(&mut monitor, "qmp_capabilities", json!({}));
            // By default it sends at most 128 MiB a second, and never slows the guest down.
            qmp(
                &mut monitor,
                "migrate-set-parameters",
                json!({"max-bandwidth": 1_u64 << 40}),
            );
            let converge = json!([{"capability": "auto-converge", "state": true}]);
            qmp(
                &mut monitor,
                "migrate-set-capabilities",
                json!({"capabilities": converge}),
            );
            let began = Instant::now();
            qmp(&mut monitor, "migrate", json!({"uri": url}));
            return began;
        }
        PeerKind::CloudHypervisor => ("/api/v1/vm.send-migration", json!({"destination_url": url})),
        _ => ("/migration/send", json!({"connection": link})),
    };
    let began = Instant::now();
    Client::new(socket).put(route, &body).unwrap();
    began
}

fn connect(socket: &Path) -> UnixStream {
    wait_for("the VMM's socket", || UnixStream::connect(socket).ok())
}

/// Has QEMU execute one command of its machine protocol.
fn qmp(monitor: &mut BufReader<UnixStream>, command: &str, arguments: Value) {
    let request = json!({"execute": command, "arguments": arguments});
    writeln!(monitor.get_mut(), "{request}").unwrap();
    let mut messages = monitor
        .lines()
        .map(|line| line.unwrap().parse::<Value>().unwrap());
    let answer = messages.find(|it| it.get("return").or(it.get("error")).is_some());
    assert_eq!(
        answer.expect("QEMU answers").get("error"),
        None,
        "{command}"
    );
}

//! What a save does to the VM and the host while it runs, and when it is cut short.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::thread;
use std::time::Duration;

use husk_tests::*;
use rustix::process::Signal;

use crate::churn::{await_full_check, await_rounds, rounds, run_churn};
use crate::clones::SUM;

const RUN: &str = "husk run --kernel $GUEST --append do=shell";

pub fn api_of(husk: &Husk, name: &str) -> Api {
    Api {
        socket: husk.path(&format!("run/{name}/api.sock")),
    }
}

pub fn vmm_of(husk: &Husk, name: &str) -> ProcessStatus {
    let peer = rustix::net::sockopt::socket_peercred(api_of(husk, name).connect()).unwrap();
    // The socket was made by `husk run`, and the VMM is the descendant that has it too.
    ProcessStatus(peer.pid.as_raw_pid() as u32).vmm()
}

/// A number from a file of `/proc/PID` that has a `name: number` on each line.
fn counter(process: ProcessStatus, file: &str, name: &str) -> u64 {
    let text = process.read(file);
    let line = text.lines().find_map(|line| line.strip_prefix(name));
    let number = line.and_then(|rest| rest[1..].split_whitespace().next());
    number.unwrap().parse().unwrap()
}

/// A VM whose disk takes a while to copy.
fn vm_with_a_large_disk(husk: &Husk) -> Process {
    husk.run("yes | head -c 256M >disk.raw");
    let mut run = husk.spawn(&format!("{RUN} -m 64 --name vm --disk disk.raw,write"));
    run.ask(SUM);
    run
}

/// Starts `husk snapshot`, and stops that process while the VMM copies the disk for it. The VMM
/// then finishes, and keeps the VM paused.
fn snapshot_stopped_in_the_disk_copy(husk: &Husk, folder: &str) -> Process {
    let (snapshot, api) = (
        husk.spawn(&format!("husk snapshot {folder}")),
        api_of(husk, "vm"),
    );
    let is_paused = || api.get("/")["state"] == "Paused";
    wait_until("the copy of the disk", || {
        snapshot.signal(Signal::CONT);
        thread::sleep(Duration::from_millis(1));
        snapshot.signal(Signal::STOP);
        api.get("/jobs") != json!([]) || is_paused()
    });
    wait_until("the end of the copy", || {
        is_paused() && api.get("/jobs") == json!([])
    });
    snapshot
}

#[test]
fn a_guest_runs_on_while_it_is_saved_and_its_clones_disks_fit_their_memory() {
    let husk = Husk::new();
    husk.run("truncate -s 1M base.raw disk.raw; yes | head -c 128M >>disk.raw");
    let mut run = husk.spawn(&format!("{} -d base.raw -d disk.raw,write", run_churn(2)));
    await_rounds(&run, 1);
    let mut snapshot = husk.spawn("husk snapshot --stop saved");
    let api = api_of(&husk, "base");
    wait_until("the copy", || {
        api.get("/jobs")[0]["done_bytes"].as_u64() > Some(0)
    });
    let in_the_copy = *rounds(&run).last().unwrap();
    assert_eq!(snapshot.exit_code(), 0);
    // The second time it is a clone that is saved, so its overlays are merged.
    for _ in 0..2 {
        run = husk.spawn("husk run --from-snapshot saved");
        await_full_check(&run);
        assert!(rounds(&run)[0] > in_the_copy + 2);
        husk.run("husk snapshot saved; husk stop --force");
    }
}

#[test]
fn nobody_else_can_run_the_vm_while_its_disk_is_copied() {
    let husk = Husk::new();
    let mut run = vm_with_a_large_disk(&husk);
    let sum = run.ask(SUM);
    let mut snapshot = snapshot_stopped_in_the_disk_copy(&husk, "saved");
    run.send("block-write:0:500000:8:7\n");
    husk.assert_exits("husk pause", 1, "held for a snapshot");
    husk.assert_exits("husk resume", 1, "held for a snapshot");
    husk.assert_exits("husk snapshot other", 1, "held for a snapshot");
    let api = api_of(&husk, "vm");
    let refusal = api.request("PUT", "/actions", json!({"action_type": "Reset"}));
    assert_eq!(refusal.json()["kind"], "busy");
    assert_eq!(api.get("/vm/hold")["reason"], "a snapshot");
    assert_eq!(api.get("/health")["healthy"], true);

    snapshot.signal(Signal::CONT);
    assert_eq!(snapshot.exit_code(), 0);
    run.stdout.expect("block-write: ");
    let late = "block-sum:0:500000:8";
    let mut clone = husk.spawn("husk run --from-snapshot saved");
    assert_eq!(clone.ask(SUM), sum);
    assert_ne!(clone.ask(late), run.ask(late));
}

#[test]
fn a_vm_that_is_stopped_during_the_disk_copy_is_not_reported_as_saved() {
    let husk = Husk::new();
    let mut run = vm_with_a_large_disk(&husk);
    let mut snapshot = snapshot_stopped_in_the_disk_copy(&husk, "saved");
    run.send("block-write:0:500000:8:7\n");
    husk.assert_exits("husk stop --grace-period 1", 0, "stopped by force");
    assert!(!run.stdout.finish().contains("block-write: "));
    snapshot.signal(Signal::CONT);
    assert_eq!(snapshot.exit_code(), 1);
    snapshot.stderr.expect("the VM was stopped meanwhile");
    assert_eq!(husk.run("ls -A"), "disk.raw\nrun\nscratch");
}

#[test]
fn a_snapshot_that_is_killed_or_interrupted_leaves_the_vm_running_and_no_file() {
    let husk = Husk::new();
    let mut run = vm_with_a_large_disk(&husk);
    for signal in [Signal::KILL, Signal::INT] {
        let mut snapshot = snapshot_stopped_in_the_disk_copy(&husk, "out/saved");
        snapshot.signal(signal);
        snapshot.signal(Signal::CONT);
        assert!(!snapshot.wait().success());
        assert_eq!(husk.run("ls -A out"), "");
        run.ask(SUM);
    }
    // A VM that was paused before stays so.
    husk.run("husk pause; husk snapshot out/saved");
    assert_eq!(api_of(&husk, "vm").get("/")["state"], "Paused");
}

#[test]
fn the_vmm_keeps_no_file_of_a_save_whether_it_succeeds_or_fails() {
    let husk = Husk::new();
    let mut run = husk.spawn(&format!("{RUN} -m 64 --disk size=1M"));
    run.ask(SUM);
    let vmm = vmm_of(&husk, "vm");
    let script = "mount -t tmpfs -o size=32M none small; used() { df --output=used small | tail -1; }
        husk snapshot small/saved; first=$(used)
        for round in 1 2 3 4 5 6 7 8 9 10; do husk snapshot small/saved; done; [ $(used) -lt $((first * 3 / 2)) ]
        cat /dev/zero >small/filler || true; truncate -s -16K small/filler; full=$(used)
        if husk snapshot small/saved; then exit 1; fi; [ $(used) = $full ]";
    husk.assert_exits(
        &format!("mkdir small; unshare --mount sh -ec '{script}'"),
        0,
        "No space left",
    );
    let open = husk.run(&format!("ls -l /proc/{}/fd", vmm.0));
    let scratch = husk.path("scratch").display().to_string();
    assert!(
        open.lines()
            .all(|line| !line.contains("/#") || line.contains(&scratch)),
        "{open}"
    );
}

#[test]
fn forty_generations_of_clones_stay_small_and_keep_every_write() {
    let husk = Husk::new();
    husk.run("seq 300000 | head -c 1M >base.raw");
    let mut run = husk.spawn(&format!("{RUN} -m 16 --disk base.raw --disk size=1M"));
    let sums = |run: &mut Process| [SUM, "block-sum:1:0:2048"].map(|sum| run.ask(sum));
    for generation in 0..40 {
        for disk in 0..2 {
            let sector = generation * 50;
            run.ask(&format!("block-write:{disk}:{sector}:60:{generation}"));
        }
        let saved = sums(&mut run);
        husk.run("husk snapshot --stop saved");
        run = husk.spawn("husk run --from-snapshot saved");
        assert_eq!(sums(&mut run), saved, "generation {generation}");
    }
    assert_eq!(husk.run("ls saved | grep -c file-"), "3");
    let kib: u32 = husk
        .run("du -ck saved/file-* | tail -1 | cut -f1")
        .parse()
        .unwrap();
    assert!(kib < 3 << 10, "the disks take {kib} KiB");
}

#[test]
fn a_save_touches_only_the_pages_in_use_also_in_a_clone_on_a_full_tmpfs() {
    let husk = Husk::new();
    let mut run = husk.spawn(&format!("{RUN} -m 8G --name first --disk size=1M"));
    run.ask("block-write:0:0:64:1");
    let sum = run.ask(SUM);
    let assert_small = |name: &str| {
        let vmm = vmm_of(&husk, name);
        // Reading all of 8 GiB would take 16 MiB of page tables, even if every page were zero.
        assert!(counter(vmm, "status", "VmPTE") < 2 << 10, "{name}");
        assert!(counter(vmm, "status", "VmHWM") < 256 << 10, "{name}");
    };
    husk.run("husk snapshot saved");
    assert_small("first");

    let script = "mount -t tmpfs -o size=16M none small; cp -r saved small
        cat /dev/zero >small/filler || true; exec husk run --name clone --from-snapshot small/saved";
    husk.run("mkdir small");
    let mut clone = husk.spawn(&format!("unshare --mount sh -ec '{script}'"));
    assert_eq!(clone.ask(SUM), sum);
    clone.ask("block-write:0:100:64:2");
    let sum = clone.ask(SUM);
    husk.run("husk snapshot --name clone second");
    assert_small("clone");
    assert_eq!(husk.spawn("husk run --from-snapshot second").ask(SUM), sum);
}

#[test]
fn a_save_shows_its_progress_and_can_be_cancelled_while_the_vmm_answers() {
    let mut vmm = Vmm::spawn();
    vmm.api.put(
        "/machine-config",
        json!({"vcpu_count": 1, "mem_size_mib": 8192}),
    );
    vmm.boot_guest("shell");
    vmm.process.stdout.expect("guest: ready");
    vmm.api.patch("/vm", json!({"state": "Paused"}));
    vmm.write("memory", b"");
    // Without dirty page tracking, a diff writes every page.
    let request =
        json!({"snapshot_path": "state", "mem_file_path": "memory", "snapshot_type": "Diff"});
    thread::scope(|scope| {
        let save = scope.spawn(|| vmm.api.request("PUT", "/snapshot/create", request));
        let job = wait_for("progress", || {
            let job = vmm.api.get("/jobs")[0].clone();
            (job["done_bytes"].as_u64()? > 0).then_some(job)
        });
        assert_eq!(
            (&job["kind"], &job["total_bytes"]),
            (&json!("snapshot"), &json!(8u64 << 30))
        );
        // A command that would change the VM waits for the job.
        let resume = scope.spawn(|| vmm.api.patch("/vm", json!({"state": "Resumed"})));
        assert_eq!(vmm.api.get("/health")["healthy"], true);
        assert_eq!(vmm.api.get("/")["state"], "Paused");
        let cancel = vmm
            .api
            .request("DELETE", &format!("/jobs/{}", job["job_id"]), Value::Null);
        assert_eq!(cancel.status, 204);
        assert_eq!(save.join().unwrap().json()["kind"], "cancelled");
        resume.join().unwrap();
    });
    assert_eq!(vmm.api.get("/jobs"), json!([]));
    assert_eq!(fs::metadata(vmm.path("memory")).unwrap().blocks(), 0);
    assert!(!vmm.path("state").exists() && !vmm.path("state.partial").exists());
    vmm.process.send("date\n");
    vmm.result("date");
}

#[test]
fn the_end_of_a_hold_or_of_the_vm_cancels_a_save_and_leaves_no_file() {
    let mut vmm = Vmm::spawn();
    vmm.api.put(
        "/machine-config",
        json!({"vcpu_count": 1, "mem_size_mib": 8192}),
    );
    vmm.boot_guest("shell");
    vmm.process.stdout.expect("guest: ready");
    let api = client::Client::new(&vmm.api.socket);
    let begin_save = |api: &client::Client| {
        let body =
            json!({"snapshot_path": "state", "mem_file_path": "memory", "snapshot_type": "Diff"});
        let save = api
            .request("PUT", "/snapshot/create")
            .json(&body)
            .unwrap()
            .start()
            .unwrap();
        wait_until("the job", || vmm.api.get("/jobs") != json!([]));
        move || {
            save.wait()
                .unwrap()
                .error_for_status()
                .err()
                .unwrap()
                .kind()
        }
    };
    let hold = api.hold("a test").unwrap();
    let refusal = begin_save(hold.client());
    drop(hold);
    assert_eq!(refusal(), Some(spec::ErrorKind::Cancelled));
    wait_until("the VM to run", || vmm.api.get("/")["state"] == "Running");

    vmm.api.patch("/vm", json!({"state": "Paused"}));
    let refusal = begin_save(&api);
    vmm.api.action("PowerOff");
    assert_eq!(refusal(), Some(spec::ErrorKind::Cancelled));
    assert_eq!(vmm.process.exit_code(), 4);
    assert_eq!(fs::read_dir(&vmm.folder).unwrap().count(), 0);
}

#[test]
fn a_lent_descriptor_can_be_closed() {
    use std::os::fd::AsFd;

    let vmm = Vmm::spawn();
    let (mut reader, writer) = std::io::pipe().unwrap();
    vmm.api.lend("pipe", &[writer.as_fd()]);
    drop(writer);
    let close = || {
        vmm.api
            .request("DELETE", "/descriptors", json!({"name": "pipe"}))
    };
    assert_eq!(close().status, 204);
    assert_eq!(std::io::read_to_string(&mut reader).unwrap(), "");
    assert_contains(&close().fault(), "nothing is lent as \"pipe\"");
}

#[test]
fn a_vm_is_healthy_all_through_its_resets() {
    let vmm = Vmm::spawn();
    vmm.write("disk", &[0; 512]);
    vmm.add_drive("disk", "disk", json!({}));
    vmm.boot_guest("shell");
    thread::scope(|scope| {
        let resets = scope.spawn(|| (0..20).for_each(|_| vmm.api.action("Reset")));
        while !resets.is_finished() {
            vmm.api.get("/health");
        }
    });
}

#[test]
fn a_liveness_probe_passes_only_while_the_vm_is_paused() {
    let husk = Husk::new();
    let _run = husk.spawn(&format!("{RUN} -m 16 --name vm"));
    husk.await_running("vm");
    husk.assert_exits(
        "husk probe --pass-if-paused --ping",
        3,
        "no agent is running",
    );
    husk.run("husk pause");
    husk.run("husk probe --pass-if-paused --ping; husk probe --pass-if-paused -- true");
    husk.assert_exits("husk probe --ping", 3, "paused");

    // On a busy host the VMM is slow to say that the VM is paused.
    let mut proxy = husk.spawn(
        "socat -d -d UNIX-LISTEN:slow.sock,fork SYSTEM:'sleep 0.5; exec socat - run/vm/api.sock'",
    );
    proxy.stderr.expect("listening");
    husk.run("husk probe --api-sock slow.sock --pass-if-paused --ping --timeout 1m");
}

#[test]
fn a_forced_stop_does_not_wait_for_a_guest_that_was_starting() {
    let husk = Husk::new();
    // Loading this keeps the VMM in its start for a while.
    husk.run("truncate -s 700M initrd");
    let mut run = husk.spawn(&format!("{RUN} -m 1G --initrd initrd --grace-period 1h"));
    let api = api_of(&husk, "vm");
    wait_until("the start", || {
        api.socket.exists() && api.get("/vm/config")["boot-source"].is_object()
    });
    husk.run("husk stop --force");
    run.wait();
    husk.assert_nothing_is_left();
}

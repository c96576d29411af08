//! Snapshots of the bare-metal guest.

use std::fs::{self, File};
use std::io::{IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use husk_tests::*;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};

/// Pauses the VM and saves it as `state` and `memory` in `folder`.
fn save(vmm: &Vmm, folder: &Path, memory: &str, kind: &str) {
    vmm.api.patch("/vm", json!({"state": "Paused"}));
    vmm.api.put("/snapshot/create", json!({"snapshot_path": folder.join("state"), "mem_file_path": folder.join(memory), "snapshot_type": kind}));
}

fn load_request(folder: &Path) -> Value {
    json!({"snapshot_path": folder.join("state"), "mem_file_path": folder.join("memory"), "track_dirty_pages": true, "resume_vm": true})
}

fn small_vm(transport: Transport) -> Vmm {
    let vmm = Launch::new(transport).spawn();
    vmm.api.put(
        "/machine-config",
        json!({"vcpu_count": 2, "mem_size_mib": 16, "track_dirty_pages": true}),
    );
    vmm
}

fn assert_answers(vmm: &mut Vmm) {
    vmm.process.send("memory\n");
    assert_eq!(vmm.result("memory"), "100000-1000000");
}

#[test]
fn a_guest_with_disk_io_in_flight_goes_on_through_diffs_onto_the_file_it_runs_from() {
    for transport in Transport::BOTH {
        let (folder, mut vmm) = (scratch(), small_vm(transport));
        let page = |page: u64| [&(page * 4096).to_le_bytes()[..], &[0; 4088]].concat();
        fs::write(
            folder.path().join("disk"),
            (0..1024).map(page).collect::<Vec<_>>().concat(),
        )
        .unwrap();
        // It checks all that it reads. The limit keeps it at that for as long as the test wants.
        let limit = json!({"rate_limiter": {"ops": {"size": 20, "refill_time": 10}}});
        vmm.add_drive("d", folder.path().join("disk").to_str().unwrap(), limit);
        vmm.boot_guest("bench-block:0:1:8192:32:60000");
        vmm.process.stdout.expect("go");
        for round in 0..6 {
            save(
                &vmm,
                folder.path(),
                "memory",
                if round == 0 { "Full" } else { "Diff" },
            );
            // A merged diff holds what a full snapshot would, with all that the device wrote.
            save(&vmm, folder.path(), "whole", "Full");
            assert!(
                fs::read(folder.path().join("memory")).unwrap()
                    == fs::read(folder.path().join("whole")).unwrap()
            );
            drop(vmm);
            vmm = Vmm::spawn();
            vmm.api.put("/snapshot/load", load_request(folder.path()));
            wait_until("more requests", || {
                !vmm.api
                    .request("GET", "/metrics", Value::Null)
                    .body
                    .contains("queue=\"0\"} 0\n# HELP husk_queue_from")
            });
        }
        vmm.api.patch(
            "/drives/d",
            json!({"drive_id": "d", "rate_limiter": {"ops": {"size": 0, "refill_time": 0}}}),
        );
        assert_eq!(vmm.result("bench-block"), "ok");
        assert!(
            fs::metadata(folder.path().join("memory")).unwrap().blocks() * 512 < 4 << 20,
            "it is sparse"
        );
    }
}

#[test]
fn in_a_diff_a_hole_means_unchanged_and_zeroes_are_written() {
    let (folder, mut vmm) = (scratch(), small_vm(Transport::Mmio));
    vmm.write("zeroes", &[0; 64 << 10]);
    vmm.add_drive("d", "zeroes", json!({}));
    vmm.boot_guest("date shell");
    vmm.result("date");
    save(&vmm, folder.path(), "memory", "Full");
    vmm.api.patch("/vm", json!({"state": "Resumed"}));
    vmm.process.send("block-sum:0:0:128\n");
    vmm.result("block-sum");
    save(&vmm, folder.path(), "diff", "Diff");
    let diff = File::open(folder.path().join("diff")).unwrap();
    let is_data =
        |offset: &u64| rustix::fs::seek(&diff, rustix::fs::SeekFrom::Data(*offset)) == Ok(*offset);
    let bytes = fs::read(folder.path().join("diff")).unwrap();
    let zero_pages = (0..16 << 20)
        .step_by(4096)
        .filter(is_data)
        .filter(|offset| bytes[*offset as usize..][..4096] == [0; 4096]);
    assert!(zero_pages.count() >= 15);
    assert!(!is_data(&(1 << 20)), "the guest's code has not changed");
}

#[test]
fn a_restored_guest_answers_on_the_vsock_path_that_overrides_the_saved_one() {
    let (folder, mut original) = (scratch(), small_vm(Transport::Mmio));
    original
        .api
        .put("/vsock", json!({"guest_cid": 3, "uds_path": "old.sock"}));
    original.boot_guest("shell");
    assert_answers(&mut original);
    save(&original, folder.path(), "memory", "Full");

    let (mut vmm, mut request) = (Vmm::spawn(), load_request(folder.path()));
    request["vsock_override"] = json!({"uds_path": "new.sock"});
    vmm.api.put("/snapshot/load", request);
    vmm.process.send("vsock-listen:7\n");
    assert_eq!(vmm.result("vsock-listen"), "listening as 3");
    echo_through(&vmm.connect_vsock("new.sock", 7).unwrap(), b"moved");
    assert!(!vmm.path("old.sock").exists());
}

#[test]
fn files_that_cannot_be_restored_are_refused_and_the_vmm_can_try_again() {
    let (folder, mut original) = (scratch(), small_vm(Transport::Pci));
    original.boot_guest("shell");
    assert_answers(&mut original);
    let running = json!({"snapshot_path": "a", "mem_file_path": "b"});
    assert_contains(
        &original
            .api
            .request("PUT", "/snapshot/create", running)
            .fault(),
        "pause it first",
    );
    save(&original, folder.path(), "memory", "Full");
    let (path, mut vmm) = (folder.path().join("state"), Vmm::spawn());
    assert_eq!(
        run(Command::new(program("husk-vmm"))
            .arg("--describe-snapshot")
            .arg(&path))
        .trim(),
        "v2.0.0"
    );

    let state = fs::read(&path).unwrap();
    let changed =
        |offset: usize| [&state[..offset], &[state[offset] ^ 1], &state[offset + 1..]].concat();
    let cases = [
        (Vec::new(), "not a Husk snapshot"),
        (changed(0), "not a Husk snapshot"),
        (changed(8), "format version 3, newer than"),
        (changed(12), "another processor architecture"),
        (changed(500), "checksum is wrong"),
        (state[..state.len() - 1].into(), "truncated"),
    ];
    for (bytes, cause) in cases {
        fs::write(&path, bytes).unwrap();
        assert_contains(
            &vmm.api
                .request("PUT", "/snapshot/load", load_request(folder.path()))
                .fault(),
            cause,
        );
    }
    fs::write(&path, state).unwrap();
    let mut short = load_request(folder.path());
    short["mem_file_path"] = json!(path);
    assert_contains(
        &vmm.api.request("PUT", "/snapshot/load", short).fault(),
        "truncated, or another VM's",
    );

    vmm.api.put("/snapshot/load", load_request(folder.path()));
    assert_answers(&mut vmm);
}

#[test]
fn a_snapshot_that_cannot_be_written_leaves_the_last_one_and_the_vm_whole() {
    let (folder, mut vmm) = (scratch(), small_vm(Transport::Mmio));
    vmm.boot_guest("shell");
    assert_answers(&mut vmm);
    save(&vmm, folder.path(), "memory", "Full");
    let files = || ["state", "memory"].map(|name| fs::read(folder.path().join(name)).unwrap());
    let before = files();
    let limit = rustix::process::Rlimit {
        current: Some(1 << 20),
        maximum: None,
    };
    rustix::process::prlimit(
        rustix::process::Pid::from_raw(vmm.pid as i32),
        rustix::process::Resource::Fsize,
        limit,
    )
    .unwrap();
    for kind in ["Full", "Diff"] {
        let request = json!({"snapshot_path": folder.path().join("state"), "mem_file_path": folder.path().join("memory"), "snapshot_type": kind});
        assert_contains(
            &vmm.api.request("PUT", "/snapshot/create", request).fault(),
            "File too large",
        );
    }
    assert!(files() == before && fs::read_dir(&folder).unwrap().count() == 2);
    vmm.api.patch("/vm", json!({"state": "Resumed"}));
    assert_answers(&mut vmm);
}

#[test]
fn a_crash_between_the_two_renames_leaves_the_last_snapshot_loadable() {
    let (folder, mut original) = (scratch(), small_vm(Transport::Mmio));
    original.boot_guest("shell");
    assert_answers(&mut original);
    save(&original, folder.path(), "memory", "Full");
    shell(&format!(
        "cd {}; mv memory memory.previous; truncate -s 16M memory; touch state.partial",
        folder.path().display()
    ));
    let mut vmm = Vmm::spawn();
    vmm.api.put("/snapshot/load", load_request(folder.path()));
    assert_answers(&mut vmm);
    save(&vmm, folder.path(), "memory", "Diff");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    let mut next = Vmm::spawn();
    next.api.put("/snapshot/load", load_request(folder.path()));
    assert_answers(&mut next);
}

/// Serves page faults from `memory` until the VMM hangs up, and returns how many there were.
fn handle_faults(listener: &UnixListener, memory: &File) -> usize {
    let socket = listener.accept().unwrap().0;
    let (mut text, mut space) = (
        [0; 4096],
        [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
    );
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let len = rustix::net::recvmsg(
        &socket,
        &mut [IoSliceMut::new(&mut text)],
        &mut attached,
        RecvFlags::CMSG_CLOEXEC,
    )
    .unwrap()
    .bytes;
    let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = attached.drain().next() else {
        panic!("no descriptor came")
    };
    let mut faults = File::from(descriptors.next().unwrap());
    let region = &serde_json::from_slice::<Value>(&text[..len]).unwrap()[0];
    assert_eq!(
        [&region["size"], &region["offset"], &region["page_size"]],
        [16 << 20, 0, 4096]
    );
    let mut served = 0;
    loop {
        let mut watched = [
            PollFd::new(&faults, PollFlags::IN),
            PollFd::new(&socket, PollFlags::IN),
        ];
        poll(&mut watched, None).unwrap();
        if !watched[1].revents().is_empty() {
            return served;
        }
        let (mut message, mut page) = ([0; 32], [0; 4096]);
        if faults.read_exact(&mut message).is_ok() {
            let address = u64::from_le_bytes(message.as_chunks().0[2]) & !0xfff;
            memory
                .read_exact_at(
                    &mut page,
                    address - region["base_host_virt_addr"].as_u64().unwrap(),
                )
                .unwrap();
            crate::sys::supply_page(faults.as_fd(), address, &page);
            served += 1;
        }
    }
}

#[test]
fn a_page_fault_handler_can_supply_the_memory() {
    let (folder, mut original) = (scratch(), small_vm(Transport::Mmio));
    original.boot_guest("shell");
    assert_answers(&mut original);
    save(&original, folder.path(), "memory", "Full");
    let mut vmm = Vmm::spawn();
    let (listener, memory) = (
        vmm.listen("uffd.sock"),
        File::open(folder.path().join("memory")).unwrap(),
    );
    let handler = std::thread::spawn(move || handle_faults(&listener, &memory));
    let backend = json!({"backend_type": "Uffd", "backend_path": "uffd.sock"});
    vmm.api.put("/snapshot/load", json!({"snapshot_path": folder.path().join("state"), "mem_backend": backend, "resume_vm": true}));
    assert_answers(&mut vmm);
    drop(vmm);
    assert!(
        (1..1000).contains(&handler.join().unwrap()),
        "only the pages in use are fetched"
    );
}

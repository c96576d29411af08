//! Drives: formats, engines, locks, and back ends in other processes.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use husk_tests::*;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, TargetArch};

use crate::devices::{fnv, on_both_transports};

/// Does to `disk` what the guest's `block-write` does.
pub fn model_write(disk: &mut [u8], first: usize, sectors: usize, seed: usize) {
    for offset in (first * 512..(first + sectors) * 512).step_by(8) {
        disk[offset..][..8].copy_from_slice(&(offset + seed).to_le_bytes());
    }
}

pub fn qemu_img(vmm: &Vmm, words: &str) -> String {
    run(Command::new("qemu-img")
        .current_dir(&vmm.folder)
        .args(words.split(' ')))
}

/// Boots on the drive that is configured, which holds `content`, and returns what it should then hold.
fn read_write_read(vmm: &mut Vmm, mut content: Vec<u8>) -> Vec<u8> {
    vmm.boot_guest("block-sum:0:0:2048 block-write:0:3:1000:77 block-sum:0:0:2048 shell");
    assert_eq!(vmm.result("block-sum"), fnv(&content));
    model_write(&mut content, 3, 1000, 77);
    assert_eq!(vmm.result("block-sum"), fnv(&content));
    content
}

fn has_ring(vmm: &Vmm) -> bool {
    let is_ring = |number: &String| {
        fs::read_link(format!("/proc/{}/fd/{number}", vmm.pid))
            .is_ok_and(|link| link.ends_with("anon_inode:[io_uring]"))
    };
    vmm.status().list("fd").iter().any(is_ring)
}

/// Starts a VMM as a container whose profile forbids io_uring would.
fn without_io_uring() -> Vmm {
    let rules = BTreeMap::from([(libc::SYS_io_uring_setup, Vec::new())]);
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EPERM as u32),
        TargetArch::x86_64,
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
    Vmm::spawn()
}

#[test]
fn every_engine_moves_the_same_bytes() {
    let folder = tempfile::tempdir_in("/var/tmp").unwrap();
    let (path, content) = (folder.path().join("disk"), random_bytes(1, 1 << 20));
    // The filter stays on this thread, so it comes last.
    let cases: [(fn() -> Vmm, _, _); 4] = [
        (Vmm::spawn, json!({"num_queues": 4}), true),
        (Vmm::spawn, json!({"direct": true}), true),
        (Vmm::spawn, json!({"io_engine": "Sync"}), false),
        (without_io_uring, json!({"io_engine": "Async"}), false),
    ];
    for (spawn, fields, ring) in cases {
        fs::write(&path, &content).unwrap();
        let file = fs::File::open(&path).unwrap();
        file.sync_all().unwrap();
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        let mut vmm = spawn();
        vmm.add_drive("disk", path.to_str().unwrap(), fields.clone());
        assert!(
            read_write_read(&mut vmm, content.clone()) == fs::read(&path).unwrap(),
            "{fields}"
        );
        assert_eq!(has_ring(&vmm), ring, "{fields}");
    }
}

#[test]
fn an_overlay_is_written_over_a_compressed_base_that_the_caller_names() {
    on_both_transports(|mut vmm| {
        let content = random_bytes(2, 4096).repeat(256);
        vmm.write("base.raw", &content);
        qemu_img(
            &vmm,
            "convert -c -O qcow2 -o compression_type=zstd base.raw base",
        );
        qemu_img(&vmm, "create -f qcow2 -b base -F qcow2 top");
        let base = fs::read(vmm.path("base")).unwrap();
        let unnamed = json!({"drive_id": "d", "is_root_device": false, "path_on_host": "top", "format": "qcow2"});
        assert_contains(
            &vmm.api.request("PUT", "/drives/d", unnamed).fault(),
            "names the backing file \"base\"",
        );

        vmm.add_drive(
            "d",
            "top",
            json!({"format": "qcow2", "backing": [{"path": "base", "format": "qcow2"}]}),
        );
        let expected = read_write_read(&mut vmm, content);
        vmm.process.send("\n");
        assert_eq!(vmm.process.exit_code(), 0);
        vmm.write("expected", &expected);
        qemu_img(&vmm, "check top");
        qemu_img(&vmm, "compare top expected");
        assert!(fs::read(vmm.path("base")).unwrap() == base);
    });
}

#[test]
fn a_disk_has_one_writer_until_that_is_killed() {
    let (mut first, mut second) = (Vmm::spawn(), Vmm::spawn());
    first.write("disk", &[0; 512]);
    for vmm in [&first, &second] {
        vmm.add_drive("disk", first.path("disk").to_str().unwrap(), json!({}));
    }
    first.boot_guest("spin");
    second
        .api
        .put("/boot-source", json!({"kernel_image_path": test_guest()}));
    let refusal = second
        .api
        .request("PUT", "/actions", json!({"action_type": "InstanceStart"}))
        .fault();
    assert_contains(&refusal, "another VM, drive or program is using it");
    first.process.signal(rustix::process::Signal::KILL);
    first.process.wait();
    second.boot_guest("block-write:0:0:1:0");
    assert_eq!(second.result("block-write"), "ok");
}

#[test]
fn a_placeholder_drive_gets_its_file_later() {
    on_both_transports(|mut vmm| {
        vmm.write("empty", &[]);
        vmm.write("real", &random_bytes(3, 4096));
        vmm.add_drive("d", "empty", json!({}));
        vmm.boot_guest("block-info:0 shell");
        assert_contains(&vmm.result("block-info"), "sectors=0 ");
        let change = |path: &str| json!({"drive_id": "d", "path_on_host": path});
        assert_contains(
            &vmm.api
                .request("PATCH", "/drives/d", change("missing"))
                .fault(),
            "No such file",
        );
        // The second time, the file is the one that the drive has locked.
        (0..2).for_each(|_| vmm.api.patch("/drives/d", change("real")));
        vmm.process.send("block-sum:0:0:8\n");
        assert_eq!(vmm.result("block-sum"), fnv(&random_bytes(3, 4096)));
        assert_eq!(
            vmm.api.get("/vm/config")["drives"][0]["path_on_host"],
            "real"
        );
    });
}

#[test]
fn a_vhost_user_back_end_serves_a_drive_until_it_vanishes() {
    on_both_transports(|mut vmm| {
        let content = random_bytes(4, 1 << 20);
        vmm.write("disk", &content);
        let export =
            "vhost-user-blk,id=e,node-name=n,writable=on,addr.type=unix,addr.path=blk.sock";
        let mut daemon = Command::new("qemu-storage-daemon");
        let back_end = Process::spawn(daemon.current_dir(&vmm.folder).args([
            "--blockdev",
            "file,node-name=n,filename=disk",
            "--export",
            export,
            "--pidfile",
            "pid",
        ]));
        wait_until("the back end", || vmm.path("pid").exists());
        vmm.api.put(
            "/drives/d",
            json!({"drive_id": "d", "is_root_device": false, "socket": "blk.sock"}),
        );
        assert!(read_write_read(&mut vmm, content) == fs::read(vmm.path("disk")).unwrap());
        vmm.api.patch("/drives/d", json!({"drive_id": "d"}));

        drop(back_end);
        wait_until("the health check to notice", || {
            vmm.api
                .request("GET", "/health", Value::Null)
                .body
                .contains("back end has gone")
        });
        vmm.process.send("date\n");
        vmm.result("date");
    });
}

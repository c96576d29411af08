//! What happens when the host lets a VM down.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use husk_tests::*;
use rustix::process::{Pid, Resource, Rlimit, Signal};

use crate::storage::{model_write, qemu_img};

#[test]
fn what_was_flushed_survives_a_hundred_kills() {
    const SECTORS: usize = 16_384;
    const WRITE: usize = 300;
    let (home, mut dice) = (
        Vmm::spawn(),
        random_bytes(5, 4000).into_iter().map(usize::from),
    );
    for format in ["raw", "qcow2"] {
        qemu_img(&home, &format!("create -f {format} disk {}", SECTORS * 512));
        let mut model = vec![0; SECTORS * 512];
        for round in 0..50 {
            // A fresh image now and then keeps the kills among allocations.
            if round % 5 == 0 {
                qemu_img(&home, &format!("create -f {format} disk {}", SECTORS * 512));
                model.fill(0);
            }
            let mut vmm = Vmm::spawn();
            vmm.add_drive(
                "d",
                home.path("disk").to_str().unwrap(),
                json!({"format": format, "cache_type": "Writeback"}),
            );
            let writes: Vec<_> = dice.by_ref().take(30).map(|die| die * 61).collect();
            let commands: Vec<_> = writes
                .iter()
                .map(|first| format!("block-write:0:{first}:{WRITE}:{round}"))
                .collect();
            vmm.boot_guest(&format!("{} spin", commands.join(" ")));
            vmm.process.stdout.expect("guest: ready");
            std::thread::sleep(Duration::from_micros(dice.next().unwrap() as u64 * 200));
            vmm.process.signal(Signal::KILL);
            vmm.process.wait();
            let flushed = vmm
                .process
                .stdout
                .finish()
                .matches("block-write: ok")
                .count();

            let mut convert = Command::new("qemu-img");
            convert
                .current_dir(&home.folder)
                .args(["convert", "-f", format, "-O", "raw", "disk", "found"]);
            wait_until("the image's locks to go", || {
                convert.output().unwrap().status.success()
            });
            if format == "qcow2" {
                let check = Command::new("qemu-img")
                    .arg("check")
                    .arg(home.path("disk"))
                    .output()
                    .unwrap();
                // 3 means that clusters have leaked, which harms no data.
                assert!(matches!(check.status.code(), Some(0 | 3)), "{check:?}");
            }

            let found = fs::read(home.path("found")).unwrap();
            writes[..flushed]
                .iter()
                .for_each(|first| model_write(&mut model, *first, WRITE, round));
            // The write in progress may have got anywhere.
            for range in writes
                .get(flushed)
                .map(|first| first * 512..(first + WRITE) * 512)
                .into_iter()
            {
                model[range.clone()].copy_from_slice(&found[range]);
            }
            assert!(
                found == model,
                "{format}, round {round}: a flushed write is lost"
            );
        }
    }
}

/// A file system of a given size, until it is dropped.
struct SmallDisk(PathBuf);

impl SmallDisk {
    fn mount(at: &Path) -> Self {
        fs::create_dir(at).unwrap();
        run(Command::new("mount")
            .args(["-t", "tmpfs", "-o", "size=512k", "none"])
            .arg(at));
        Self(at.into())
    }

    fn grow(&self) {
        run(Command::new("mount")
            .args(["-o", "remount,size=64m"])
            .arg(&self.0));
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[test]
fn a_full_disk_pauses_the_vm_and_nothing_is_lost() {
    for format in ["raw", "qcow2"] {
        let mut vmm = Vmm::spawn();
        let small = SmallDisk::mount(&vmm.path("small"));
        qemu_img(&vmm, &format!("create -f {format} small/disk 2M"));
        vmm.add_drive(
            "d",
            "small/disk",
            json!({"format": format, "cache_type": "Writeback"}),
        );
        let mut events = vmm.api.events();
        vmm.boot_guest("block-write:0:0:4096:9");
        // Resuming with the disk still full pauses again.
        for mended in [false, true] {
            assert_contains(
                &events.line_after("\"event\":\"paused\""),
                "drive d: No space left on device",
            );
            assert_eq!(vmm.api.get("/")["state"], "Paused");
            if mended {
                small.grow();
            }
            vmm.api.patch("/vm", json!({"state": "Resumed"}));
        }
        assert_eq!(vmm.result("block-write"), "ok");
        assert_eq!(vmm.process.exit_code(), 0);
        let mut expected = vec![0; 2 << 20];
        model_write(&mut expected, 0, 4096, 9);
        vmm.write("expected", &expected);
        qemu_img(&vmm, &format!("compare -f {format} small/disk expected"));
        if format == "qcow2" {
            qemu_img(&vmm, "check small/disk");
        }
    }
}

#[test]
fn a_full_disk_can_be_the_guests_problem_instead() {
    let mut vmm = Vmm::spawn();
    let _small = SmallDisk::mount(&vmm.path("small"));
    qemu_img(&vmm, "create -f raw small/disk 2M");
    vmm.add_drive("d", "small/disk", json!({"on_error": "Report"}));
    vmm.boot_guest("block-write:0:0:4096:9 spin");
    assert_eq!(vmm.result("block-write"), "failed with IoError");
    vmm.api.events().expect("\"event\":\"disk_error\"");
    assert_eq!(vmm.api.get("/")["state"], "Running");
}

#[test]
fn writing_ten_times_the_memory_limit_does_not_get_the_vm_killed() {
    const LIMIT: usize = 16 << 20;
    let (cgroup, folder) = (Cgroup::new(), tempfile::tempdir_in("/var/tmp").unwrap());
    let limits = cgroup
        .folders
        .iter()
        .flat_map(|folder| ["memory.max", "memory.limit_in_bytes"].map(|name| folder.join(name)));
    let limit = limits
        .into_iter()
        .find(|file| file.exists())
        .expect("this test needs the memory controller");
    fs::write(&limit, LIMIT.to_string()).unwrap();
    for format in ["raw", "qcow2"] {
        let (mut vmm, disk) = (Vmm::spawn(), folder.path().join(format));
        fs::write(limit.with_file_name("cgroup.procs"), vmm.pid.to_string()).unwrap();
        qemu_img(
            &vmm,
            &format!("create -f {format} {} {}", disk.display(), 10 * LIMIT),
        );
        vmm.add_drive(
            "d",
            disk.to_str().unwrap(),
            json!({"format": format, "cache_type": "Writeback"}),
        );
        vmm.boot_guest(&format!("block-write:0:0:{}:1", 10 * LIMIT / 512));
        assert_eq!(vmm.result("block-write"), "ok");
        assert_eq!(vmm.process.exit_code(), 0);
    }
}

#[test]
fn a_tap_that_vanishes_fails_its_device_and_nothing_else() {
    let netns = Netns::new();
    netns.add_tap("tap0", "10.0.0.1/24");
    let mut vmm = Launch::default().netns(&netns).spawn();
    vmm.api.put(
        "/network-interfaces/eth0",
        json!({"iface_id": "eth0", "host_dev_name": "tap0"}),
    );
    vmm.boot_guest("net-echo:1");
    vmm.result("net-echo");
    netns.shell("ip link delete tap0");
    assert_contains(
        &vmm.api.events().line_after("device_failed"),
        "cannot read the tap",
    );
    let health = vmm.api.request("GET", "/health", Value::Null).json();
    assert_eq!(
        health["culprits"]
            .as_object()
            .unwrap()
            .keys()
            .collect::<Vec<_>>(),
        ["net:eth0.0"]
    );
}

#[test]
fn without_descriptors_a_start_is_refused_and_can_be_tried_again() {
    let mut vmm = Launch::new(Transport::Pci).spawn();
    vmm.api.put("/entropy", json!({}));
    vmm.api.put(
        "/boot-source",
        json!({"kernel_image_path": test_guest(), "boot_args": "do=rng:1"}),
    );
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    // The API's connections come and go, so they get room of their own.
    let open = fs::read_dir(format!("/proc/{}/fd", vmm.pid))
        .unwrap()
        .count() as u64;
    let refusals = (open + 2..).take_while(|limit| {
        let limits = Rlimit {
            current: Some(*limit),
            maximum,
        };
        rustix::process::prlimit(Pid::from_raw(vmm.pid as i32), Resource::Nofile, limits).unwrap();
        let response = vmm
            .api
            .request("PUT", "/actions", json!({"action_type": "InstanceStart"}));
        assert!(
            response.status == 204 || response.body.contains("Too many open files"),
            "{response:?}"
        );
        response.status != 204
    });
    assert_ne!(refusals.count(), 0);
    assert_eq!(vmm.result("rng").len(), 2);
}

#[test]
fn the_same_command_works_after_a_crash_and_spares_a_live_vm() {
    let folder = scratch();
    let config = json!({"boot-source": {"kernel_image_path": test_guest(), "boot_args": "do=spin"}, "vsock": {"guest_cid": 3, "uds_path": "v.sock"}});
    fs::write(folder.path().join("vm.json"), config.to_string()).unwrap();
    let start = || {
        Process::spawn(
            Command::new(program("husk-vmm"))
                .current_dir(&folder)
                .args(["--api-sock", "api.sock", "--config-file", "vm.json"]),
        )
    };
    for signal in [Signal::KILL, Signal::TERM] {
        let mut vmm = start();
        vmm.stdout.expect("guest: ready");
        let mut rival = start();
        assert_eq!(rival.exit_code(), 1);
        assert_contains(&rival.stderr.finish(), "another process is listening there");
        assert_eq!(
            Api {
                socket: folder.path().join("api.sock")
            }
            .get("/health")["healthy"],
            true
        );
        vmm.signal(signal);
        vmm.wait();
    }
    assert_eq!(
        fs::read_dir(&folder).unwrap().count(),
        1,
        "only the config file is left"
    );
}

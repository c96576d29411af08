//! How each VMM is told to run the same VM, with its best settings.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Husk,
    Firecracker { io_uring: bool },
    CloudHypervisor,
    Qemu,
}

pub struct Peer {
    pub kind: Kind,
    pub program: PathBuf,
    pub jailer: Option<PathBuf>,
}

/// A VM with one vCPU.
#[derive(Clone)]
pub struct Guest {
    pub kernel: PathBuf,
    pub command_line: String,
    pub memory_mib: u64,
    pub disk: Option<PathBuf>,
    /// The drive's rate limit, in bytes a second.
    pub disk_rate: Option<u64>,
    /// On `tap0`.
    pub network: bool,
    /// On `vsock` in the VM's folder.
    pub vsock: bool,
}

impl Guest {
    /// The bare-metal guest, on these commands.
    pub fn bare(commands: &str) -> Self {
        let command_line = commands
            .split(' ')
            .map(|command| format!("do={command} "))
            .collect();
        let kernel = husk_tests::test_guest();
        Self {
            kernel,
            command_line,
            memory_mib: 128,
            disk: None,
            disk_rate: None,
            network: false,
            vsock: false,
        }
    }

    pub fn with_disk(self, disk: &Path) -> Self {
        Self {
            disk: Some(disk.into()),
            ..self
        }
    }
}

pub const GUEST_MAC: &str = "06:00:00:00:00:02";

impl Peer {
    pub fn new(kind: Kind, program: PathBuf, jailer: Option<PathBuf>) -> Self {
        let absolute = |path: PathBuf| path.canonicalize().unwrap_or(path);
        Self {
            kind,
            program: absolute(program),
            jailer: jailer.map(absolute),
        }
    }

    pub fn name(&self) -> &'static str {
        match self.kind {
            Kind::Husk => "Husk",
            Kind::Firecracker { io_uring: false } => "Firecracker",
            Kind::Firecracker { io_uring: true } => "Firecracker, io_uring",
            Kind::CloudHypervisor => "Cloud Hypervisor",
            Kind::Qemu => "QEMU",
        }
    }

    /// The choice of disk engine matters only to disk workloads.
    pub fn unless_variant(&self) -> Option<&Self> {
        (self.kind != Kind::Firecracker { io_uring: true }).then_some(self)
    }

    pub fn if_firecracker_api(&self) -> Option<&Self> {
        self.unless_variant()
            .filter(|peer| matches!(peer.kind, Kind::Husk | Kind::Firecracker { .. }))
    }

    /// The flags that serve `api.sock`.
    pub fn api_flags(&self) -> &'static [&'static str] {
        match self.kind {
            // Its log shares standard output with the guest, and would cut the guest's words in two.
            Kind::Firecracker { .. } => &["--api-sock", "api.sock", "--level", "Off"],
            _ => &["--api-sock", "api.sock"],
        }
    }

    /// Writes the config file into `folder`, and returns the flags that use it and serve `api.sock`.
    pub fn firecracker_flags(&self, guest: &Guest, folder: &Path) -> Vec<&'static str> {
        let mut config = json!({
            "boot-source": {"kernel_image_path": guest.kernel, "boot_args": guest.command_line},
            "machine-config": {"vcpu_count": 1, "mem_size_mib": guest.memory_mib},
            "drives": [],
        });
        if let Some(disk) = &guest.disk {
            let engine = if self.kind == (Kind::Firecracker { io_uring: true }) {
                json!("Async")
            } else {
                Value::Null
            };
            let limit = guest
                .disk_rate
                .map(|rate| json!({"bandwidth": {"size": rate / 100, "refill_time": 10}}));
            config["drives"] = json!([{
                "drive_id": "disk", "is_root_device": false, "is_read_only": false,
                "path_on_host": disk, "io_engine": engine, "rate_limiter": limit,
            }]);
        }
        if guest.network {
            config["network-interfaces"] =
                json!([{"iface_id": "net", "host_dev_name": "tap0", "guest_mac": GUEST_MAC}]);
        }
        if guest.vsock {
            config["vsock"] = json!({"guest_cid": 3, "uds_path": "vsock"});
        }
        fs::write(folder.join("config.json"), config.to_string()).unwrap();
        [&["--config-file", "config.json"], self.api_flags()].concat()
    }

    pub fn command(&self, guest: &Guest, folder: &Path) -> Command {
        let mut command = Command::new(&self.program);
        command.current_dir(folder);
        match self.kind {
            Kind::Husk | Kind::Firecracker { .. } => {
                _ = command.args(self.firecracker_flags(guest, folder))
            }
            Kind::CloudHypervisor => cloud_hypervisor(&mut command, guest),
            Kind::Qemu => qemu(&mut command, guest),
        }
        command
    }
}

fn cloud_hypervisor(command: &mut Command, guest: &Guest) {
    command.arg("--kernel").arg(&guest.kernel);
    command.args([
        "--cmdline",
        &format!("ecam=0xe8000000 {}", guest.command_line),
    ]);
    command.args([
        "--memory",
        &format!("size={}M", guest.memory_mib),
        "--serial",
        "tty",
        "--console",
        "off",
    ]);
    // This keeps its BARs within the 8 GiB that the bare-metal guest maps.
    command.args(["--cpus", "boot=1,max_phys_bits=33"]);
    if let Some(disk) = &guest.disk {
        command.args([
            "--disk",
            &format!("path={},image_type=raw,queue_size=256", disk.display()),
        ]);
    }
    if guest.network {
        command.args(["--net", &format!("tap=tap0,mac={GUEST_MAC}")]);
    }
    if guest.vsock {
        command.args(["--vsock", "cid=3,socket=vsock"]);
    }
}

fn qemu(command: &mut Command, guest: &Guest) {
    command.args([
        "-machine",
        "microvm,acpi=off,accel=kvm",
        "-cpu",
        "host",
        "-nodefaults",
        "-no-user-config",
    ]);
    command.args([
        "-display",
        "none",
        "-serial",
        "stdio",
        "-global",
        "virtio-mmio.force-legacy=false",
    ]);
    command
        .args([
            "-m",
            &guest.memory_mib.to_string(),
            "-append",
            &guest.command_line,
            "-kernel",
        ])
        .arg(&guest.kernel);
    if let Some(disk) = &guest.disk {
        command.args([
            "-drive",
            &format!(
                "if=none,id=disk,format=raw,aio=io_uring,file={}",
                disk.display()
            ),
        ]);
        command.args([
            "-object",
            "iothread,id=io",
            "-device",
            "virtio-blk-device,drive=disk,iothread=io",
        ]);
    }
    if guest.network {
        command.args(["-netdev", "tap,id=net,ifname=tap0,script=no,downscript=no"]);
        command.args([
            "-device",
            &format!("virtio-net-device,netdev=net,mac={GUEST_MAC}"),
        ]);
    }
}

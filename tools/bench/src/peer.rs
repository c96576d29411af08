//! How each VMM is told to run the same VM, with its best settings.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

/// Which VMM a peer is. Firecracker counts once for each of its disk engines.
#[derive(Clone, Copy, PartialEq)]
pub enum PeerKind {
    Husk,
    Firecracker { io_uring: bool },
    CloudHypervisor,
    Qemu,
}

/// A VMM under comparison, Husk included, and its programs.
#[derive(Clone)]
pub struct Peer {
    pub kind: PeerKind,
    pub program: PathBuf,
    pub jailer: Option<PathBuf>,
}

/// The VM that every peer runs for one workload. It has one vCPU.
#[derive(Clone)]
pub struct GuestConfig {
    pub kernel: PathBuf,
    pub command_line: String,
    pub memory_mib: u64,
    /// Puts the devices on PCI, where a peer has the choice.
    pub pci: bool,
    /// A name that ends in `.qcow2` is of that format. Only Husk and QEMU are given such a disk.
    pub disk: Option<PathBuf>,
    /// The same goes for a disk on SCSI.
    pub scsi: bool,
    /// And for a folder, which a server shares as `share` on a socket of that name.
    pub share: bool,
    /// The drive's rate limit, in bytes a second.
    pub disk_rate: Option<u64>,
    /// On `tap0`.
    pub network: bool,
    /// On `vsock` in the VM's folder.
    pub vsock: bool,
}

impl GuestConfig {
    /// The bare-metal guest, on these commands.
    pub fn bare_metal(commands: &str) -> Self {
        let command_line = commands
            .split(' ')
            .map(|command| format!("do={command} "))
            .collect();
        let kernel = husk_tests::test_guest();
        Self {
            kernel,
            command_line,
            memory_mib: 128,
            pci: false,
            disk: None,
            scsi: false,
            share: false,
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

fn format_of(disk: &Path) -> &'static str {
    match disk.extension().is_some_and(|ending| ending == "qcow2") {
        true => "qcow2",
        false => "raw",
    }
}

pub const GUEST_MAC: &str = "06:00:00:00:00:02";

impl Peer {
    pub fn new(kind: PeerKind, program: PathBuf, jailer: Option<PathBuf>) -> Self {
        let absolute = |path: PathBuf| path.canonicalize().unwrap_or(path);
        Self {
            kind,
            program: absolute(program),
            jailer: jailer.map(absolute),
        }
    }

    pub fn name(&self) -> &'static str {
        match self.kind {
            PeerKind::Husk => "Husk",
            PeerKind::Firecracker { io_uring: false } => "Firecracker",
            PeerKind::Firecracker { io_uring: true } => "Firecracker, io_uring",
            PeerKind::CloudHypervisor => "Cloud Hypervisor",
            PeerKind::Qemu => "QEMU",
        }
    }

    /// The choice of disk engine matters only to disk workloads.
    pub fn unless_io_uring(&self) -> Option<&Self> {
        (self.kind != PeerKind::Firecracker { io_uring: true }).then_some(self)
    }

    pub fn if_firecracker_api(&self) -> Option<&Self> {
        self.unless_io_uring()
            .filter(|peer| matches!(peer.kind, PeerKind::Husk | PeerKind::Firecracker { .. }))
    }

    pub fn if_husk_or_qemu(&self) -> Option<&Self> {
        matches!(self.kind, PeerKind::Husk | PeerKind::Qemu).then_some(self)
    }

    /// The flags that serve `api.sock`.
    pub fn api_flags(&self) -> &'static [&'static str] {
        match self.kind {
            // Its log shares standard output with the guest, and would cut the guest's words in two.
            PeerKind::Firecracker { .. } => &["--api-sock", "api.sock", "--level", "Off"],
            _ => &["--api-sock", "api.sock"],
        }
    }

    /// Writes the config file into `folder`, and returns the flags that use it and serve `api.sock`.
    pub fn firecracker_flags(&self, guest: &GuestConfig, folder: &Path) -> Vec<&'static str> {
        let config = self.firecracker_config(guest).to_string();
        fs::write(folder.join("config.json"), config).unwrap();
        let mut flags = [&["--config-file", "config.json"], self.api_flags()].concat();
        flags.extend(guest.pci.then_some("--enable-pci"));
        flags
    }

    pub fn firecracker_config(&self, guest: &GuestConfig) -> Value {
        let mut config = json!({
            "boot-source": {"kernel_image_path": guest.kernel, "boot_args": guest.command_line},
            "machine-config": {"vcpu_count": 1, "mem_size_mib": guest.memory_mib},
            "drives": [],
        });
        if let Some(disk) = &guest.disk {
            let engine = if self.kind == (PeerKind::Firecracker { io_uring: true }) {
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
            if format_of(disk) != "raw" {
                config["drives"][0]["format"] = "qcow2".into();
            }
            if guest.scsi {
                config["drives"][0]["bus"] = "scsi".into();
            }
        }
        if guest.share {
            config["machine-config"]["shared_memory"] = true.into();
            config["filesystems"] = json!([{"fs_id": "share", "tag": "share", "socket": "share"}]);
        }
        if guest.network {
            config["network-interfaces"] =
                json!([{"iface_id": "net", "host_dev_name": "tap0", "guest_mac": GUEST_MAC}]);
        }
        if guest.vsock {
            config["vsock"] = json!({"guest_cid": 3, "uds_path": "vsock"});
        }
        config
    }

    pub fn command(&self, guest: &GuestConfig, folder: &Path) -> Command {
        let mut command = Command::new(&self.program);
        command.current_dir(folder);
        match self.kind {
            PeerKind::Husk | PeerKind::Firecracker { .. } => {
                _ = command.args(self.firecracker_flags(guest, folder))
            }
            PeerKind::CloudHypervisor => cloud_hypervisor(&mut command, guest),
            PeerKind::Qemu => qemu(&mut command, guest),
        }
        command
    }
}

fn cloud_hypervisor(command: &mut Command, guest: &GuestConfig) {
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

fn qemu(command: &mut Command, guest: &GuestConfig) {
    let (board, transport) = match guest.pci {
        true => ("pcie=on", "pci"),
        false => ("acpi=off", "device"),
    };
    let memory = format!("{}M", guest.memory_mib);
    command
        .args(["-nodefaults", "-no-user-config", "-kernel"])
        .arg(&guest.kernel);
    let mut option = |name: &str, value: &str| _ = command.args([name, value]);
    option("-machine", &format!("microvm,{board},accel=kvm"));
    option("-cpu", "host");
    option("-display", "none");
    option("-serial", "stdio");
    option("-global", "virtio-mmio.force-legacy=false");
    option("-m", &memory);
    option("-append", &guest.command_line);
    if let Some(disk) = &guest.disk {
        let (format, file) = (format_of(disk), disk.display());
        option(
            "-drive",
            &format!("if=none,id=disk,format={format},aio=io_uring,file={file}"),
        );
        option("-object", "iothread,id=io");
        if guest.scsi {
            option("-device", &format!("virtio-scsi-{transport},iothread=io"));
            option("-device", "scsi-hd,drive=disk");
        } else {
            option(
                "-device",
                &format!("virtio-blk-{transport},drive=disk,iothread=io"),
            );
        }
    }
    if guest.network {
        // It would look for the network card's boot firmware.
        let no_rom = if guest.pci { ",romfile=" } else { "" };
        option("-netdev", "tap,id=net,ifname=tap0,script=no,downscript=no");
        option(
            "-device",
            &format!("virtio-net-{transport},netdev=net,mac={GUEST_MAC}{no_rom}"),
        );
    }
    if guest.share {
        option(
            "-object",
            &format!("memory-backend-memfd,id=ram,size={memory},share=on"),
        );
        option("-machine", "memory-backend=ram");
        option("-chardev", "socket,id=share,path=share");
        option(
            "-device",
            &format!("vhost-user-fs-{transport},chardev=share,tag=share"),
        );
    }
}

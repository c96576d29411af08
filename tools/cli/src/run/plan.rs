//! The VM that the user asked for, whether by flags or by a manifest.

use std::path::{Path, PathBuf};
use std::time::Duration;

use launcher::{Binding, NetworkRequest};
use uuid::Uuid;

use super::disk::Disk;
use crate::snapshot::Index;

/// Changing this would make cloud-init take every existing VM for a new one.
const UUID_NAMESPACE: Uuid = Uuid::from_u128(0x6875736b_7a1c_4e0b_9d52_3f8e61c0b7a4);

pub struct Plan {
    pub name: Option<String>,
    pub hostname: Option<String>,
    pub cpus: u8,
    pub sockets: Option<u8>,
    pub smt: bool,
    pub memory_mib: Option<u64>,
    pub uuid: Option<String>,
    pub serial_number: Option<String>,
    pub boot: Boot,
    pub disks: Vec<Disk>,
    /// For a kernel whose arguments name no root.
    pub first_disk_is_root: bool,
    /// `None` leaves the choice to where `husk run` finds itself.
    pub networks: Option<Vec<NetworkRequest>>,
    pub agent_network: bool,
    pub rng: bool,
    pub grace_period: Option<Duration>,
}

pub enum Boot {
    Snapshot {
        folder: PathBuf,
        index: Box<Index>,
    },
    /// The installed one, if no file is named.
    Firmware(Option<PathBuf>),
    Kernel(Kernel),
}

pub struct Kernel {
    pub kernel: PathBuf,
    pub initrd: Option<PathBuf>,
    pub arguments: String,
    pub rootfs: Option<PathBuf>,
    pub modules: Option<PathBuf>,
}

impl Plan {
    pub fn new(boot: Boot) -> Self {
        Self {
            name: None,
            hostname: None,
            cpus: 1,
            sockets: None,
            smt: false,
            memory_mib: None,
            uuid: None,
            serial_number: None,
            agent_network: matches!(
                boot,
                Boot::Kernel(Kernel {
                    rootfs: Some(_),
                    ..
                })
            ),
            first_disk_is_root: matches!(boot, Boot::Kernel(Kernel { rootfs: None, .. })),
            boot,
            rng: true,
            disks: Vec::new(),
            networks: None,
            grace_period: None,
        }
    }

    /// The file or folder that makes this VM the one it is.
    fn subject(&self) -> Option<&Path> {
        match &self.boot {
            Boot::Kernel(Kernel {
                rootfs: Some(folder),
                ..
            }) => Some(folder),
            Boot::Snapshot { folder, .. } => Some(folder),
            _ => self.disks.iter().find_map(Disk::subject),
        }
    }

    /// A name for a VM that was given none.
    pub fn name_stem(&self) -> String {
        let stem = self
            .subject()
            .and_then(Path::file_stem)
            .unwrap_or_default()
            .to_string_lossy();
        let words = stem
            .split(|c: char| !c.is_ascii_alphanumeric())
            .filter(|word| !word.is_empty());
        let mut name = words.collect::<Vec<_>>().join("-");
        name.truncate(48);
        if name.is_empty() {
            "vm".into()
        } else {
            name.trim_end_matches('-').into()
        }
    }

    /// The same at every start, however many other VMs run, and wherever the files have moved to.
    pub fn uuid(&self) -> String {
        let identity = self.name.clone().unwrap_or_else(|| self.name_stem());
        let derived = || Uuid::new_v5(&UUID_NAMESPACE, identity.as_bytes()).to_string();
        self.uuid.clone().unwrap_or_else(derived)
    }

    pub fn networks(&self, in_pod: bool) -> Vec<NetworkRequest> {
        let default = || Vec::from_iter(in_pod.then(|| NetworkRequest::new(Binding::Bridge)));
        self.networks.clone().unwrap_or_else(default)
    }
}

#[test]
fn a_vm_is_known_by_the_file_that_keeps_its_changes() {
    let plan = |disk: &str| Plan {
        disks: vec![disk.parse().unwrap()],
        ..Plan::new(Boot::Firmware(None))
    };
    assert_eq!(
        plan("/images/debian_12.4 (1).qcow2").name_stem(),
        "debian-12-4-1"
    );
    assert_eq!(plan("size=1G").name_stem(), "vm");
    let web = plan("debian.qcow2,overlay=web.qcow2").uuid();
    assert_eq!(web, "e1262d90-7dc4-5979-bf1e-b6d7c6a62e87");
    assert_ne!(web, plan("debian.qcow2,overlay=db.qcow2").uuid());
}

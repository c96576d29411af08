//! The VM that the user asked for, whether by flags or by a manifest.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use launcher::{Binding, NetworkRequest};
use uuid::Uuid;

use crate::cpu_model::CpuModel;
use crate::credentials::CredentialSource;
use crate::disk::Disk;
use crate::exec::ProcessDefaults;
use crate::firmware::Firmware;
use crate::locate;
use crate::network::PublishedPort;
use crate::registry::NameLock;
use crate::share::Share;
use crate::snapshot::SnapshotIndex;

/// Changing this would make cloud-init take every existing VM for a new one.
const UUID_NAMESPACE: Uuid = Uuid::from_u128(0x6875736b_7a1c_4e0b_9d52_3f8e61c0b7a4);

/// A description of a VM, in the user's terms. No file has been opened for it yet.
pub struct Plan {
    pub name: Option<String>,
    /// What a VM without a name is named after, if not its root or its first disk.
    pub named_after: Option<PathBuf>,
    pub hostname: Option<String>,
    /// The pod's subdomain, in which the guest also looks for short names.
    pub subdomain: Option<String>,
    /// Whether messages should name the fields of a manifest, and not flags.
    pub is_from_manifest: bool,
    pub cpus: u8,
    /// How many vCPUs the running VM can be resized to.
    pub max_cpus: Option<u8>,
    pub sockets: Option<u8>,
    /// It takes the place of `smt`, for more than two threads.
    pub threads_per_core: Option<u8>,
    pub smt: bool,
    /// By default the guest sees all that the host's processor has.
    pub cpu_model: Option<CpuModel>,
    pub memory_mib: Option<u64>,
    /// How much memory the running VM can be resized to.
    pub max_memory_mib: Option<u64>,
    pub uuid: Option<String>,
    pub serial_number: Option<String>,
    pub boot: Boot,
    pub firmware: Firmware,
    /// The file that keeps the UEFI variables. It is made if it is not there.
    pub uefi_vars: Option<PathBuf>,
    /// Whether the VM has a screen, which is served by VNC in the VM's folder.
    pub display: bool,
    /// Whether that screen has a tablet.
    pub tablet: bool,
    /// Files that the guest reads through fw_cfg, by name.
    pub fw_cfg: Vec<(String, Vec<u8>)>,
    pub balloon: Option<spec::Balloon>,
    pub huge_pages: spec::HugePages,
    /// The host's CPU that each vCPU is pinned to.
    pub vcpu_affinity: Vec<u16>,
    pub pci_layout: spec::PciLayout,
    /// A clone gets these by hotplug, beside the snapshot's.
    pub disks: Vec<Disk>,
    /// A clone's start with one for each of the snapshot's. It gets the rest by hotplug.
    pub shares: Vec<Share>,
    /// Whether folders can be shared later. With `shares` they always can.
    pub shared_memory: bool,
    /// How many devices the running VM has room for. By default, a few more than it starts with.
    pub max_devices: Option<u8>,
    /// With an action, the VM has a watchdog.
    pub watchdog: Option<spec::WatchdogAction>,
    /// Whether the first disk becomes the root when the kernel's arguments name none.
    pub first_disk_is_root: bool,
    /// `None` means a bridged interface in a pod, and no interface elsewhere.
    pub networks: Option<Vec<NetworkRequest>>,
    pub published_ports: Vec<PublishedPort>,
    /// These take the place of the host's.
    pub dns_servers: Vec<IpAddr>,
    pub process: ProcessDefaults,
    /// Whether `husk-agent`, and not DHCP, sets the guest's network up.
    pub agent_network: bool,
    /// Whether the guest gets an entropy device.
    pub rng: bool,
    /// Whether the serial console is copied to the output of `husk run`.
    pub shows_console: bool,
    /// The SSH keys and passwords that the guest's agent keeps set.
    pub credentials: Vec<CredentialSource>,
    pub grace_period: Option<Duration>,
    /// Whether the guest waits for `husk resume` before it boots.
    pub starts_paused: bool,
}

/// How the guest starts.
pub enum Boot {
    /// It goes on from a snapshot.
    Snapshot {
        folder: PathBuf,
        index: Box<SnapshotIndex>,
    },
    /// Firmware boots a drive.
    Drive,
    Kernel(Kernel),
}

/// A kernel that is given as a file. It needs no firmware.
pub struct Kernel {
    pub kernel: PathBuf,
    pub initrd: Option<PathBuf>,
    /// Added to the kernel's command line.
    pub arguments: String,
    /// With one, `husk-agent` is the guest's init.
    pub root: Option<Root>,
    /// Where the kernel's modules are, for `root`.
    pub modules: Option<PathBuf>,
}

/// The root of a guest whose init is `husk-agent`.
pub enum Root {
    /// It is packed, and unpacked into the guest's memory.
    Folder(PathBuf),
    /// The ext4 disk of an OCI image, which is the VM's first.
    Image,
}

impl Kernel {
    /// The kernel's modules as a share, so that the guest can load those that were not packed.
    pub fn share_of_modules(&self) -> anyhow::Result<Option<Share>> {
        let Some(folder) = locate::modules(&self.kernel, self.modules.as_deref())? else {
            return Ok(None);
        };
        let release = locate::release_of(&self.kernel)?;
        Ok(release.map(|it| Share::mounted(folder, &format!("/lib/modules/{it}"), true)))
    }
}

impl Boot {
    /// Whether the guest's init is `husk-agent`, which is then certain to start.
    pub fn has_agent_as_init(&self) -> bool {
        matches!(self, Self::Kernel(Kernel { root: Some(_), .. }))
    }
}

impl Plan {
    /// One vCPU, the default memory, and no disks.
    pub fn new(boot: Boot) -> Self {
        Self {
            name: None,
            named_after: None,
            hostname: None,
            subdomain: None,
            is_from_manifest: false,
            cpus: 1,
            max_cpus: None,
            sockets: None,
            threads_per_core: None,
            smt: false,
            cpu_model: None,
            memory_mib: None,
            max_memory_mib: None,
            uuid: None,
            serial_number: None,
            agent_network: boot.has_agent_as_init(),
            first_disk_is_root: matches!(boot, Boot::Kernel(Kernel { root: None, .. })),
            boot,
            firmware: Firmware::Auto,
            uefi_vars: None,
            display: false,
            tablet: false,
            fw_cfg: Vec::new(),
            balloon: None,
            huge_pages: spec::HugePages::None,
            vcpu_affinity: Vec::new(),
            pci_layout: spec::PciLayout::RootBus,
            rng: true,
            disks: Vec::new(),
            shares: Vec::new(),
            shared_memory: false,
            max_devices: None,
            watchdog: None,
            networks: None,
            published_ports: Vec::new(),
            dns_servers: Vec::new(),
            process: ProcessDefaults::default(),
            shows_console: true,
            credentials: Vec::new(),
            grace_period: None,
            starts_paused: false,
        }
    }

    /// The file or folder after which the VM is named by default.
    fn primary_file(&self) -> Option<&Path> {
        match &self.boot {
            _ if self.named_after.is_some() => self.named_after.as_deref(),
            Boot::Kernel(Kernel {
                root: Some(Root::Folder(folder)),
                ..
            }) => Some(folder),
            Boot::Snapshot { folder, .. } => Some(folder),
            _ => self.disks.iter().find_map(Disk::primary_file),
        }
    }

    /// Reserves the VM's name. A VM that was given none takes the first free one like its disk's.
    pub fn lock_name(&self) -> anyhow::Result<NameLock> {
        match &self.name {
            Some(name) => NameLock::acquire(name),
            None => NameLock::acquire_first_free(&self.default_name()),
        }
    }

    /// A name for a VM that was given none.
    pub fn default_name(&self) -> String {
        let stem = self
            .primary_file()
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

    /// The system UUID. By default it is derived from the name alone, so it is the same at every
    /// start, and cloud-init does not take the VM for a new one.
    pub fn uuid(&self) -> String {
        let identity = self.name.clone().unwrap_or_else(|| self.default_name());
        let derived = || Uuid::new_v5(&UUID_NAMESPACE, identity.as_bytes()).to_string();
        self.uuid.clone().unwrap_or_else(derived)
    }

    pub(crate) fn needs_shared_memory(&self) -> bool {
        self.shared_memory || !self.shares.is_empty()
    }

    /// The guest's interfaces, in order.
    pub fn networks(&self, in_pod: bool) -> Vec<NetworkRequest> {
        let default = || Vec::from_iter(in_pod.then(|| NetworkRequest::new(Binding::Bridge)));
        let mut networks = self.networks.clone().unwrap_or_else(default);
        networks.retain(|network| network.binding != Binding::None);
        networks
    }
}

#[test]
fn a_vm_is_known_by_the_file_that_keeps_its_changes() {
    let plan = |disk: &str| Plan {
        disks: vec![disk.parse().unwrap()],
        ..Plan::new(Boot::Drive)
    };
    assert_eq!(
        plan("/images/debian_12.4 (1).qcow2").default_name(),
        "debian-12-4-1"
    );
    assert_eq!(plan("size=1G").default_name(), "vm");
    let web = plan("debian.qcow2,overlay=web.qcow2").uuid();
    assert_eq!(web, "e1262d90-7dc4-5979-bf1e-b6d7c6a62e87");
    assert_ne!(web, plan("debian.qcow2,overlay=db.qcow2").uuid());
}

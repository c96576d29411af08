//! The VM that a manifest describes.

use std::str::FromStr;
use std::time::Duration;

use launcher::NetworkRequest;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// What `husk run` needs to start the VM. [`Volumes`](crate::Volumes) finds its files.
#[derive(Clone, Debug, PartialEq)]
pub struct VmDefinition {
    pub name: String,
    /// The name, shortened if it is too long for a label.
    pub id: String,
    pub hostname: String,
    pub subdomain: Option<String>,
    /// cloud-init's instance id, the same at every start.
    pub instance_id: String,
    pub version: MachineVersion,
    /// Processors, memory, UUID and serial number. The rest has its default.
    pub config: spec::MachineConfig,
    pub max_memory_mib: Option<u64>,
    pub cpu_pinning: Option<CpuPinning>,
    pub firmware: Firmware,
    /// Without it, the firmware boots a disk.
    pub kernel: Option<KernelBoot>,
    /// Ignition's configuration, which the guest reads through fw_cfg.
    pub ignition: Option<String>,
    pub disks: Vec<Disk>,
    /// The volumes that the guest mounts through virtio-fs, with their names as tags.
    pub shares: Vec<Volume>,
    pub networks: Vec<NetworkRequest>,
    pub devices: Devices,
    pub credentials: Vec<Credential>,
    pub grace_period: Duration,
    pub starts_paused: bool,
}

/// The rules by which a manifest becomes a machine. A guest that is installed on a disk depends on
/// them, so a VM can stay with those that it was made under.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MachineVersion {
    /// Husk's first release: devices on the root bus, an identity made of the name alone, files on
    /// FAT, and no device that the manifest does not ask for.
    V1 = 1,
    /// As in KubeVirt.
    #[default]
    V2 = 2,
}

impl FromStr for MachineVersion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "1" => Ok(Self::V1),
            "2" => Ok(Self::V2),
            _ => Err(format!("{text:?} is not a machine version: use 1 or 2")),
        }
    }
}

/// Each vCPU has a CPU of the host to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuPinning {
    /// How many CPUs the pod has in all. One more than the vCPUs is for the VMM's other threads.
    pub host_cpus: usize,
}

/// What `firmware.bootloader` asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Firmware {
    Unspecified,
    Bios,
    Uefi {
        secure_boot: bool,
        /// Whether the variables are kept on a claim.
        persistent: bool,
    },
}

/// The devices other than disks, shares and interfaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Devices {
    pub rng: bool,
    pub display: bool,
    pub tablet: bool,
    pub balloon: Option<spec::Balloon>,
    pub watchdog: Option<spec::WatchdogAction>,
    /// Whether the serial console goes to the pod's log.
    pub logs_console: bool,
}

/// An entry of `accessCredentials`. Each has the name of a Secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Credential {
    /// Public keys that go into cloud-init's seed.
    SeedKeys { secret: String },
    /// Public keys that the guest's agent gives to these users.
    AgentKeys { secret: String, users: Vec<String> },
    /// Passwords that the guest's agent sets. Each key of the Secret is the name of a user.
    Passwords { secret: String },
}

impl Credential {
    pub fn secret(&self) -> &str {
        let (Self::SeedKeys { secret }
        | Self::AgentKeys { secret, .. }
        | Self::Passwords { secret }) = self;
        secret
    }
}

/// A kernel that is booted directly, from `firmware.kernelBoot`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelBoot {
    pub kernel: ImageFile,
    pub initrd: Option<ImageFile>,
    pub arguments: String,
}

/// A file that comes in a container image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageFile {
    pub image: String,
    /// Absolute: the file, or the folder in which it is the only one.
    pub path: String,
    pub pull_policy: Option<String>,
    pub pull_secret: Option<String>,
}

/// A disk or CD-ROM drive of the guest, and the volume behind it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Disk {
    /// Only a CD-ROM drive can be without.
    pub volume: Option<Volume>,
    pub bus: spec::DriveBus,
    pub is_cdrom: bool,
    pub read_only: bool,
    /// Whether other VMs may write it at the same time.
    pub shareable: bool,
    /// Whether it bypasses the host's page cache.
    pub direct: bool,
    pub serial: Option<String>,
    pub boot_order: Option<u16>,
    pub queues: Option<u16>,
    pub on_error: spec::OnDiskError,
}

impl Disk {
    /// Whether what the guest writes outlives the pod.
    pub fn is_persistent(&self) -> bool {
        let source = self.volume.as_ref().map(|volume| &volume.source);
        matches!(
            source,
            Some(VolumeSource::Claim {
                ephemeral: false,
                ..
            })
        ) && !self.read_only
    }

    /// The name of its volume, if that can come and go while the VM runs.
    pub fn hotplug_name(&self) -> Option<&str> {
        let Volume { name, source } = self.volume.as_ref()?;
        matches!(
            source,
            VolumeSource::Claim {
                hotpluggable: true,
                ..
            }
        )
        .then_some(name)
    }

    /// Its contents, if it is cloud-init's seed.
    pub fn seed(&self) -> Option<&CloudInit> {
        match &self.volume.as_ref()?.source {
            VolumeSource::CloudInit(seed) => Some(seed),
            _ => None,
        }
    }
}

/// An entry of `spec.volumes`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    pub name: String,
    pub source: VolumeSource,
}

/// Where the contents of a volume come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VolumeSource {
    /// Raw or qcow2, under an overlay that is thrown away.
    ContainerDisk(ImageFile),
    /// Always raw. If `ephemeral`, it lies under an overlay that is thrown away.
    Claim {
        name: String,
        claim: Claim,
        read_only: bool,
        ephemeral: bool,
        hotpluggable: bool,
    },
    /// Blank at each start.
    Empty {
        bytes: u64,
    },
    CloudInit(CloudInit),
    /// Files that the kubelet writes. As a disk, they are a file system with this label.
    Files {
        files: PodFiles,
        label: String,
    },
}

/// What is known of a PersistentVolumeClaim. A pod cannot ask, so it is told.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Claim {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub is_block: Option<bool>,
    /// The size that it asks for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    /// Whether CDI fills it. Then it is never given an empty disk.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_imported: bool,
}

/// A kind of volume whose files the kubelet writes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PodFiles {
    ConfigMap {
        name: String,
        optional: bool,
    },
    Secret {
        name: String,
        optional: bool,
    },
    /// The token, the namespace and the cluster's certificate.
    ServiceAccount {
        name: String,
    },
    /// The `items` of the pod's volume.
    DownwardApi(Vec<Value>),
}

/// The contents of a cloud-init seed disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CloudInit {
    pub kind: SeedKind,
    pub user_data: Option<CloudInitData>,
    pub network_data: Option<CloudInitData>,
}

/// The cloud-init data source that a seed disk is made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SeedKind {
    NoCloud,
    ConfigDrive,
}

/// User data or network data, in the manifest or in a Secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CloudInitData {
    Inline(Vec<u8>),
    /// In the Secret of this name.
    Secret(String),
}

impl VmDefinition {
    /// Those of the disks, then those of the shares.
    pub fn volumes(&self) -> impl Iterator<Item = &Volume> {
        let of_disks = self.disks.iter().filter_map(|disk| disk.volume.as_ref());
        of_disks.chain(&self.shares)
    }
}

//! The VM that a manifest describes.

use std::time::Duration;

use launcher::NetworkRequest;

/// What `husk run` needs to start the VM. [`Volumes`](crate::Volumes) finds its files.
#[derive(Clone, Debug, PartialEq)]
pub struct Machine {
    pub name: String,
    pub hostname: String,
    /// cloud-init's instance id, the same at every start.
    pub instance_id: String,
    /// Processors, memory, UUID and serial number. The rest has its default.
    pub config: spec::MachineConfig,
    /// Without it, the firmware boots a disk.
    pub kernel: Option<KernelBoot>,
    pub disks: Vec<Disk>,
    pub networks: Vec<NetworkRequest>,
    pub rng: bool,
    pub grace_period: Duration,
}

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

#[derive(Clone, Debug, PartialEq)]
pub struct Disk {
    /// How the guest sees it. The path, format and backing images are still to be filled in.
    pub drive: spec::Drive,
    pub volume: Volume,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    pub name: String,
    pub source: VolumeSource,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VolumeSource {
    /// Raw or qcow2, under an overlay that is thrown away.
    ContainerDisk(ImageFile),
    /// Always raw. If `ephemeral`, it lies under an overlay that is thrown away.
    Claim {
        name: String,
        read_only: bool,
        ephemeral: bool,
    },
    /// Blank at each start.
    Empty {
        bytes: u64,
    },
    CloudInit(CloudInit),
    /// A file system with this label, which holds a file for each key.
    ConfigMap {
        name: String,
        optional: bool,
        label: String,
    },
    /// As for `ConfigMap`.
    Secret {
        name: String,
        optional: bool,
        label: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CloudInit {
    pub kind: SeedKind,
    pub user_data: Option<Data>,
    pub network_data: Option<Data>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SeedKind {
    NoCloud,
    ConfigDrive,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Data {
    Inline(Vec<u8>),
    /// In the Secret of this name.
    Secret(String),
}

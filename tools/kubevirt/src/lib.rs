//! KubeVirt's `VirtualMachineInstance` and `VirtualMachine`, without KubeVirt.
//!
//! [`Manifest::read_all`] checks every field: each is honoured, noted or refused. Each [`Vm`] of the
//! result can then be made a pod, in which `husk run` reads the instance again with
//! [`Manifest::read_to_run`], and takes its [`VmDefinition`].
//!
//! Nothing here talks to a cluster. What a VM depends on there, such as the volume mode of a claim,
//! is looked up among the objects that the caller passes in.

// Reading YAML.
mod diagnostic;
mod field;
mod line_index;
mod quantity;
mod yaml;

// What a VM is, and what it refers to.
mod command;
mod context;
mod machine;
mod names;
mod references;
mod user_data;
mod volumes;

// The parts of an instance.
mod credentials;
mod domain;
mod instancetype;
mod network;
mod probe;
mod storage;

// Whole objects, and what becomes of them.
mod document;
mod in_cluster;
mod instance;
mod render;
mod vm;

pub use command::{HUSK_PATH, VM_CONTAINER};
pub use context::ReadOptions;
pub use diagnostic::{Diagnostic, ManifestError};
pub use document::{Manifest, Source};
pub use in_cluster::check_instancetype;
pub use launcher::Binding;
pub use machine::{
    Claim, CloudInit, CloudInitData, CpuPinning, Credential, Devices, Disk, Firmware, ImageFile,
    KernelBoot, MachineVersion, PodFiles, SeedKind, VmDefinition, Volume, VolumeSource,
};
pub use names::{drive_id, id as label_value, is_valid as is_valid_name};
pub use quantity::thousandths;
pub use render::{DEFAULT_IMAGE, INSTANCE_ANNOTATION, NAMESPACE_VARIABLE, RenderOptions};
pub use user_data::user_data_problem;
pub use vm::Vm;
pub use volumes::{VOLUMES_FOLDER, Volumes, stage};
pub use yaml::MAX_SIZE;

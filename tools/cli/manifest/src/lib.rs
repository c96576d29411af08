//! KubeVirt's `VirtualMachineInstance` and `VirtualMachine`, without KubeVirt.
//!
//! [`Manifest::read`] checks every field: each is honoured, noted or refused. `husk render` turns
//! the result into a pod, in which `husk run` reads the instance again and takes its [`Machine`].

mod document;
mod domain;
mod field;
mod instance;
mod lines;
mod machine;
mod network;
mod quantity;
mod render;
mod storage;
mod volumes;
mod yaml;

pub use document::{Manifest, Refusal};
pub use field::Finding;
pub use machine::{
    CloudInit, Data, Disk, ImageFile, KernelBoot, Machine, SeedKind, Volume, VolumeSource,
};
pub use render::{DEFAULT_IMAGE, RenderOptions};
pub use volumes::{VOLUMES_FOLDER, Volumes, stage};
pub use yaml::MAX_SIZE;

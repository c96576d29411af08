//! Finds the files behind a manifest's disks.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use manifest::{
    CloudInitData, Credential, MachineVersion, SeedKind, VmDefinition, Volume, VolumeSource,
    Volumes,
};
use spec::DiskFormat;

use super::claim;
use crate::credentials;
use crate::disk::{Disk, DiskSource, Image, WriteMode};
use crate::seed::{CloudInit, SeedFormat};

pub fn plan(wanted: &manifest::Disk, machine: &VmDefinition, volumes: &Volumes) -> Result<Disk> {
    let mut disk = match &wanted.volume {
        Some(volume) => contents(volume, wanted, machine, volumes)?,
        None => Disk::cdrom(DiskSource::Empty),
    };
    if wanted.read_only {
        disk.write_mode = WriteMode::ReadOnly;
    }
    Ok(Disk {
        id: wanted.hotplug_name().map(manifest::drive_id),
        bus: wanted.bus,
        cdrom: wanted.is_cdrom,
        iso: machine.version != MachineVersion::V1,
        shareable: wanted.shareable,
        serial: wanted.serial.clone(),
        boot_order: wanted.boot_order,
        queues: wanted.queues,
        direct: wanted.direct,
        on_error: wanted.on_error,
        ..disk
    })
}

/// A disk with a volume's source, write mode and size.
fn contents(
    Volume { name, source }: &Volume,
    wanted: &manifest::Disk,
    machine: &VmDefinition,
    volumes: &Volumes,
) -> Result<Disk> {
    Ok(match source {
        VolumeSource::Empty { bytes } => Disk {
            size: Some(*bytes),
            ..Disk::new(DiskSource::Empty, WriteMode::Ephemeral)
        },
        VolumeSource::ContainerDisk(file) => {
            let path = volumes.container_disk(name, file)?;
            let format = container_disk_format(&path)?;
            Disk::new(image(path, format), WriteMode::Ephemeral)
        }
        VolumeSource::Claim {
            claim, ephemeral, ..
        } => {
            let (path, size) = claim::find_disk(&volumes.path(name)?, claim, wanted)?;
            let write_mode = match (ephemeral, size) {
                (true, _) => WriteMode::Ephemeral,
                (false, Some(_)) => WriteMode::Create,
                (false, None) => WriteMode::Write,
            };
            Disk {
                size,
                ..Disk::new(image(path, DiskFormat::Raw), write_mode)
            }
        }
        VolumeSource::CloudInit(seed) => Disk::seed(cloud_init(name, seed, machine, volumes)?),
        VolumeSource::Files { label, .. } => {
            let (label, files) = (label.clone(), Volumes::files(&volumes.path(name)?)?);
            Disk::new(DiskSource::Files { label, files }, WriteMode::ReadOnly)
        }
    })
}

fn image(path: PathBuf, format: DiskFormat) -> DiskSource {
    DiskSource::Images(vec![Image::new(path, Some(format))])
}

/// No guest can write to a container image, so its contents can be trusted. Its file's extension
/// is often wrong.
fn container_disk_format(path: &Path) -> Result<DiskFormat> {
    let format = crate::disk::format_by_contents(path)?;
    if format == DiskFormat::Qcow2 {
        let file = File::open(path)?;
        if let Some(backing) = qcow2::Header::read(&file)?.backing_name(&file) {
            bail!(
                "a containerDisk must be whole, and this one needs {backing:?}; `qemu-img convert` merges them"
            );
        }
    }
    Ok(format)
}

fn cloud_init(
    volume: &str,
    seed: &manifest::CloudInit,
    machine: &VmDefinition,
    volumes: &Volumes,
) -> Result<CloudInit> {
    let user_data = volumes.user_data(volume, seed)?;
    // Data that is in the manifest was looked at when that was read.
    if let Some(CloudInitData::Secret(secret)) = &seed.user_data
        && let Some(problem) = user_data.as_deref().and_then(manifest::user_data_problem)
    {
        log::warn!("note: the user data in the Secret {secret}: {problem}");
    }
    let mut ssh_keys = Vec::new();
    for credential in &machine.credentials {
        if let Credential::SeedKeys { secret } = credential {
            let keys = volumes
                .credentials(secret)
                .and_then(|folder| credentials::public_keys(&folder));
            ssh_keys.extend(keys.context("accessCredentials")?);
        }
    }
    Ok(CloudInit {
        format: match seed.kind {
            SeedKind::NoCloud => SeedFormat::Nocloud,
            SeedKind::ConfigDrive => SeedFormat::Configdrive,
        },
        user_data,
        network_data: volumes.network_data(volume, seed)?,
        instance_id: Some(machine.instance_id.clone()),
        ssh_keys,
    })
}

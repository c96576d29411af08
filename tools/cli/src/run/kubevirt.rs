//! Makes a plan from a KubeVirt manifest.

use std::path::Path;

use anyhow::{Context, Result, bail};
use manifest::{Machine, SeedKind, Volume, VolumeSource, Volumes};
use spec::DiskFormat;

use super::disk::{Access, Disk, Image, Source};
use super::plan::{Boot, Kernel, Plan};
use super::seed::{CloudInit, SeedFormat};
use crate::commands::render;

pub fn plan(path: &Path, volumes: &Volumes) -> Result<Plan> {
    let manifest = render::read(path)?;
    let machines: Vec<_> = manifest.machines().collect();
    let [machine] = machines[..] else {
        bail!(
            "{} holds {} VMs, and `husk run` runs one",
            path.display(),
            machines.len()
        );
    };
    let boot = match &machine.kernel {
        None => Boot::Firmware(None),
        Some(boot) => Boot::Kernel(Kernel {
            kernel: volumes
                .kernel_file(&boot.kernel)
                .context("cannot find the kernel")?,
            initrd: boot
                .initrd
                .as_ref()
                .map(|file| volumes.kernel_file(file))
                .transpose()
                .context("cannot find the initrd")?,
            arguments: boot.arguments.clone(),
            rootfs: None,
            modules: None,
        }),
    };
    let disks = machine
        .disks
        .iter()
        .map(|manifest::Disk { drive, volume }| {
            let (source, access, size) = contents(volume, machine, volumes).with_context(|| {
                format!(
                    "cannot use the volume {} (--volumes says where to look)",
                    volume.name
                )
            })?;
            Ok(Disk {
                source,
                access: if drive.read_only() {
                    Access::ReadOnly
                } else {
                    access
                },
                size,
                serial: drive.serial.clone(),
                boot_order: drive.boot_order,
                queues: drive.num_queues,
                direct: drive.direct,
                on_error: drive.on_error,
            })
        });
    let config = &machine.config;
    Ok(Plan {
        name: Some(machine.name.replace('.', "-")),
        hostname: Some(machine.hostname.clone()),
        cpus: config.vcpu_count,
        sockets: config.sockets,
        smt: config.smt,
        memory_mib: Some(config.mem_size_mib),
        uuid: config.uuid.clone(),
        serial_number: config.serial_number.clone(),
        disks: disks.collect::<Result<_>>()?,
        // KubeVirt leaves the root to the kernel's arguments, and a guest may have none on a disk.
        first_disk_is_root: false,
        networks: Some(machine.networks.clone()),
        rng: machine.rng,
        grace_period: Some(machine.grace_period),
        ..Plan::new(boot)
    })
}

fn contents(
    Volume { name, source }: &Volume,
    machine: &Machine,
    volumes: &Volumes,
) -> Result<(Source, Access, Option<u64>)> {
    let image = |path, format| Source::Images(vec![Image::new(path, format)]);
    let (source, access) = match source {
        VolumeSource::Empty { bytes } => {
            return Ok((Source::Empty, Access::ThrowAway, Some(*bytes)));
        }
        VolumeSource::ContainerDisk(file) => {
            let path = volumes.container_disk(name, file)?;
            // No guest can write to a container image, and the names in them mean little.
            let format = super::disk::format_by_contents(&path)?;
            (image(path, Some(format)), Access::ThrowAway)
        }
        VolumeSource::Claim { ephemeral, .. } => {
            let access = if *ephemeral {
                Access::ThrowAway
            } else {
                Access::Write
            };
            (image(volumes.claim(name)?, Some(DiskFormat::Raw)), access)
        }
        VolumeSource::CloudInit(seed) => {
            let cloud_init = CloudInit {
                format: match seed.kind {
                    SeedKind::NoCloud => SeedFormat::Nocloud,
                    SeedKind::ConfigDrive => SeedFormat::Configdrive,
                },
                user_data: volumes.user_data(name, seed)?,
                network_data: volumes.network_data(name, seed)?,
                instance_id: Some(machine.instance_id.clone()),
                ssh_keys: Vec::new(),
            };
            (Source::Seed(cloud_init), Access::ReadOnly)
        }
        VolumeSource::ConfigMap { label, .. } | VolumeSource::Secret { label, .. } => {
            let files = volumes.files(name)?.into_iter().collect();
            (
                Source::Files {
                    label: label.clone(),
                    files,
                },
                Access::ReadOnly,
            )
        }
    };
    Ok((source, access, None))
}

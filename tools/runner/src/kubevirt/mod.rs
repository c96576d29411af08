//! Makes a plan from a KubeVirt manifest.

mod claim;
mod disks;
mod pinning;

use std::path::Path;

use anyhow::{Context, Result};
use manifest::{
    Credential, MachineVersion, VOLUMES_FOLDER, VmDefinition, Volume, VolumeSource, Volumes,
};
use spec::PciLayout;

use crate::credentials::CredentialSource;
use crate::disk::Disk;
use crate::firmware::Firmware;
use crate::plan::{Boot, Kernel, Plan};
use crate::share::Share;

/// The file in which Ignition looks for its configuration on QEMU.
const IGNITION_FILE: &str = "opt/com.coreos/config";

/// The plan for one VM of a manifest, whose pod has mounted its volumes at `volumes`.
pub fn plan(machine: &VmDefinition, volumes: &Volumes) -> Result<Plan> {
    let disks = machine.disks.iter().map(|it| disk(it, machine, volumes));
    let shares = machine
        .shares
        .iter()
        .map(|volume| share(volume, volumes).with_context(|| cannot_use(&volume.name, volumes)));
    let (firmware, uefi_vars) = match machine.firmware {
        manifest::Firmware::Bios if machine.kernel.is_none() => (Firmware::Bios, None),
        manifest::Firmware::Uefi {
            secure_boot,
            persistent,
        } => (
            if secure_boot {
                Firmware::UefiSecure
            } else {
                Firmware::Uefi
            },
            (persistent.then(|| volumes.uefi_variables()).transpose())
                .context("efi.persistent: cannot use the claim for the variables")?,
        ),
        _ => (Firmware::Auto, None),
    };
    let ignition = machine.ignition.iter();
    let (config, devices) = (&machine.config, &machine.devices);
    Ok(Plan {
        name: Some(machine.id.replace('.', "-")),
        hostname: Some(machine.hostname.clone()),
        subdomain: machine.subdomain.clone(),
        is_from_manifest: true,
        cpus: config.vcpu_count,
        max_cpus: config.max_vcpu_count,
        sockets: config.sockets,
        smt: config.smt,
        threads_per_core: config.threads_per_core,
        vcpu_affinity: pinning::choose_cpus(machine)?,
        memory_mib: Some(config.mem_size_mib),
        max_memory_mib: machine.max_memory_mib,
        huge_pages: config.huge_pages,
        uuid: config.uuid.clone(),
        serial_number: config.serial_number.clone(),
        firmware,
        uefi_vars,
        fw_cfg: Vec::from_iter(ignition.map(|text| (IGNITION_FILE.into(), text.clone().into()))),
        pci_layout: match machine.version {
            MachineVersion::V1 => PciLayout::RootBus,
            MachineVersion::V2 => PciLayout::RootPorts,
        },
        disks: disks.collect::<Result<_>>()?,
        // KubeVirt leaves the root to the kernel's arguments, and a guest may have none on a disk.
        first_disk_is_root: false,
        shares: shares.collect::<Result<_>>()?,
        networks: Some(machine.networks.clone()),
        rng: devices.rng,
        display: devices.display,
        tablet: devices.tablet,
        balloon: devices.balloon,
        watchdog: devices.watchdog,
        shows_console: devices.logs_console,
        credentials: agent_credentials(machine, volumes).context("accessCredentials")?,
        grace_period: Some(machine.grace_period),
        starts_paused: machine.starts_paused,
        ..Plan::new(boot(machine, volumes).context("firmware.kernelBoot")?)
    })
}

/// The disk of the hotpluggable volume `name`, to attach to a VM that was started without it.
pub fn hotpluggable_disk(machine: &VmDefinition, name: &str, volumes: &Volumes) -> Result<Disk> {
    let found = machine
        .disks
        .iter()
        .find(|it| it.hotplug_name() == Some(name));
    let found =
        found.with_context(|| format!("the manifest has no hotpluggable volume {name:?}"))?;
    disk(found, machine, volumes)
}

fn disk(wanted: &manifest::Disk, machine: &VmDefinition, volumes: &Volumes) -> Result<Disk> {
    let name = wanted.volume.as_ref().map_or("", |volume| &volume.name);
    disks::plan(wanted, machine, volumes).with_context(|| cannot_use(name, volumes))
}

/// In a pod the folder is no choice of the user's, so the flag is not worth a mention.
fn cannot_use(volume: &str, volumes: &Volumes) -> String {
    let is_in_pod = volumes.0 == Path::new(VOLUMES_FOLDER) && launcher::in_pod();
    let hint = if is_in_pod {
        ""
    } else {
        " (--volumes says where to look)"
    };
    format!("cannot use the volume {volume}{hint}")
}

fn boot(machine: &VmDefinition, volumes: &Volumes) -> Result<Boot> {
    let Some(boot) = &machine.kernel else {
        return Ok(Boot::Drive);
    };
    let initrd = boot.initrd.as_ref().map(|file| volumes.kernel_file(file));
    Ok(Boot::Kernel(Kernel {
        kernel: (volumes.kernel_file(&boot.kernel)).context("cannot find the kernel")?,
        initrd: initrd.transpose().context("cannot find the initrd")?,
        arguments: boot.arguments.clone(),
        root: None,
        modules: None,
    }))
}

fn share(Volume { name, source }: &Volume, volumes: &Volumes) -> Result<Share> {
    Ok(Share {
        mount_point: None,
        tag: name.clone(),
        folder: volumes.path(name)?,
        read_only: !matches!(
            source,
            VolumeSource::Claim {
                read_only: false,
                ..
            }
        ),
    })
}

fn agent_credentials(machine: &VmDefinition, volumes: &Volumes) -> Result<Vec<CredentialSource>> {
    let mut sources = Vec::new();
    for credential in &machine.credentials {
        let folder = volumes.credentials(credential.secret())?;
        match credential {
            Credential::SeedKeys { .. } => {}
            Credential::AgentKeys { users, .. } => sources.push(CredentialSource::SshKeys {
                folder,
                users: users.clone(),
            }),
            Credential::Passwords { .. } => sources.push(CredentialSource::Passwords { folder }),
        }
    }
    Ok(sources)
}

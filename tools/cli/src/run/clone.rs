//! Prepares a clone of a snapshot. The snapshot is only read: each disk gets a throw-away overlay.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use launcher::{Binding, NetworkRequest};
use rustix::fs::OFlags;
use spec::{BackingImage, DiskFormat, Drive, DriveOverride, MemoryBackend, MemoryBackendType};
use spec::{NetworkInterface, NetworkOverride, SnapshotLoad, VmConfig};

use super::disk::qcow2;
use super::loans::{self, Loans};
use super::plan::{Boot, Plan};
use crate::api::Api;
use crate::snapshot::{Entry, Index, MEMORY, Place, STATE, Stamp};

/// What the VMM restores from.
pub struct Restore {
    state: File,
    memory: File,
    drive_overrides: Vec<DriveOverride>,
}

/// `networks` are the user's, if any, in place of the snapshot's.
pub fn plan(folder: PathBuf, networks: &[NetworkRequest]) -> Result<Plan> {
    let index = Box::new(Index::read(&folder)?);
    let count = |networks: &[NetworkRequest]| {
        networks
            .iter()
            .filter(|network| network.binding != Binding::None)
            .count()
    };
    let saved = count(&index.recipe.networks);
    ensure!(
        networks.is_empty() || count(networks) == saved,
        "the snapshot has {saved} network interfaces, and so must a clone"
    );
    Ok(Plan {
        networks: Some(index.recipe.networks.clone()),
        agent_network: index.recipe.agent_network,
        ..Plan::new(Boot::Snapshot { folder, index })
    })
}

/// Gives the configuration that the clone will have.
pub fn prepare(folder: &Path, index: &Index, loans: &mut Loans) -> Result<(VmConfig, Restore)> {
    let open = |name: &Path| loans::open(&folder.join(name), OFlags::RDONLY);
    for Entry { name, place } in &index.files {
        let file = match place {
            Place::Inside { file } => open(file)?,
            Place::Outside { path, stamp } => {
                let file = open(path).context("the snapshot needs a file outside it")?;
                ensure!(
                    Stamp::of(&file)? == *stamp,
                    "{} has changed since the snapshot was made",
                    path.display()
                );
                file
            }
        };
        loans.add(name, file);
    }
    let mut config = index.recipe.config.clone();
    let written = config.drives.iter_mut().filter(|drive| !drive.read_only());
    let drive_overrides = written
        .map(|drive| cover(drive, loans))
        .collect::<Result<_>>()?;
    Ok((
        config,
        Restore {
            state: open(STATE.as_ref())?,
            memory: open(MEMORY.as_ref())?,
            drive_overrides,
        },
    ))
}

impl Restore {
    pub fn start(self, api: &Api, interfaces: Vec<NetworkInterface>) -> Result<()> {
        let lend = |part, file: &File| {
            let name = format!("the snapshot's {part}");
            api.lend(&name, file.as_fd()).map(|()| name)
        };
        let rejoin = |NetworkInterface {
                          iface_id,
                          host_dev_name,
                          ..
                      }| NetworkOverride {
            iface_id,
            host_dev_name,
        };
        let load = SnapshotLoad {
            snapshot_path: lend(STATE, &self.state)?,
            mem_backend: Some(MemoryBackend {
                backend_type: MemoryBackendType::File,
                backend_path: lend(MEMORY, &self.memory)?,
            }),
            resume_vm: true,
            network_overrides: interfaces.into_iter().map(rejoin).collect(),
            drive_overrides: self.drive_overrides,
            ..SnapshotLoad::default()
        };
        api.put("/snapshot/load", &load).map(drop)
    }
}

fn cover(drive: &mut Drive, loans: &mut Loans) -> Result<DriveOverride> {
    let path = drive.path_on_host.take().unwrap_or_default();
    let mut saved: &File = loans
        .get(&path)
        .with_context(|| format!("the snapshot lacks the disk {path}"))?;
    let size = match drive.format {
        DiskFormat::Raw => saved.seek(SeekFrom::End(0))?,
        DiskFormat::Qcow2 => qcow2::Header::read(saved)
            .context("a disk of the snapshot is damaged")?
            .size(),
    };
    let overlay = loans.scratch_file()?;
    qcow2::create(&overlay, size, Some(("snapshot".as_ref(), drive.format)))?;
    let path_on_host = loans.add(format!("overlay of {}", drive.drive_id), overlay);
    drive.backing.insert(
        0,
        BackingImage {
            path,
            format: drive.format,
            data_file: drive.data_file.take(),
        },
    );
    (drive.path_on_host, drive.format) = (Some(path_on_host.clone()), DiskFormat::Qcow2);
    let (format, backing) = (Some(drive.format), Some(drive.backing.clone()));
    Ok(DriveOverride {
        drive_id: drive.drive_id.clone(),
        path_on_host,
        format,
        backing,
    })
}

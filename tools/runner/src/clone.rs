//! Prepares a clone of a snapshot. The snapshot is only read: each disk gets an ephemeral overlay.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use client::Client;
use rustix::fs::OFlags;
use spec::{BackingImage, DiskFormat, Drive, DriveOverride, MemoryBackend, MemoryBackendType};
use spec::{NetworkInterface, NetworkOverride, PathOverride, SnapshotLoad, Unplug, VmConfig};

use crate::disk::{Disk, direct};
use crate::network;
use crate::passed_fds::{self, PassedFds};
use crate::plan::{Boot, Plan};
use crate::resources::choose_id;
use crate::seed::GuestIdentity;
use crate::share::Share;
use crate::snapshot::{FileEntry, FileLocation, FileStamp, MEMORY_FILE, STATE_FILE, SnapshotIndex};

/// How long a clone has to give up an interface that it does not keep, before it is taken away.
const UNPLUG_TIMEOUT_MS: u64 = 10_000;

/// A snapshot's state and memory, opened, and the overlays that the clone's drives use instead.
pub(crate) struct RestoreFiles {
    state: File,
    memory: File,
    drive_overrides: Vec<DriveOverride>,
    /// A clone keeps its UEFI variables in no file.
    uefi_vars_override: Option<PathOverride>,
    shared_memory: bool,
    saved_interfaces: Vec<NetworkInterface>,
}

/// The plan for a clone of the snapshot in `folder`.
pub fn plan(folder: PathBuf) -> Result<Plan> {
    let index = Box::new(SnapshotIndex::read(&folder)?);
    Ok(Plan {
        networks: Some(index.run_config.networks.clone()),
        agent_network: index.run_config.agent_network,
        shares: index.run_config.shares.clone(),
        process: index.run_config.process.clone(),
        ..Plan::new(Boot::Snapshot { folder, index })
    })
}

/// Gives a clone more folders. One with the tag of a folder in the snapshot takes that one's place.
pub fn add_shares(plan: &mut Plan, shares: Vec<Share>) -> Result<()> {
    for (index, share) in shares.iter().enumerate() {
        let tag = &share.tag;
        let is_new = shares[..index].iter().all(|earlier| earlier.tag != *tag);
        ensure!(is_new, "two folders are shared as {tag:?}");
        match plan.shares.iter_mut().find(|saved| saved.tag == *tag) {
            Some(saved) => *saved = share.clone(),
            None => plan.shares.push(share.clone()),
        }
    }
    Ok(())
}

/// Opens the snapshot's files, and gives the configuration that the clone will have.
pub(crate) fn prepare(
    folder: &Path,
    index: &SnapshotIndex,
    wants_shared_memory: bool,
    fds: &mut PassedFds,
) -> Result<(VmConfig, RestoreFiles)> {
    let open = |name: &Path| passed_fds::open(&folder.join(name), OFlags::RDONLY);
    for FileEntry { name, location } in &index.files {
        let file = match location {
            FileLocation::Inside { file } => open(file)?,
            FileLocation::Outside { path, stamp } => {
                let file = open(path).context("the snapshot needs a file outside it")?;
                ensure!(
                    FileStamp::of(&file)? == *stamp,
                    "{} has changed since the snapshot was made",
                    path.display()
                );
                file
            }
        };
        fds.add(name, file);
    }
    let mut config = index.run_config.config.clone();
    config.machine.shared_memory |= wants_shared_memory;
    let shared_memory = config.machine.shared_memory;
    let writable = config.drives.iter_mut().filter(|drive| !drive.read_only());
    let drive_overrides = writable
        .map(|drive| add_overlay(drive, fds))
        .collect::<Result<_>>()?;
    let uefi = (config.boot_source.as_mut()).and_then(|source| source.uefi.as_mut());
    let vars_path = uefi.and_then(|uefi| uefi.vars_path.take());
    let saved_interfaces = config.network_interfaces.clone();
    Ok((
        config,
        RestoreFiles {
            saved_interfaces,
            uefi_vars_override: vars_path.map(|_| PathOverride::default()),
            state: open(STATE_FILE.as_ref())?,
            memory: open(MEMORY_FILE.as_ref())?,
            drive_overrides,
            shared_memory,
        },
    ))
}

/// Adds the drives that a clone's migration target has beyond the snapshot's. A clone that is
/// restored gets them by hotplug instead, under the same ids.
pub(crate) fn add_disks(
    config: &mut VmConfig,
    disks: &[Disk],
    identity: &GuestIdentity,
    fds: &mut PassedFds,
) -> Result<()> {
    for disk in disks {
        let taken = Vec::from_iter(config.drives.iter().map(|drive| &*drive.drive_id));
        let id = choose_id(None, disk.id_prefix(), &taken)?;
        config.drives.push(disk.prepare(id, identity, fds)?);
    }
    Ok(())
}

impl RestoreFiles {
    /// Has the VMM load the snapshot and resume it, with `interfaces` in place of the saved ones.
    /// Where their numbers differ, the rest are unplugged or plugged.
    pub fn start(self, api: &Client, interfaces: &[NetworkInterface]) -> Result<()> {
        let kept = interfaces.len().min(self.saved_interfaces.len());
        for (saved, given) in self.saved_interfaces.iter().zip(interfaces) {
            ensure!(
                given.vhost_net || !saved.vhost_net,
                "the snapshot's {} has vhost, so the clone's --network needs that option too",
                saved.iface_id
            );
        }
        let mut restored = interfaces[..kept].to_vec();
        for surplus in &self.saved_interfaces[kept..] {
            restored.push(NetworkInterface {
                host_dev_name: network::lend_dead_link(surplus, api)?,
                ..surplus.clone()
            });
        }
        self.load(api, restored.clone())?;
        let route = |it: &NetworkInterface| format!("/network-interfaces/{}", it.iface_id);
        let unplug = Unplug {
            timeout_ms: Some(UNPLUG_TIMEOUT_MS),
            force: true,
        };
        for surplus in &restored[kept..] {
            (api.delete(&route(surplus), &unplug)).context("cannot take the clone's interface")?;
        }
        for added in &interfaces[kept..] {
            (api.put(&route(added), added)).context("cannot give the clone another interface")?;
        }
        Ok(())
    }

    fn load(self, api: &Client, interfaces: Vec<NetworkInterface>) -> Result<()> {
        let name_of = |part| format!("the snapshot's {part}");
        let lend = |part, file: &File| {
            let name = name_of(part);
            api.lend(&name, &[file.as_fd()]).map(|()| name)
        };
        let override_tap = |NetworkInterface {
                                iface_id,
                                host_dev_name,
                                ..
                            }| NetworkOverride {
            iface_id,
            host_dev_name,
        };
        let load = SnapshotLoad {
            snapshot_path: lend(STATE_FILE, &self.state)?,
            mem_backend: Some(MemoryBackend {
                backend_type: MemoryBackendType::File,
                backend_path: lend(MEMORY_FILE, &self.memory)?,
            }),
            resume_vm: true,
            network_overrides: interfaces.into_iter().map(override_tap).collect(),
            drive_overrides: self.drive_overrides,
            uefi_vars_override: self.uefi_vars_override,
            shared_memory: self.shared_memory.then_some(true),
            ..SnapshotLoad::default()
        };
        api.put("/snapshot/load", &load)?;
        // The VMM maps the memory for as long as it needs it. A VMM from before this route keeps
        // both files until it ends.
        for part in [STATE_FILE, MEMORY_FILE] {
            let _ = api.close_lent(&name_of(part));
        }
        Ok(())
    }
}

/// Puts a new ephemeral overlay on top of `drive`, and tells how to ask the VMM for that.
fn add_overlay(drive: &mut Drive, fds: &mut PassedFds) -> Result<DriveOverride> {
    let path = drive.path_on_host.take().unwrap_or_default();
    let mut saved: &File = fds
        .get(&path)
        .with_context(|| format!("the snapshot lacks the disk {path}"))?;
    let size = match drive.format {
        DiskFormat::Raw => saved.seek(SeekFrom::End(0))?,
        DiskFormat::Qcow2 => qcow2::Header::read(saved)
            .context("a disk of the snapshot is damaged")?
            .size(),
    };
    let overlay = fds.scratch_file()?;
    qcow2::create(&overlay, size, Some(("snapshot".as_ref(), drive.format)))?;
    let path_on_host = fds.add(format!("overlay of {}", drive.drive_id), overlay);
    drive.backing.insert(
        0,
        BackingImage {
            path,
            format: drive.format,
            data_file: drive.data_file.take(),
        },
    );
    (drive.path_on_host, drive.format) = (Some(path_on_host.clone()), DiskFormat::Qcow2);
    drive.shareable = false;
    direct::fall_back_if_needed(drive, fds);
    let (format, backing) = (Some(drive.format), Some(drive.backing.clone()));
    Ok(DriveOverride {
        drive_id: drive.drive_id.clone(),
        path_on_host,
        format,
        backing,
        direct: Some(drive.direct),
    })
}

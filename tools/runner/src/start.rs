//! The three ways in which a prepared VMM gets its guest.

use std::sync::Mutex;

use anyhow::{Context, Result};
use client::Client;
use spec::{Action, ActionType, DriveBus, VmConfig};

use crate::clone::RestoreFiles;
use crate::guest::{CloneChanges, GuestOrigin};
use crate::migration::{Incoming, Listener};
use crate::network::Network;
use crate::plan::{Boot, Plan};
use crate::registry::NameLock;
use crate::resources::{DeviceRequest, VmResources};

/// Of a processor's 256 interrupt vectors, Linux has about this many left for virtio devices.
const VECTORS_PER_VCPU: usize = 195;

/// How the guest comes to run.
pub enum Start {
    Boot {
        is_paused: bool,
    },
    /// With the disks and folders that the clone has beyond its snapshot's.
    Restore(RestoreFiles, Vec<DeviceRequest>),
    /// With the ids of the drives that are to be copied.
    Receive(Incoming, Vec<String>),
}

impl Start {
    /// A restore, followed by the hotplug of what `plan` adds to the snapshot.
    pub fn clone_of(files: RestoreFiles, plan: &Plan) -> Result<Self> {
        let mut requests = Vec::new();
        if let Boot::Snapshot { index, .. } = &plan.boot {
            for disk in plan.disks.iter().cloned() {
                requests.push(DeviceRequest::AttachDisk { id: None, disk });
            }
            for share in plan.shares.iter().skip(index.run_config.shares.len()) {
                let share = share.clone().with_absolute_path()?;
                requests.push(DeviceRequest::AttachShare { id: None, share });
            }
        }
        Ok(Self::Restore(files, requests))
    }

    /// What this start means for the set-up of the guest.
    pub fn origin(&self, plan: &Plan, network: &Network) -> GuestOrigin {
        let saved = match (self, &plan.boot) {
            (Self::Receive(..), _) => return GuestOrigin::Migration,
            (_, Boot::Snapshot { index, .. }) => &index.run_config,
            _ => return GuestOrigin::Boot,
        };
        let added = plan
            .disks
            .iter()
            .filter(|it| it.bus == DriveBus::Virtio)
            .count();
        let drives = saved.config.drives.iter();
        let kept = drives.filter(|it| it.bus != Some(DriveBus::Scsi) && !it.cdrom);
        GuestOrigin::Snapshot(CloneChanges {
            saved_shares: saved.shares.clone(),
            disk_count: (added != 0).then(|| kept.count() + added),
            has_new_interfaces: network.devices.len() > saved.config.network_interfaces.len(),
        })
    }

    /// Gives the listener on which the guest is awaited, if it is.
    pub fn begin(
        self,
        name_lock: &NameLock,
        config: VmConfig,
        resources: Option<&Mutex<VmResources>>,
    ) -> Result<Option<Listener>> {
        let api = &name_lock.vm.api;
        match self {
            Self::Boot { is_paused } => {
                warn_of_too_few_vectors(&config);
                configure(api, &config)?;
                let action_type = ActionType::InstanceStart;
                let route = if is_paused {
                    "/actions?paused=true"
                } else {
                    "/actions"
                };
                api.put(route, &Action { action_type })?;
            }
            Self::Restore(files, hotplug) => {
                // Held throughout, so that no `husk snapshot` finds half of the devices.
                let mut resources = resources.map(|it| it.lock().unwrap());
                files.start(api, &config.network_interfaces)?;
                for request in hotplug {
                    let resources = resources.as_mut();
                    (resources
                        .context("a clone can be given devices only where /proc is mounted"))?
                    .handle(request)?;
                }
            }
            Self::Receive(incoming, copy_drives) => {
                configure(api, &config)?;
                return incoming.listen(name_lock, copy_drives).map(Some);
            }
        }
        Ok(None)
    }
}

/// In a pod the VMM is the node's, so it may be of an earlier release than this program.
fn configure(api: &Client, config: &VmConfig) -> Result<()> {
    match api.put("/vm/config", config) {
        Err(error) if error.to_string().contains("unknown field") => Err(error).context(
            "husk-vmm is older than husk, and lacks something that this VM needs; upgrade it, \
             which in a cluster means husk-node",
        ),
        configured => Ok(configured.map(drop)?),
    }
}

/// A disk's queue takes a vector on every vCPU, and its configuration changes take one on any. The
/// devices that Linux finds last go without, and one of those is the agent's. Other guests may
/// share interrupts, so this is no error.
fn warn_of_too_few_vectors(config: &VmConfig) {
    let devices = config.device_count();
    let needed = devices.div_ceil(VECTORS_PER_VCPU.saturating_sub(devices).max(1));
    if usize::from(config.machine.vcpu_count) < needed {
        log::warn!(
            "Linux needs at least {needed} vCPUs for {devices} devices, or it runs out of \
             interrupt vectors and goes without some"
        );
    }
}

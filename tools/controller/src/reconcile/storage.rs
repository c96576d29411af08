//! The DataVolumes and the claims of a VM: making them, and waiting for them.

use anyhow::Result;
use manifest::{Firmware, VolumeSource};
use serde_json::Value;
use subresources::Caller;

use super::{Obstacle, Reconciler};
use crate::cluster::{Access, ApiError};
use crate::kinds::{CLAIM, DATA_SOURCE, DATA_VOLUME, POD};
use crate::object::{Fields, Object};
use crate::resolve::{Resolved, clone_sources};
use crate::rules::LOCAL_CLAIMS;

/// How many sources are followed for one volume, since DataSources can name each other in a circle.
const MAX_SOURCES: usize = 8;

impl Reconciler {
    /// Makes those of the VM's own DataVolumes and claims that are missing. They go with `owner`.
    pub(super) async fn create_storage(
        &self,
        owner: &Object,
        resolved: &Resolved,
    ) -> Result<Result<(), Obstacle>> {
        for mut object in resolved.vm.storage_objects().into_iter().map(Object) {
            let (kind, key) = (
                if object["kind"] == CLAIM.name {
                    CLAIM
                } else {
                    DATA_VOLUME
                },
                object.key(),
            );
            // A claim may have been restored without its DataVolume.
            if self.cluster.get(CLAIM, &key).await?.is_some()
                || self.cluster.get(kind, &key).await?.is_some()
            {
                continue;
            }
            if let Some(obstacle) = self.forbidden_clone(&object, resolved).await? {
                return Ok(Err(obstacle));
            }
            object.set_controller(owner);
            let created = match self.cluster.create(kind, &object).await {
                Err(error) if ApiError::has_code(&error, 404) => Err(Obstacle::new(
                    "FailedCreate",
                    "dataVolumeTemplates need CDI, which is not installed",
                )),
                other => Obstacle::if_refused(other.map(drop))?,
            };
            if created.is_err() {
                return Ok(created);
            }
        }
        Ok(Ok(()))
    }

    /// CDI lets the controller clone from any namespace. So, as in KubeVirt, the VM's service account
    /// must have that right.
    async fn forbidden_clone(
        &self,
        volume: &Object,
        resolved: &Resolved,
    ) -> Result<Option<Obstacle>> {
        let (namespace, account) = (
            volume.namespace(),
            resolved.vm.service_account().unwrap_or("default"),
        );
        let caller = Caller {
            username: format!("system:serviceaccount:{namespace}:{account}"),
            groups: vec![
                "system:authenticated".into(),
                "system:serviceaccounts".into(),
                format!("system:serviceaccounts:{namespace}"),
            ],
            ..Caller::default()
        };
        let mut sources = clone_sources(volume, namespace);
        for _ in 0..MAX_SOURCES {
            let Some((kind, key)) = sources.pop() else {
                return Ok(None);
            };
            let create = |kind| Access::to("create", kind, &key.namespace);
            let clone = Access {
                subresource: "source",
                ..create(DATA_VOLUME)
            };
            if key.namespace != namespace
                && !self.cluster.may(&caller, clone).await?
                && !self.cluster.may(&caller, create(POD)).await?
            {
                let why = format!("the service account {account} may not {clone}");
                return Ok(Some(Obstacle::new("UnauthorizedDataVolumeCreate", why)));
            }
            if kind != DATA_SOURCE {
                continue;
            }
            // One that is made later could point anywhere.
            let Some(found) = self.cluster.get(kind, &key).await? else {
                return Ok(Some(Obstacle::new(
                    "FailedCreate",
                    format!("the DataSource {key} does not exist"),
                )));
            };
            sources.extend(clone_sources(&found, &key.namespace));
        }
        Ok(Some(Obstacle::new(
            "FailedCreate",
            "the DataSources lead in a circle",
        )))
    }
}

fn claim_names(resolved: &Resolved) -> impl Iterator<Item = &str> {
    resolved
        .vm
        .machine()
        .volumes()
        .filter_map(|volume| match &volume.source {
            VolumeSource::Claim { name, .. } => Some(name.as_str()),
            _ => None,
        })
}

/// What the pod has to wait for. Its claims must exist, since their volume modes go into it.
pub fn obstacle(resolved: &Resolved) -> Option<Obstacle> {
    claim_names(resolved).find_map(|name| {
        let phase = resolved
            .find(DATA_VOLUME, name)
            .map(|volume| volume.text("/status/phase"));
        let (reason, message) = match (phase, resolved.find(CLAIM, name)) {
            // A populator binds the claim only when it is full, and wants a pod to choose the node.
            (None | Some("Succeeded" | "PendingPopulation"), Some(_)) => return None,
            (None | Some("Succeeded"), None) => (
                "FailedPvcNotFound",
                format!("the claim {name} does not exist"),
            ),
            (Some("Failed"), _) => (
                "DataVolumeError",
                format!("the DataVolume {name} has failed"),
            ),
            (Some("WaitForFirstConsumer"), _) => (
                "Provisioning",
                format!(
                    "the DataVolume {name} waits for a pod; make it with the annotation \
                     cdi.kubevirt.io/storage.bind.immediate.requested"
                ),
            ),
            _ => (
                "Provisioning",
                format!("the DataVolume {name} is not ready yet"),
            ),
        };
        Some(Obstacle::new(reason, message))
    })
}

/// Why the VM's storage cannot be on two nodes at once, if it cannot.
pub fn migration_obstacle(resolved: &Resolved) -> Option<Obstacle> {
    let machine = resolved.vm.machine();
    if !machine.shares.is_empty() {
        return Some(Obstacle::new(
            "VirtIOFSNotLiveMigratable",
            "it has shared folders",
        ));
    }
    if let Firmware::Uefi {
        persistent: true, ..
    } = machine.firmware
    {
        let why = "the claim of its UEFI variables is not ReadWriteMany";
        return Some(Obstacle::new("PersistentStateNotLiveMigratable", why));
    }
    let is_shared = |mode: &Value| mode == "ReadWriteMany" || mode == "ReadOnlyMany";
    let is_local = |name: &&str| {
        !resolved
            .find(CLAIM, name)
            .is_some_and(|claim| claim.list("/spec/accessModes").iter().any(is_shared))
    };
    let name = claim_names(resolved).find(is_local)?;
    let why = format!("the claim {name} is not ReadWriteMany");
    Some(Obstacle::new(LOCAL_CLAIMS, why))
}

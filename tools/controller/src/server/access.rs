//! Keeps a VM from being a way to what its author could not reach by themselves.
//!
//! The controller makes the pod, with its own rights, and the guest can read all that the pod mounts.

use anyhow::Result;
use manifest::{RenderOptions, Vm};
use subresources::Caller;

use super::Server;
use crate::cluster::Access;
use crate::kinds::{CLAIM, CONFIG_MAP, DATA_VOLUME, Kind, POD, SECRET, SERVICE_ACCOUNT};
use crate::object::{Fields, Object};
use crate::resolve::Resolved;

/// It is outside the `spec`, and yet decides what the guest runs.
pub const IGNITION: &str = "/metadata/annotations/kubevirt.io~1ignitiondata";

/// A verb, a kind, a subresource and a name.
type Need = (&'static str, &'static Kind, &'static str, String);

impl Server {
    /// Requires the caller's own right to each thing that the VM uses, since whoever can change its
    /// user data can read them all.
    pub(super) async fn authorize_changes(
        &self,
        caller: &Caller,
        vm: &Object,
        resolved: &Resolved,
        old: Option<&Object>,
    ) -> Result<()> {
        let mut needed = needs(&resolved.vm)?;
        // Whoever changes only the rest, as to start it, has no say in what the guest runs.
        let is_same = |old: &Object| {
            ["/spec/template", "/spec/dataVolumeTemplates", IGNITION]
                .iter()
                .all(|part| old.at(part) == vm.at(part))
        };
        if needed.is_empty() || old.is_some_and(is_same) {
            return Ok(());
        }
        // A pod of their own could mount the same.
        if self
            .cluster
            .may(caller, Access::to("create", POD, vm.namespace()))
            .await?
        {
            needed.retain(|(_, kind, ..)| *kind == DATA_VOLUME);
        }
        for (verb, kind, subresource, name) in &needed {
            self.require(
                caller,
                Access {
                    subresource,
                    name,
                    ..Access::to(verb, kind, vm.namespace())
                },
            )
            .await?;
        }
        Ok(())
    }
}

fn needs(vm: &Vm) -> Result<Vec<Need>> {
    let (pod, mut all) = (vm.pod(&RenderOptions::default())?, Vec::new());
    let mut get = |kind, name: &str| {
        if !name.is_empty() {
            all.push(("get", kind, "", name.into()));
        }
    };
    for volume in pod.list("/spec/volumes") {
        get(SECRET, volume.text("/secret/secretName"));
        get(CONFIG_MAP, volume.text("/configMap/name"));
        get(CLAIM, volume.text("/persistentVolumeClaim/claimName"));
    }
    for secret in pod.list("/spec/imagePullSecrets") {
        get(SECRET, secret.text("/name"));
    }
    all.extend(
        vm.service_account()
            .map(|name| ("create", SERVICE_ACCOUNT, "token", name.into())),
    );
    if vm
        .storage_objects()
        .iter()
        .any(|object| object["kind"] == DATA_VOLUME.name)
    {
        all.push(("create", DATA_VOLUME, "", String::new()));
    }
    Ok(all)
}

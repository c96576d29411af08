//! The pods of an instance, and what their status says.

use anyhow::Result;
use manifest::{RenderOptions, VM_CONTAINER, Vm};
use serde_json::Value;

use crate::cluster::Cluster;
use crate::kinds::POD;
use crate::object::{Fields, Object};

/// KubeVirt's tools and dashboards know a VM's pod by this name and this label.
pub const POD_PREFIX: &str = "virt-launcher-";
pub const POD_SELECTOR: &str = "kubevirt.io%3Dvirt-launcher";
/// On a pod: the manifest that its `husk run` reads.
pub const MANIFEST: &str = "/metadata/annotations/husk.io~1instance";
pub const MIGRATION_STATE: &str = "/status/migrationState";
/// On a pod: the uid and the name of its instance.
const CREATED_BY: &str = "/metadata/labels/kubevirt.io~1created-by";
const DOMAIN: &str = "/metadata/annotations/kubevirt.io~1domain";

/// The name of the pod that is made for the instance or the migration with this uid. It is the same
/// at each try, so that no crash or retry can make a second pod.
pub fn name_for(instance: &Object, uid: &str) -> String {
    let stem = manifest::label_value(instance.name()).replace('.', "-");
    format!("{POD_PREFIX}{stem}-{}", uid.get(..8).unwrap_or(uid))
}

/// The name of the pod that has the guest.
pub fn current_name(instance: &Object) -> String {
    let state = instance.at(MIGRATION_STATE);
    match state {
        Value::Null => name_for(instance, instance.uid()),
        _ if state["completed"] == true && state["failed"] != true => {
            state.text("/targetPod").into()
        }
        _ => state.text("/sourcePod").into(),
    }
}

pub fn is_migrating(instance: &Object) -> bool {
    instance.has(MIGRATION_STATE) && instance.at(MIGRATION_STATE)["completed"] != true
}

/// Asks the API server for a pod of the instance. Another's pod of that name does not count.
pub async fn fetch(cluster: &Cluster, instance: &Object, name: &str) -> Result<Option<Object>> {
    let pod = cluster.get(POD, &instance.key().sibling(name)).await?;
    Ok(pod.filter(|pod| belongs_to(pod, instance)))
}

/// `kubectl delete --cascade=orphan` takes the owner off a pod whose guest still runs. If the pod
/// were then overlooked, a second guest would start on the same disks.
pub fn belongs_to(pod: &Object, instance: &Object) -> bool {
    pod.is_controlled_by(instance)
        || pod.controller().is_none() && pod.text(CREATED_BY) == instance.uid()
}

pub fn instance_name(pod: &Object) -> &str {
    pod.controller()
        .map_or(pod.text(DOMAIN), |owner| owner.text("/name"))
}

/// The pod that `husk render` would make, under the instance's control.
pub fn render(instance: &Object, vm: &Vm, name: &str, options: &RenderOptions) -> Result<Object> {
    let mut pod = Object(vm.pod(options)?);
    pod.set("/metadata/name", name);
    pod.set("/metadata/labels/kubevirt.io", "virt-launcher");
    pod.set(CREATED_BY, instance.uid());
    pod.set(DOMAIN, instance.name());
    pod.set_controller(instance);
    Ok(pod)
}

/// The entry for the VM's container in a list of the pod. A sidecar may have been put before it.
pub fn vm_container<'a>(pod: &'a Object, list: &str) -> &'a Value {
    let mut entries = pod.list(list).iter();
    entries
        .find(|entry| entry["name"] == VM_CONTAINER)
        .unwrap_or(&Value::Null)
}

fn vm_state(pod: &Object) -> &Value {
    &vm_container(pod, "/status/containerStatuses")["state"]
}

pub fn is_running(pod: &Object) -> bool {
    vm_state(pod).has("/running") && !pod.is_final()
}

/// A sidecar may keep the pod running after the VM has ended.
pub fn has_ended(pod: &Object) -> bool {
    pod.is_final() || vm_state(pod).has("/terminated")
}

/// Why a pod that has ended did not end by its guest's own shutdown, if it did not.
pub fn failure(pod: &Object) -> Option<String> {
    if pod.is_deleting() {
        return Some("its pod was deleted".into());
    }
    if !pod.text("/status/message").is_empty() {
        return Some(pod.text("/status/message").into());
    }
    let ends = states(pod).map(|state| &state["terminated"]);
    let Some(end) = ends
        .into_iter()
        .find(|end| end["exitCode"].as_i64().is_some_and(|code| code != 0))
    else {
        return (pod.phase() == "Failed").then(|| "its pod has failed".into());
    };
    // The message is the end of the log, where Husk's last words follow the console.
    let log = end.text("/message").trim();
    let words = match log.rfind("husk: ") {
        Some(start) => &log[start..],
        None => log.lines().next_back().unwrap_or(end.text("/reason")),
    };
    Some(format!(
        "its pod ended with status {}: {words}",
        end["exitCode"]
    ))
}

/// Why a container cannot be started, as a reason and a message.
pub fn obstacle(pod: &Object) -> Option<(&str, &str)> {
    let is_trouble = |reason: &str| !["", "ContainerCreating", "PodInitializing"].contains(&reason);
    let mut waits = states(pod).map(|state| {
        (
            state.text("/waiting/reason"),
            state.text("/waiting/message"),
        )
    });
    waits.find(|(reason, _)| is_trouble(reason))
}

fn states(pod: &Object) -> impl Iterator<Item = &Value> {
    let inits = pod.list("/status/initContainerStatuses").iter();
    inits.map(|status| &status["state"]).chain([vm_state(pod)])
}

//! The status of a `VirtualMachine`, which mostly repeats its instance's.

use anyhow::Result;
use serde_json::Value;

use super::Reconciler;
use super::hotplug::HOT_VOLUME_CHANGE;
use super::instance::SYNCHRONIZED;
use super::resize::HOT_CHANGES;
use super::template::GENERATION;
use super::vm::{FAILURE, START_FAILURE};
use crate::object::{Fields, Key, Object};
use crate::pod;
use crate::rules::{REQUESTS, RunStrategy};

const REPEATED_CONDITIONS: [&str; 6] = [
    "Ready",
    "Paused",
    "PodScheduled",
    "LiveMigratable",
    "AgentConnected",
    SYNCHRONIZED,
];
const RESTART_REQUIRED: &str = "RestartRequired";

impl Reconciler {
    pub(super) async fn update_vm_status(&self, key: &Key) -> Result<()> {
        let Some(vm) = self.vms.get(key) else {
            return Ok(());
        };
        let instance = self
            .instances
            .get(key)
            .filter(|instance| instance.is_controlled_by(&vm));
        let mut next = vm.clone();
        describe(&mut next, instance.as_ref());
        self.update_status(&self.vms, &vm, &next).await
    }
}

fn describe(vm: &mut Object, instance: Option<&Object>) {
    for kind in REPEATED_CONDITIONS {
        match (instance.and_then(|instance| instance.condition(kind)), kind) {
            (Some(condition), _) => vm.put_condition(condition.clone()),
            // Ansible waits for this reason when it stops a VM.
            (None, "Ready") if instance.is_none() => {
                vm.set_condition(kind, false, "VMINotExists", "VMI does not exist")
            }
            (None, "Ready") => vm.set_condition(kind, false, "VMIConditionMissing", ""),
            (None, _) => vm.remove_condition(kind),
        }
    }
    let desired = vm["metadata"]["generation"].clone();
    let live = instance.filter(|instance| !instance.is_final());
    let observed = live.map_or(desired.clone(), |it| {
        it.text(GENERATION).parse::<u64>().ok().into()
    });
    let mut changes = HOT_CHANGES.into_iter().chain([HOT_VOLUME_CHANGE]);
    let failed_change = live.and_then(|instance| changes.find_map(|kind| instance.failed(kind)));
    match failed_change {
        Some(change) => vm.set_condition(RESTART_REQUIRED, true, "", change.text("/message")),
        None if observed != desired && live.is_some_and(|it| !it.is_deleting()) => vm
            .set_condition(
                RESTART_REQUIRED,
                true,
                "",
                "the template has changes that apply at the next start",
            ),
        None => vm.remove_condition(RESTART_REQUIRED),
    }
    let (is_ready, printable) = (vm.is("Ready"), printable_status(vm, instance));
    vm.set("/status/desiredGeneration", desired);
    vm.set("/status/observedGeneration", observed);
    vm.set("/status/created", instance.is_some().then_some(true));
    vm.set("/status/ready", is_ready.then_some(true));
    vm.set("/status/printableStatus", printable);
}

fn printable_status(vm: &Object, instance: Option<&Object>) -> &'static str {
    let is_wanted = RunStrategy::of(vm) == RunStrategy::Always || vm.has(REQUESTS);
    let instance = match instance {
        _ if vm.is_deleting() => return "Terminating",
        Some(instance) if !instance.is_final() => instance,
        _ if is_wanted && vm.has(START_FAILURE) && !vm.is(FAILURE) => return "CrashLoopBackOff",
        _ => return "Stopped",
    };
    let obstacle = instance.failed(SYNCHRONIZED).unwrap_or(&Value::Null);
    match (instance.phase(), obstacle.text("/reason")) {
        ("Unknown", _) => "Unknown",
        _ if instance.is_deleting() => "Stopping",
        ("Running", _) if pod::is_migrating(instance) => "Migrating",
        ("Running", _) if instance.is("Paused") => "Paused",
        ("Running", _) => "Running",
        (_, "FailedPvcNotFound") => "ErrorPvcNotFound",
        (_, "Provisioning") => "Provisioning",
        (_, "DataVolumeError") => "DataVolumeError",
        (_, "Unschedulable") => "ErrorUnschedulable",
        (_, "ErrImagePull") => "ErrImagePull",
        (_, "ImagePullBackOff") => "ImagePullBackOff",
        _ => "Starting",
    }
}

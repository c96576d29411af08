//! What the API and the reconciler must agree on: run strategies, requests, and who may migrate.

use serde_json::{Value, json};

use crate::kinds::MIGRATION;
use crate::object::{FINALIZER, Fields, Object};

/// The starts and stops that a VM has been asked for, and has not done yet.
pub const REQUESTS: &str = "/status/stateChangeRequests";
/// On an instance: the seconds that it gets to shut down, if fewer than its manifest gives.
pub const GRACE_PERIOD: &str = "/metadata/annotations/husk.io~1grace-period";
/// On an instance: when a call last changed its state, so that the leader asks it again.
pub const CHANGED_AT: &str = "/metadata/annotations/husk.io~1changed-at";
/// On a VM: its next instance is to start paused.
pub const START_PAUSED: &str = "/metadata/annotations/husk.io~1start-paused";
/// The reason of a VM that could migrate, but for claims that only its own node can mount.
pub const LOCAL_CLAIMS: &str = "DisksNotLiveMigratable";
pub const EVACUATION_NODE: &str = "/status/evacuationNodeName";
/// `virtctl migrate-cancel` finds a migration by this label.
pub const MIGRATION_LABEL: &str = "/metadata/labels/kubevirt.io~1vmi-name";

/// When a `VirtualMachine` has an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunStrategy {
    /// Whenever it has none.
    Always,
    /// At first, after a failure, and on request.
    RerunOnFailure,
    /// Until it ends, however it does.
    Once,
    /// On request only.
    Manual,
    Halted,
}

impl RunStrategy {
    pub fn of(vm: &Object) -> Self {
        match vm.text("/spec/runStrategy") {
            "Always" => Self::Always,
            "RerunOnFailure" => Self::RerunOnFailure,
            "Once" => Self::Once,
            "Manual" => Self::Manual,
            _ if vm["spec"]["running"] == true => Self::Always,
            _ => Self::Halted,
        }
    }

    /// Sets `Always` or `Halted`, in whichever of the two fields the VM uses.
    pub fn set(vm: &mut Object, is_running: bool) {
        match vm.has("/spec/running") {
            true => vm.set("/spec/running", is_running),
            false => vm.set(
                "/spec/runStrategy",
                if is_running { "Always" } else { "Halted" },
            ),
        }
    }
}

pub fn start_request() -> Value {
    json!({"action": "Start"})
}

/// It names the instance, so that it can never stop a later one.
pub fn stop_request(instance: &Object) -> Value {
    json!({"action": "Stop", "uid": instance.uid()})
}

/// Why a migration of this instance cannot begin, if it cannot.
pub fn migration_obstacle(instance: Option<&Object>) -> Option<String> {
    match instance.filter(|instance| instance.phase() == "Running" && !instance.is_deleting()) {
        None => Some("the VM is not running".into()),
        Some(instance) => {
            let why = instance.failed("LiveMigratable")?.text("/message");
            Some(format!("the VM cannot migrate: {why}"))
        }
    }
}

/// As [`migration_obstacle`], for a move to a pod that may be on the same node.
pub fn new_pod_obstacle(instance: Option<&Object>) -> Option<String> {
    let running = instance.filter(|it| it.phase() == "Running" && !it.is_deleting());
    let why = running.and_then(|instance| instance.failed("LiveMigratable"));
    migration_obstacle(instance).filter(|_| why.is_none_or(|why| why["reason"] != LOCAL_CLAIMS))
}

/// The claim or the DataVolume of a volume that can come and go while the VM runs.
pub fn hotpluggable_source(volume: &Value) -> Option<&Value> {
    let sources = ["persistentVolumeClaim", "dataVolume"].map(|kind| &volume[kind]);
    sources
        .into_iter()
        .find(|source| source["hotpluggable"] == true)
}

/// Whether an instance with this `spec` has a liveness probe that a paused guest would fail.
pub fn dies_if_paused(spec: &Value) -> bool {
    spec.has("/livenessProbe/httpGet") || spec.has("/livenessProbe/tcpSocket")
}

/// A migration of the instance, whose name starts with `prefix`.
pub fn new_migration(instance: &Object, prefix: &str) -> Object {
    let mut migration = json!({
        "metadata": {"generateName": prefix, "finalizers": [FINALIZER], "ownerReferences": [instance.reference()]},
        "spec": {"vmiName": instance.name()},
    });
    migration.set(MIGRATION_LABEL, manifest::label_value(instance.name()));
    Object::new(MIGRATION, &instance.key().sibling(""), migration)
}

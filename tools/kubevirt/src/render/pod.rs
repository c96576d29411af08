//! The metadata and the `spec` of a VM's pod.

use serde_json::{Map, Value, json};

use super::RenderOptions;
use super::resources::ContainerResources;
use super::storage::{INSTANCE_ANNOTATION, INSTANCE_PATH, PodStorage, container};
use crate::command::{HUSK_PATH, VM_CONTAINER};
use crate::context::{CLAIMS_ANNOTATION, ISTIO_ANNOTATION};
use crate::diagnostic::ManifestError;
use crate::machine::{MachineVersion, VolumeSource};
use crate::vm::Vm;

/// The variable in which `husk run` finds its pod's namespace.
pub const NAMESPACE_VARIABLE: &str = "HUSK_NAMESPACE";
pub const VM_LABEL: &str = "husk.io/vm";
/// A pod's annotations may take 256 KiB, and `kubectl apply` stores a second, escaped copy.
const MAX_INSTANCE_SIZE: usize = 100 << 10;
/// The owner of the files in a containerDisk.
const USER: u32 = 107;
/// Time for `husk run` to flush the disks after the guest's own grace period.
const EXTRA_GRACE_SECONDS: u64 = 10;

/// An object with the pod's `metadata` and `spec`.
pub fn template(vm: &Vm, options: &RenderOptions) -> Result<Value, ManifestError> {
    Ok(json!({
        "metadata": {"labels": labels(vm), "annotations": annotations(vm)?},
        "spec": spec(vm, options),
    }))
}

fn labels(vm: &Vm) -> Map<String, Value> {
    let machine = vm.machine();
    let mut labels = vm.pod_metadata.labels.clone();
    let name = match machine.version {
        MachineVersion::V1 => &machine.id,
        MachineVersion::V2 => &machine.hostname,
    };
    // KubeVirt sets the last two, so Services select by them.
    for (key, value) in [
        (VM_LABEL, &machine.id),
        ("vmi.kubevirt.io/id", &machine.id),
        ("vm.kubevirt.io/name", name),
    ] {
        labels.insert(key.to_owned(), json!(value));
    }
    if let Some(inject) = vm.pod_metadata.annotations.get(ISTIO_ANNOTATION) {
        labels.entry(ISTIO_ANNOTATION).or_insert(inject.clone());
    }
    labels
}

fn annotations(vm: &Vm) -> Result<Map<String, Value>, ManifestError> {
    // Later ones win.
    let mut annotations = backup_hooks(vm);
    annotations.extend(vm.instance.default_annotations.clone());
    annotations.extend(vm.pod_metadata.annotations.clone());
    annotations.extend(vm.instance.annotations.clone());
    annotations.insert(INSTANCE_ANNOTATION.to_owned(), json!(instance(vm)?));
    let default_container = "kubectl.kubernetes.io/default-container";
    annotations.insert(default_container.to_owned(), json!(VM_CONTAINER));
    Ok(annotations)
}

/// Has Velero freeze the guest's file systems while it takes snapshots of the claims.
fn backup_hooks(vm: &Vm) -> Map<String, Value> {
    let mut hooks = Map::new();
    if vm.settings.get("kubevirt.io/skip-backup-hooks") == Some(&json!("true")) {
        return hooks;
    }
    for (when, command) in [("pre", "freeze"), ("post", "thaw")] {
        let command = json!([HUSK_PATH, command, "--if-possible"]).to_string();
        for (key, value) in [
            ("container", VM_CONTAINER),
            ("command", &command),
            ("timeout", "90s"),
        ] {
            hooks.insert(format!("{when}.hook.backup.velero.io/{key}"), json!(value));
        }
    }
    hooks
}

/// The text that `husk run` reads in the pod. It refers to no other object.
fn instance(vm: &Vm) -> Result<String, ManifestError> {
    let machine = vm.machine();
    let mut annotations = vm.machine_annotations();
    let claims = Map::from_iter(machine.volumes().filter_map(|volume| match &volume.source {
        VolumeSource::Claim { name, claim, .. } => Some((name.clone(), json!(claim))),
        _ => None,
    }));
    if !claims.is_empty() {
        annotations.insert(
            CLAIMS_ANNOTATION.to_owned(),
            json!(json!(claims).to_string()),
        );
    }
    let mut metadata = json!({"annotations": annotations, "name": machine.name});
    if let Some(namespace) = &vm.namespace {
        metadata["namespace"] = json!(namespace);
    }
    let instance = json!({
        "apiVersion": "kubevirt.io/v1",
        "kind": "VirtualMachineInstance",
        "metadata": metadata,
        "spec": vm.instance.source,
    })
    .to_string();
    if instance.len() > MAX_INSTANCE_SIZE {
        return Err(ManifestError::general(format_args!(
            "{} is over the {} KiB that fit in a pod; move its cloud-init data to a Secret",
            machine.name,
            MAX_INSTANCE_SIZE >> 10
        )));
    }
    Ok(instance)
}

fn spec(vm: &Vm, options: &RenderOptions) -> Value {
    let (instance, machine) = (&vm.instance, vm.machine());
    let mut storage = PodStorage::of(machine, options);
    let resources = ContainerResources::of(instance);
    for container in &mut storage.init_containers {
        container["resources"] = resources.init.clone();
    }
    let command = [HUSK_PATH, "run", INSTANCE_PATH].map(str::to_owned);
    let mut main = container(VM_CONTAINER, &options.image, &command, &storage.mounts);
    main["env"] = json!([
        {"name": "TMPDIR", "value": "/var/tmp"},
        {"name": NAMESPACE_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}},
    ]);
    main["resources"] = resources.vm;
    main["terminationMessagePolicy"] = json!("FallbackToLogsOnError");
    for (key, value) in &instance.container {
        main[key] = value.clone();
    }
    set_unless_empty(&mut main, "volumeDevices", storage.devices);

    let mut spec = Value::Object(instance.pod.clone());
    spec["containers"] = json!([main]);
    spec["volumes"] = json!(storage.volumes);
    spec["automountServiceAccountToken"] = json!(false);
    spec["enableServiceLinks"] = json!(false);
    let grace = machine.grace_period.as_secs() + EXTRA_GRACE_SECONDS;
    spec["terminationGracePeriodSeconds"] = json!(grace);
    spec["securityContext"] = security_context(options);
    set_unless_empty(&mut spec, "initContainers", storage.init_containers);
    let secrets = storage.pull_secrets.iter();
    let secrets = secrets.map(|name| json!({"name": name})).collect();
    set_unless_empty(&mut spec, "imagePullSecrets", secrets);
    spec
}

fn set_unless_empty(object: &mut Value, key: &str, items: Vec<Value>) {
    if !items.is_empty() {
        object[key] = Value::Array(items);
    }
}

fn security_context(options: &RenderOptions) -> Value {
    let mut context = json!({
        "runAsNonRoot": true,
        "fsGroupChangePolicy": "OnRootMismatch",
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    if options.any_user {
        // The disk in an image may be readable only by its owner and group.
        context["supplementalGroups"] = json!([USER]);
    } else {
        for key in ["runAsUser", "runAsGroup", "fsGroup"] {
            context[key] = json!(USER);
        }
    }
    context
}

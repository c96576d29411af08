//! The `spec` of a `VirtualMachineInstance`: the VM itself, and what its pod needs.

use std::time::Duration;

use serde_json::{Map, Value, json};

use crate::context::{Context, IGNITION_ANNOTATION};
use crate::domain::{self, Resources};
use crate::field::{Field, Mapping};
use crate::machine::{Disk, MachineVersion, PodFiles, VmDefinition, Volume, VolumeSource};
use crate::network::NetworkReader;
use crate::probe::{self, MAX_SECONDS};
use crate::{credentials, names, storage};

const DEFAULT_GRACE_SECONDS: u32 = 30;
/// The hard rules of a pod's affinity.
pub const REQUIRED_RULES: &str = "requiredDuringSchedulingIgnoredDuringExecution";
/// These mean the same in a pod, and the API server checks them.
const POD_FIELDS: [&str; 10] = [
    "affinity",
    "dnsConfig",
    "dnsPolicy",
    "nodeSelector",
    "priorityClassName",
    "schedulerName",
    "serviceAccountName",
    "subdomain",
    "tolerations",
    "topologySpreadConstraints",
];

/// The checked `spec` of an instance: the VM, and the fields that go straight into its pod.
#[derive(Clone, Debug)]
pub struct VmInstance {
    pub machine: VmDefinition,
    pub resources: Resources,
    /// Finished fields of the pod's `spec`, of its container, and of its annotations.
    pub pod: Map<String, Value>,
    pub container: Map<String, Value>,
    pub annotations: Map<String, Value>,
    /// Annotations that give way to the user's own.
    pub default_annotations: Map<String, Value>,
    /// The `spec` as it was written, with its instancetype and preference applied.
    pub source: Value,
}

pub fn read(field: &Field, context: &Context) -> VmInstance {
    let spec = field.object();
    if !field.child("domain").is_set() {
        field.child("domain").refuse("is required");
    }
    check_other_fields(&spec, context);
    let fields = spec.get("domain").object();
    let mut domain = domain::read(&fields, context.version);
    // A pod learns its namespace when it starts, so a VM that is rendered without one has it then.
    if let (MachineVersion::V2, Some(namespace)) = (context.version, context.namespace) {
        let derive = || names::uuid(namespace, context.name);
        domain.config.uuid.get_or_insert_with(derive);
    }
    let instance_id = domain.config.uuid.as_deref().unwrap_or(context.name);

    let device_fields = fields.get("devices").object();
    let devices = domain::devices::read(&device_fields, &domain, context);
    let vcpus = domain.config.vcpu_count;
    let (disks, shares) = storage::read(&spec.get("volumes"), &device_fields, vcpus, context);
    let reader = NetworkReader {
        context,
        vcpus,
        instance_id,
        is_id_unique: domain.config.uuid.is_some(),
        is_persistent: disks.iter().any(Disk::is_persistent),
    };
    let networks = reader.read(&spec.get("networks"), &device_fields);
    for resource in networks.resources {
        domain.resources.add_one(resource);
    }
    let seed = disks.iter().find_map(|disk| Some(disk.seed()?.kind));

    let hostname = spec.get("hostname");
    let grace = spec.get("terminationGracePeriodSeconds");
    let grace = grace.number(0..=MAX_SECONDS);
    let machine = VmDefinition {
        name: context.name.to_owned(),
        id: names::id(context.name),
        hostname: match hostname.text() {
            Some(_) => hostname.label().to_owned(),
            None => names::hostname(context.name).to_owned(),
        },
        subdomain: spec.get("subdomain").owned_text(),
        instance_id: instance_id.to_owned(),
        version: context.version,
        config: domain.config,
        max_memory_mib: domain.max_memory_mib,
        cpu_pinning: domain.cpu_pinning,
        firmware: domain.firmware,
        kernel: domain.kernel,
        ignition: context.annotation(IGNITION_ANNOTATION).map(str::to_owned),
        disks,
        shares,
        networks: networks.requests,
        devices,
        credentials: credentials::read(&spec.get("accessCredentials"), seed),
        grace_period: Duration::from_secs(grace.unwrap_or(DEFAULT_GRACE_SECONDS).into()),
        starts_paused: spec.get("startStrategy").one_of(&["Paused"]).is_some(),
    };
    VmInstance {
        pod: pod_fields(&spec, &machine),
        container: container_fields(&spec, networks.container_ports),
        machine,
        resources: domain.resources,
        annotations: networks.annotations,
        default_annotations: networks.default_annotations,
        source: field.value.clone(),
    }
}

fn pod_fields(spec: &Mapping, machine: &VmDefinition) -> Map<String, Value> {
    let mut pod = Map::new();
    for key in POD_FIELDS {
        if spec.get(key).is_set() {
            pod.insert(key.to_owned(), spec.get(key).value.clone());
        }
    }
    // A rule may be added to this list, so it has to be one.
    let anti_affinity = spec.get("affinity").child("podAntiAffinity");
    for field in [&spec.get("affinity"), &anti_affinity] {
        field.map();
    }
    anti_affinity.child(REQUIRED_RULES).items();

    for Volume { source, .. } in machine.volumes() {
        if let VolumeSource::Files {
            files: PodFiles::ServiceAccount { name },
            ..
        } = source
        {
            let field = spec.get("serviceAccountName");
            if field.text().is_some_and(|own| own != name) {
                field.refuse("is not the account of the serviceAccount volume");
            }
            pod.insert("serviceAccountName".to_owned(), json!(name));
        }
    }
    pod
}

fn container_fields(spec: &Mapping, ports: Vec<Value>) -> Map<String, Value> {
    let mut container = Map::from_iter([("readinessProbe".to_owned(), probe::while_running())]);
    for key in ["livenessProbe", "readinessProbe"] {
        if spec.get(key).is_set() {
            let probe = probe::read(&spec.get(key), key == "livenessProbe");
            container.insert(key.to_owned(), probe);
        }
    }
    if !ports.is_empty() {
        container.insert("ports".to_owned(), Value::Array(ports));
    }
    container
}

fn check_other_fields(spec: &Mapping, context: &Context) {
    spec.get("architecture").one_of(&["amd64"]);
    let eviction = spec.get("evictionStrategy");
    // Nothing migrates a rendered pod, so for it the first two mean just what happens.
    let strategy = eviction.one_of(&["None", "LiveMigrateIfPossible", "LiveMigrate", "External"]);
    if matches!(strategy, Some("LiveMigrate" | "External")) && context.makes_pod {
        eviction.note("an eviction shuts the VM down; a PodDisruptionBudget can forbid that");
    }
    let why = "Husk has no use for them";
    spec.unsupported(&["resourceClaims", "utilityVolumes"], why);
}

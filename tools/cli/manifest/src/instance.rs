//! The `spec` of a `VirtualMachineInstance`: the VM itself, and what its pod needs.

use std::time::Duration;

use serde_json::{Map, Value, json};

use crate::domain::{self, Resources};
use crate::field::{Field, Object};
use crate::machine::Machine;
use crate::network;
use crate::render::{HUSK, literal};
use crate::storage;

const DEFAULT_GRACE_SECONDS: u32 = 30;
const MAX_SECONDS: u32 = i32::MAX as u32 - 60;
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

#[derive(Clone, Debug)]
pub struct Instance {
    pub machine: Machine,
    pub resources: Resources,
    /// Finished fields of the pod's `spec`, of its container, and of its annotations.
    pub pod: Map<String, Value>,
    pub container: Map<String, Value>,
    pub annotations: Map<String, Value>,
    /// The `spec` as it was written.
    pub source: Value,
}

pub fn read(field: &Field, name: &str) -> Instance {
    let spec = field.object();
    if !field.child("domain").is_set() {
        field.child("domain").refuse("is required");
    }
    let fields = spec.get("domain").object();
    let domain = domain::read(&fields);
    let devices = fields.get("devices").object();
    let vcpus = domain.config.vcpu_count;
    let disks = storage::read(&spec.get("volumes"), &devices, vcpus);
    let networks = network::read(&spec.get("networks"), &devices, vcpus);
    check_the_rest(&spec);

    let mut pod = Map::new();
    for key in POD_FIELDS {
        if spec.get(key).is_set() {
            pod.insert(key.to_owned(), spec.get(key).value.clone());
        }
    }
    let mut container = Map::new();
    for key in ["livenessProbe", "readinessProbe"] {
        if spec.get(key).is_set() {
            container.insert(key.to_owned(), probe(&spec.get(key)));
        }
    }
    if !networks.container_ports.is_empty() {
        container.insert("ports".to_owned(), json!(networks.container_ports));
    }

    let hostname = match spec.get("hostname").value.as_str() {
        Some("") => None,
        _ if spec.get("hostname").is_set() => Some(spec.get("hostname").label()),
        _ => None,
    };
    let first_label = name.split('.').next().unwrap_or(name);
    let grace = spec.get("terminationGracePeriodSeconds");
    let grace = grace.number(0..=MAX_SECONDS);
    let uuid = domain.config.uuid.clone();
    Instance {
        machine: Machine {
            name: name.to_owned(),
            hostname: hostname.unwrap_or(first_label).to_owned(),
            instance_id: uuid.unwrap_or_else(|| name.to_owned()),
            config: domain.config,
            kernel: domain.kernel,
            disks,
            networks: networks.requests,
            rng: domain::other_devices(&devices),
            grace_period: Duration::from_secs(grace.unwrap_or(DEFAULT_GRACE_SECONDS).into()),
        },
        resources: domain.resources,
        pod,
        container,
        annotations: networks.annotations,
        source: field.value.clone(),
    }
}

fn check_the_rest(spec: &Object) {
    spec.get("architecture").one_of(&["amd64"]);
    // Migration is never possible, so both of these shut the VM down.
    spec.get("evictionStrategy")
        .one_of(&["None", "LiveMigrateIfPossible"]);
    spec.unsupported(&["startStrategy"], "the VM cannot start paused");
    let why = "put the keys in cloud-init's user data";
    spec.unsupported(&["accessCredentials"], why);
    let why = "Husk has no use for them";
    spec.unsupported(&["resourceClaims", "utilityVolumes"], why);
}

/// Turns a probe of the guest into one of the container.
fn probe(field: &Field) -> Value {
    let probe = field.object();
    let mut result = json!({});
    for key in [
        "failureThreshold",
        "initialDelaySeconds",
        "periodSeconds",
        "successThreshold",
        "timeoutSeconds",
    ] {
        if let Some(number) = probe.get(key).number(0..=MAX_SECONDS) {
            result[key] = json!(number);
        }
    }
    let question = match probe.choice(&["exec", "guestAgentPing", "httpGet", "tcpSocket"]) {
        Some(("exec", exec)) => {
            let command = exec.object().get("command");
            let words = command.items();
            if words.is_empty() {
                command.refuse("is required");
            }
            let words = words.iter().map(|word| word.text().unwrap_or_default());
            ["--"].into_iter().chain(words).map(literal).collect()
        }
        Some(("guestAgentPing", ping)) => {
            ping.object();
            vec!["--ping".to_owned()]
        }
        Some((key, handler)) => {
            result[key] = Value::Object(handler.map());
            return result;
        }
        None => {
            field.refuse("needs exec, guestAgentPing, httpGet or tcpSocket");
            return result;
        }
    };
    let timeout = result["timeoutSeconds"].as_u64().unwrap_or(1).max(1);
    let mut command = [HUSK, "probe", "--timeout"].map(str::to_owned).to_vec();
    command.push(timeout.to_string());
    command.extend(question);
    result["exec"] = json!({"command": command});
    // `husk probe` should give up first, because it can say why.
    result["timeoutSeconds"] = json!(timeout + 1);
    result
}

//! A file of Kubernetes objects, and the VMs among them.

use std::fmt;

use serde_json::{Map, Value, json};

use crate::field::{Field, Finding, Findings, Object, is_dns_label};
use crate::instance::{self, Instance};
use crate::lines::Lines;
use crate::machine::Machine;
use crate::yaml::{parse, text_of};

/// A StatefulSet puts its name and a hash in a label of 63 characters.
const MAX_SET_NAME: usize = 52;
const VERSIONS: [&str; 4] = [
    "kubevirt.io/v1",
    "kubevirt.io/v1alpha3",
    "kubevirt.io/v1alpha2",
    "kubevirt.io/v1alpha1",
];
const KINDS: [&str; 3] = [
    "VirtualMachineInstance",
    "VirtualMachine",
    "OfflineVirtualMachine",
];
const SET_BY_THE_SERVER: [&str; 11] = [
    "clusterName",
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generation",
    "managedFields",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
    "uid",
];

/// A manifest that Husk can honour.
#[derive(Clone, Debug)]
pub struct Manifest {
    pub(crate) entries: Vec<Entry>,
    notes: Vec<Finding>,
}

#[derive(Clone, Debug)]
pub enum Entry {
    Vm(Box<Vm>),
    /// Such as a Service or a Secret, which is passed on as it is.
    Other(Value),
}

#[derive(Clone, Debug)]
pub struct Vm {
    pub namespace: Option<String>,
    pub instance: Instance,
    pub pod_metadata: Metadata,
    /// Present for a `VirtualMachine`, which can be stopped and started.
    pub set: Option<Set>,
}

#[derive(Clone, Debug)]
pub struct Set {
    pub metadata: Metadata,
    pub running: bool,
}

#[derive(Clone, Debug)]
pub struct Metadata {
    pub labels: Map<String, Value>,
    pub annotations: Map<String, Value>,
}

/// Every reason why a manifest cannot be used, one to a line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal(pub Vec<Finding>);

impl Refusal {
    pub(crate) fn whole(message: impl fmt::Display) -> Self {
        Self(vec![Finding {
            line: None,
            path: String::new(),
            message: message.to_string(),
        }])
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let lines: Vec<String> = self.0.iter().map(Finding::to_string).collect();
        out.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for Refusal {}

impl Manifest {
    /// Reads YAML or JSON that holds at least one VM.
    pub fn read(bytes: &[u8]) -> Result<Self, Refusal> {
        let text = text_of(bytes)?;
        let documents: Vec<Value> = parse(&text)?;
        let mut lines: Option<Vec<Lines>> = None;
        let (mut entries, mut refusals, mut notes) = (Vec::new(), Vec::new(), Vec::new());
        for (index, document) in documents.iter().enumerate() {
            let findings = Findings::default();
            read_object(&Field::root(document, &findings), &mut entries);
            let mut place = |mut found: Vec<Finding>| {
                for finding in &mut found {
                    let lines = lines.get_or_insert_with(|| parse(&text).unwrap_or_default());
                    finding.line = lines.get(index).and_then(|lines| lines.find(&finding.path));
                }
                found.sort_by_key(|finding| finding.line);
                found.dedup();
                found
            };
            refusals.extend(place(findings.refusals.take()));
            notes.extend(place(findings.notes.take()));
        }
        let manifest = Self { entries, notes };
        if !refusals.is_empty() {
            Err(Refusal(refusals))
        } else if manifest.machines().next().is_none() {
            let why = "the manifest has no VirtualMachineInstance or VirtualMachine";
            Err(Refusal::whole(why))
        } else {
            Ok(manifest)
        }
    }

    pub fn machines(&self) -> impl Iterator<Item = &Machine> {
        self.entries.iter().filter_map(|entry| match entry {
            Entry::Vm(vm) => Some(&vm.instance.machine),
            Entry::Other(_) => None,
        })
    }

    /// The fields that work differently from KubeVirt's. The user should see them.
    pub fn notes(&self) -> &[Finding] {
        &self.notes
    }
}

fn read_object(field: &Field, entries: &mut Vec<Entry>) {
    if !field.value.is_object() {
        field.refuse("each document must be a mapping, with an apiVersion and a kind");
        return;
    }
    let version = field.child("apiVersion").required_text();
    let kind = field.child("kind").required_text();
    if kind.ends_with("List") && field.child("items").is_set() {
        for item in field.child("items").items() {
            read_object(&item, entries);
        }
    } else if version.starts_with("kubevirt.io/") || KINDS.contains(&kind) {
        field.child("apiVersion").one_of(&VERSIONS);
        if field.child("kind").one_of(&KINDS).is_some() {
            read_vm(field, kind, entries);
        }
    } else if version.contains(".kubevirt.io/") && !version.starts_with("cdi.") {
        field
            .child("kind")
            .unsupported("it needs KubeVirt's controllers");
    } else {
        entries.push(Entry::Other(field.value.clone()));
    }
}

fn read_vm(field: &Field, kind: &str, entries: &mut Vec<Entry>) {
    let object = field.object();
    object.ignore(&["apiVersion", "kind", "status"]);
    let header = object.get("metadata").object();
    let name = header.get("name").required_text();
    let namespace = header.get("namespace").owned_text();
    let metadata = read_metadata(&header);
    let spec = object.get("spec");

    // In the first API version, VirtualMachine was the name of the instance.
    let early = kind == "VirtualMachine" && spec.child("domain").is_set();
    let is_instance = early || kind == "VirtualMachineInstance";
    let longest = if is_instance { 63 } else { MAX_SET_NAME };
    let well_formed = name.split('.').all(is_dns_label) && (is_instance || !name.contains('.'));
    if !name.is_empty() && (!well_formed || name.len() > longest) {
        header.get("name").refuse(format_args!(
            "must be at most {longest} lower-case letters, digits and inner hyphens"
        ));
    }

    let (instance, pod_metadata, set) = if is_instance {
        (instance::read(&spec, name), metadata, None)
    } else {
        let spec = spec.object();
        let why = "write the CPUs and memory into the template";
        spec.unsupported(&["instancetype", "preference"], why);
        spec.ignore(&["updateVolumesStrategy"]);
        for template in spec.get("dataVolumeTemplates").items() {
            entries.push(Entry::Other(data_volume(&template, namespace.as_deref())));
        }
        let template = spec.get("template").object();
        let template_header = template.get("metadata").object();
        template_header.ignore(&["name", "namespace"]);
        let running = is_running(&spec);
        (
            instance::read(&template.get("spec"), name),
            read_metadata(&template_header),
            Some(Set { metadata, running }),
        )
    };
    entries.push(Entry::Vm(Box::new(Vm {
        namespace,
        instance,
        pod_metadata,
        set,
    })));
}

fn read_metadata(header: &Object) -> Metadata {
    header.ignore(&SET_BY_THE_SERVER);
    header.ignore(&["generateName"]);
    let strings = |field: Field| {
        let map = field.map();
        for key in map.keys() {
            field.child(key).text();
        }
        map
    };
    let field = header.get("annotations");
    for key in ["hooks.kubevirt.io/hookSidecars", "kubevirt.io/ignitiondata"] {
        field
            .child(key)
            .unsupported("it changes the VM through libvirt");
    }
    let mut annotations = strings(field);
    annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
    Metadata {
        labels: strings(header.get("labels")),
        annotations,
    }
}

fn is_running(spec: &Object) -> bool {
    match spec.choice(&["running", "runStrategy"]) {
        Some(("running", field)) => field.is_true(),
        Some((_, field)) => {
            let strategy = field.one_of(&["Always", "Halted", "Manual", "RerunOnFailure"]);
            if matches!(strategy, Some("Manual" | "RerunOnFailure")) {
                field.note("a guest that powers off is started again, until you scale it to 0");
            }
            matches!(strategy, Some("Always" | "RerunOnFailure"))
        }
        None => false,
    }
}

/// The object that KubeVirt would make from a template. CDI then makes its claim.
fn data_volume(field: &Field, namespace: Option<&str>) -> Value {
    let template = field.object();
    template.ignore(&["apiVersion", "kind", "status"]);
    template.get("metadata").child("name").required_text();
    let mut metadata = template.get("metadata").map();
    metadata.retain(|key, _| !SET_BY_THE_SERVER.contains(&key.as_str()));
    if let Some(namespace) = namespace {
        metadata.insert("namespace".to_owned(), json!(namespace));
    }
    json!({
        "apiVersion": "cdi.kubevirt.io/v1beta1",
        "kind": "DataVolume",
        "metadata": metadata,
        "spec": template.get("spec").map(),
    })
}

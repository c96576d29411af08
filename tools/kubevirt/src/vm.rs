//! One `VirtualMachine` or `VirtualMachineInstance`, as a whole object.

use serde_json::{Map, Value, json};

use crate::context::{
    Context, IGNITION_ANNOTATION, ISTIO_ANNOTATION, NO_PAGE_REPORTING_ANNOTATION, ReadOptions,
    VERSION_ANNOTATION,
};
use crate::field::{Field, Mapping};
use crate::instance::{self, VmInstance};
use crate::instancetype::{Choices, Expansion};
use crate::machine::{Disk, MachineVersion, VmDefinition};
use crate::names;
use crate::references::References;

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

/// A `VirtualMachineInstance`, or a `VirtualMachine` with its template, that has been checked.
#[derive(Clone, Debug)]
pub struct Vm {
    pub(crate) namespace: Option<String>,
    pub(crate) instance: VmInstance,
    /// That of the object itself, and that of its instance. They are one for an instance.
    pub(crate) metadata: ObjectMeta,
    pub(crate) pod_metadata: ObjectMeta,
    /// The annotations that settings are taken from: the instance's, over the object's.
    pub(crate) settings: Map<String, Value>,
    pub(crate) workload: Workload,
    /// The objects that KubeVirt would make from `dataVolumeTemplates`.
    pub(crate) data_volumes: Vec<Value>,
}

/// What runs the VM's pod. Without `replicas`, that is left to `kubectl scale`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workload {
    /// Nothing: the pod runs once.
    Pod,
    StatefulSet {
        replicas: Option<u8>,
    },
    /// For a VM with a name in DNS, since a StatefulSet would replace its pod's host name.
    ReplicaSet {
        replicas: Option<u8>,
    },
}

/// The labels and annotations that are passed on from an object's `metadata`.
#[derive(Clone, Debug)]
pub struct ObjectMeta {
    pub labels: Map<String, Value>,
    pub annotations: Map<String, Value>,
}

/// What all the VMs of a manifest are read with.
pub struct VmReader<'a> {
    pub options: &'a ReadOptions,
    pub references: &'a References<'a>,
    /// See [`Context::makes_pod`].
    pub makes_pod: bool,
}

impl Vm {
    pub fn machine(&self) -> &VmDefinition {
        &self.instance.machine
    }

    /// The annotations that decide what the machine is.
    pub(crate) fn machine_annotations(&self) -> Map<String, Value> {
        let keys = [
            IGNITION_ANNOTATION,
            ISTIO_ANNOTATION,
            NO_PAGE_REPORTING_ANNOTATION,
        ];
        let mut annotations = self.settings.clone();
        annotations.retain(|key, _| keys.contains(&key.as_str()));
        let version = (self.machine().version as u8).to_string();
        annotations.insert(VERSION_ANNOTATION.to_owned(), json!(version));
        annotations
    }
}

impl VmReader<'_> {
    pub fn read(&self, field: &Field, kind: &str) -> Vm {
        let object = field.object();
        object.ignore(&["apiVersion", "kind", "status"]);
        let header = object.get("metadata").object();
        let name = read_name(&header);
        let own_namespace = header.get("namespace").text();
        let namespace = own_namespace.or(self.options.namespace.as_deref());
        let metadata = read_metadata(&header);
        let mut version = read_version(&header).or(self.options.machine_version);

        let mut spec = object.get("spec");
        // In the first API version, VirtualMachine was the name of the instance.
        let is_instance = kind == "VirtualMachineInstance" || spec.child("domain").is_set();
        let mut pod_metadata = metadata.clone();
        let vm_spec = (!is_instance).then(|| spec.object());
        let mut choices = None;
        if let Some(vm_spec) = &vm_spec {
            vm_spec.ignore(&["updateVolumesStrategy"]);
            let template = vm_spec.get("template").object();
            let header = template.get("metadata").object();
            header.ignore(&["name", "generateName", "namespace"]);
            (pod_metadata, spec) = (read_metadata(&header), template.get("spec"));
            version = read_version(&header).or(version);
            choices = Some(Choices::find(
                vm_spec,
                spec.value,
                namespace,
                self.references,
            ));
        }
        let expansion = match &choices {
            Some(choices) => choices.expand(spec.value),
            None => Expansion::new(spec.value),
        };
        for (key, value) in &expansion.annotations {
            pod_metadata.annotations.entry(key).or_insert(value.clone());
        }
        let mut settings = metadata.annotations.clone();
        settings.extend(pod_metadata.annotations.clone());
        if let Some(inject) = pod_metadata.labels.get(ISTIO_ANNOTATION) {
            settings.insert(ISTIO_ANNOTATION.into(), inject.clone());
        }
        // It may be large, and the pod has it in its instance.
        pod_metadata.annotations.remove(IGNITION_ANNOTATION);

        let context = Context {
            name: &name,
            namespace,
            version: version.unwrap_or_default(),
            annotations: &settings,
            references: self.references,
            options: self.options,
            makes_pod: self.makes_pod,
        };
        let instance = instance::read(&spec.with_value(&expansion.spec), &context);
        expansion.attribute(&spec);
        let machine = &instance.machine;
        if let Some(choices) = choices {
            choices.check_requirements(machine);
        }
        if version.is_none() {
            note_version(&header.get("name"), machine, &context);
        }
        let (workload, data_volumes) = match &vm_spec {
            None => (Workload::Pod, Vec::new()),
            Some(vm_spec) => {
                let templates = vm_spec.get("dataVolumeTemplates").items();
                let data_volume = |template| data_volume(template, namespace, &expansion);
                (
                    self.read_workload(vm_spec, &header, &spec, machine),
                    templates.iter().map(data_volume).collect(),
                )
            }
        };
        Vm {
            namespace: namespace.map(Into::into),
            instance,
            metadata,
            pod_metadata,
            settings,
            workload,
            data_volumes,
        }
    }

    fn read_workload(
        &self,
        vm_spec: &Mapping,
        header: &Mapping,
        instance_spec: &Field,
        machine: &VmDefinition,
    ) -> Workload {
        let note = |field: Field, text: &str| {
            if self.makes_pod {
                field.note(text);
            }
        };
        let replicas = match vm_spec.choice(&["running", "runStrategy"]) {
            None => Some(0),
            Some(("running", field)) => Some(field.is_true().into()),
            Some((_, field)) => {
                let strategies = [
                    "Always",
                    "Halted",
                    "Manual",
                    "RerunOnFailure",
                    "Once",
                    "WaitAsReceiver",
                ];
                let (replicas, difference) = match field.one_of(&strategies) {
                    Some("Once") => return Workload::Pod,
                    Some("Always") => (Some(1), None),
                    Some("RerunOnFailure") => (
                        Some(1),
                        Some("a guest that powers off is started again, until you scale it to 0"),
                    ),
                    Some("Manual") => (
                        None,
                        Some(
                            "the VM starts when it is first applied, and then runs until you scale it to 0; applying it again neither starts nor stops it",
                        ),
                    ),
                    Some("WaitAsReceiver") => {
                        field.note("it is Halted, since no VM can migrate to it");
                        (Some(0), None)
                    }
                    _ => (Some(0), None),
                };
                if let Some(text) = difference {
                    note(field, text);
                }
                replicas
            }
        };
        if machine.subdomain.is_some() && machine.version != MachineVersion::V1 {
            note(
                instance_spec.child("subdomain"),
                "the VM is a ReplicaSet, since a StatefulSet would replace its host name in DNS",
            );
            return Workload::ReplicaSet { replicas };
        }
        let name = names::stateful_set(&machine.name);
        if name != machine.name {
            let text = format!("a StatefulSet cannot have this name, so it is {name}");
            note(header.get("name"), &text);
        }
        Workload::StatefulSet { replicas }
    }
}

fn read_name(header: &Mapping) -> String {
    let (field, prefix) = (header.get("name"), header.get("generateName"));
    let name = match prefix.text().filter(|_| !field.asks()) {
        Some(text) => {
            let name = names::generate(text);
            prefix.note(format_args!("this time the VM is named {name}"));
            name
        }
        None => field.required_text().to_owned(),
    };
    if !name.is_empty() && !names::is_valid(&name) {
        field.refuse("must be at most 253 lower-case letters, digits, and inner hyphens and dots");
    }
    name
}

fn read_metadata(header: &Mapping) -> ObjectMeta {
    header.ignore(&SET_BY_THE_SERVER);
    let field = header.get("annotations");
    let hooks = field.child("hooks.kubevirt.io/hookSidecars");
    hooks.unsupported("it changes the VM through libvirt");
    let mut annotations = field.strings();
    annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
    ObjectMeta {
        labels: header.get("labels").strings(),
        annotations,
    }
}

fn read_version(header: &Mapping) -> Option<MachineVersion> {
    let field = header.get("annotations").child(VERSION_ANNOTATION);
    field.accept(field.value.as_str()?.parse())
}

/// Warns the owner of a guest that may depend on the machine that the first release gave it.
fn note_version(name: &Field, machine: &VmDefinition, context: &Context) {
    let mut seeds = machine.disks.iter().filter_map(Disk::seed);
    if machine.disks.iter().any(Disk::is_persistent)
        || seeds.any(|seed| seed.network_data.is_some())
    {
        let flag = if context.makes_pod {
            ", or give --machine-version 1"
        } else {
            ""
        };
        name.note(format_args!(
            "if this VM has run on Husk's first release, its interface names, UUID and instance id \
             change now; to keep them, annotate it with {VERSION_ANNOTATION}: \"1\"{flag}"
        ));
    }
}

/// The object that KubeVirt would make from a template. CDI then makes its claim.
fn data_volume(field: &Field, namespace: Option<&str>, expansion: &Expansion) -> Value {
    let template = field.object();
    template.ignore(&["apiVersion", "kind", "status"]);
    let header = template.get("metadata");
    header.child("name").required_text();
    let mut metadata = header.map();
    metadata.retain(|key, _| !SET_BY_THE_SERVER.contains(&key.as_str()));
    if let Some(namespace) = namespace {
        metadata.insert("namespace".to_owned(), json!(namespace));
    }
    // A volume that waits for its first consumer would wait for the VM's pod, which waits for it.
    // But the importer may bind it where the VM cannot run, so this is left to a VM that is placed.
    if ["nodeSelector", "affinity"]
        .iter()
        .all(|key| expansion.spec[key].is_null())
    {
        let mut annotations = header.child("annotations").strings();
        let key = "cdi.kubevirt.io/storage.bind.immediate.requested";
        annotations.entry(key).or_insert(json!("true"));
        metadata.insert("annotations".to_owned(), Value::Object(annotations));
    }
    let mut spec = template.get("spec").map();
    for key in ["pvc", "storage"] {
        if let (Some(Value::Object(claim)), Some(class)) =
            (spec.get_mut(key), &expansion.storage_class)
        {
            claim.entry("storageClassName").or_insert(json!(class));
        }
    }
    json!({
        "apiVersion": "cdi.kubevirt.io/v1beta1",
        "kind": "DataVolume",
        "metadata": metadata,
        "spec": spec,
    })
}

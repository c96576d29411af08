//! Turns VMs into pods that pass the `restricted` Pod Security level, and into what runs those.

mod pod;
mod resources;
mod storage;

use serde_json::{Value, json};

pub use pod::NAMESPACE_VARIABLE;
pub use storage::INSTANCE_ANNOTATION;

use crate::diagnostic::ManifestError;
use crate::document::{Manifest, ManifestObject};
use crate::instance::REQUIRED_RULES;
use crate::machine::Firmware;
use crate::names;
use crate::vm::{Vm, Workload};
use pod::VM_LABEL;

/// The name that `tools/dev package` gives the image.
pub const DEFAULT_IMAGE: &str = concat!("localhost/husk:", env!("CARGO_PKG_VERSION"));

/// The choices of `husk render` that a manifest does not make.
#[derive(Clone, Debug)]
pub struct RenderOptions {
    /// Husk's own image.
    pub image: String,
    /// Mount containerDisks instead of copying them, which the container runtime must support.
    pub image_volumes: bool,
    /// Name no user, for a cluster that assigns one, as OpenShift does.
    pub any_user: bool,
}

impl Default for RenderOptions {
    fn default() -> Self {
        Self {
            image: DEFAULT_IMAGE.to_owned(),
            image_volumes: false,
            any_user: false,
        }
    }
}

impl Manifest {
    /// The objects to apply, as YAML. Those that are not VMs are passed on unchanged.
    pub fn render(&self, options: &RenderOptions) -> Result<String, ManifestError> {
        let mut objects = Vec::new();
        for entry in &self.entries {
            match entry {
                ManifestObject::Vm(vm) => {
                    objects.extend(vm.storage_objects());
                    objects.push(vm.workload(options)?);
                }
                ManifestObject::Other(object) => objects.push(object.clone()),
            }
        }
        // Quoted, no string can be taken for a number, a date or a boolean.
        let style = serde_saphyr::ser_options! { quote_all: true };
        serde_saphyr::to_string_multiple_with_options(&objects, style)
            .map_err(ManifestError::general)
    }
}

impl Vm {
    /// A Pod that runs the VM once.
    pub fn pod(&self, options: &RenderOptions) -> Result<Value, ManifestError> {
        let mut pod = pod::template(self, options)?;
        pod["metadata"]["name"] = json!(self.machine().name);
        pod["spec"]["hostname"] = json!(self.machine().hostname);
        pod["spec"]["restartPolicy"] = json!("Never");
        Ok(self.object("v1", "Pod", pod))
    }

    /// The DataVolumes and claims that belong to the VM. Its pod needs them, and they outlive it.
    pub fn storage_objects(&self) -> Vec<Value> {
        let mut objects = self.data_volumes.clone();
        if let Firmware::Uefi {
            persistent: true, ..
        } = self.machine().firmware
        {
            let claim = json!({
                "metadata": {
                    "name": names::variables_claim(&self.machine().name),
                    "labels": {VM_LABEL: self.machine().id},
                },
                "spec": {
                    "accessModes": ["ReadWriteOnce"],
                    "resources": {"requests": {"storage": "10Mi"}},
                },
            });
            objects.push(self.object("v1", "PersistentVolumeClaim", claim));
        }
        objects
    }

    fn workload(&self, options: &RenderOptions) -> Result<Value, ManifestError> {
        let machine = self.machine();
        let selector = json!({"matchLabels": {VM_LABEL: machine.id}});
        let mut spec = json!({"selector": selector, "template": pod::template(self, options)?});
        let (kind, name, replicas) = match self.workload {
            Workload::Pod => return self.pod(options),
            Workload::StatefulSet { replicas } => {
                let name = names::stateful_set(&machine.name);
                spec["serviceName"] = json!(machine.subdomain.as_ref().unwrap_or(&name));
                // As in KubeVirt, a changed template waits for the VM's next start.
                spec["updateStrategy"] = json!({"type": "OnDelete"});
                ("StatefulSet", name, replicas)
            }
            Workload::ReplicaSet { replicas } => {
                let pod = &mut spec["template"]["spec"];
                pod["hostname"] = json!(machine.hostname);
                // A ReplicaSet makes the next pod while the last one still runs. Every node has the
                // same value of this key, so the new pod is not scheduled until the old one is gone.
                let rule = json!({"labelSelector": selector, "topologyKey": "kubernetes.io/os"});
                match &mut pod["affinity"]["podAntiAffinity"][REQUIRED_RULES] {
                    Value::Array(rules) => rules.push(rule),
                    none => *none = json!([rule]),
                }
                ("ReplicaSet", machine.name.clone(), replicas)
            }
        };
        if let Some(replicas) = replicas {
            spec["replicas"] = json!(replicas);
        }
        let metadata = json!({
            "name": name,
            "labels": self.metadata.labels,
            "annotations": self.metadata.annotations,
        });
        Ok(self.object("apps/v1", kind, json!({"metadata": metadata, "spec": spec})))
    }

    /// Completes an object in the VM's namespace.
    fn object(&self, version: &str, kind: &str, mut object: Value) -> Value {
        (object["apiVersion"], object["kind"]) = (json!(version), json!(kind));
        if let Some(namespace) = &self.namespace {
            object["metadata"]["namespace"] = json!(namespace);
        }
        object
    }
}

//! For a controller: objects that are in a cluster, read one at a time.

use serde_json::{Value, json};

use crate::context::ReadOptions;
use crate::diagnostic::{Diagnostic, ManifestError};
use crate::field::{Diagnostics, Field};
use crate::instancetype;
use crate::machine::MachineVersion;
use crate::references::References;
use crate::vm::{Vm, VmReader};

impl Vm {
    /// Reads a `VirtualMachine` or an instance, and gives its notes too. `others` are the objects
    /// that it refers to, as far as the cluster has them.
    pub fn from_object(
        object: &Value,
        others: &[Value],
    ) -> Result<(Self, Vec<Diagnostic>), ManifestError> {
        let mut references = References::of_cluster();
        others
            .iter()
            .chain([object])
            .for_each(|other| references.add(other));
        // No VM of the first release has ever been such an object.
        let options = ReadOptions {
            machine_version: Some(MachineVersion::V2),
            ..ReadOptions::default()
        };
        let reader = VmReader {
            options: &options,
            references: &references,
            makes_pod: false,
        };
        check(object, |field| {
            reader.read(field, field.child("kind").required_text())
        })
    }

    /// The `metadata` and the `spec` of the VM's instance, which needs no instancetype or preference.
    pub fn instance_template(&self) -> Value {
        let mut annotations = self.pod_metadata.annotations.clone();
        annotations.extend(self.machine_annotations());
        json!({
            "metadata": {"labels": self.pod_metadata.labels, "annotations": annotations},
            "spec": self.instance.source,
        })
    }

    /// The account of the VM's pod, if that is not the default one.
    pub fn service_account(&self) -> Option<&str> {
        self.instance
            .pod
            .get("serviceAccountName")?
            .as_str()
            .filter(|name| !name.is_empty())
    }
}

/// Checks an instancetype or a preference.
pub fn check_instancetype(object: &Value) -> Result<(), ManifestError> {
    check(object, instancetype::check_object).map(drop)
}

fn check<T>(
    object: &Value,
    read: impl FnOnce(&Field) -> T,
) -> Result<(T, Vec<Diagnostic>), ManifestError> {
    let diagnostics = Diagnostics::default();
    let result = read(&Field::root(object, &diagnostics));
    let [errors, notes] = [diagnostics.errors, diagnostics.notes].map(|list| {
        let mut list = list.into_inner();
        list.dedup();
        list
    });
    if errors.is_empty() {
        Ok((result, notes))
    } else {
        Err(ManifestError(errors))
    }
}

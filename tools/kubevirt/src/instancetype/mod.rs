//! Instancetypes and preferences: named settings that a `VirtualMachine` takes into its template.
//!
//! They are written into a copy of the template, which is then read like any other.

mod common;
mod expansion;
mod preference;
mod size;

use serde_json::Value;

pub use expansion::Expansion;

use crate::field::{Field, Mapping};
use crate::machine::VmDefinition;
use crate::quantity::{self, MIB};
use crate::references::References;

pub const GROUP: &str = "instancetype.kubevirt.io/";

/// What differs between the two kinds of object.
struct Kind {
    /// The field of a `VirtualMachine` that names one.
    field: &'static str,
    /// The cluster-wide kind, which is the default, and the one in a namespace.
    kinds: [&'static str; 2],
    common: fn(&str) -> Option<Value>,
    check: fn(&Field),
}

const INSTANCETYPE: Kind = Kind {
    field: "instancetype",
    kinds: [
        "VirtualMachineClusterInstancetype",
        "VirtualMachineInstancetype",
    ],
    common: common::instancetype,
    check: size::check,
};
const PREFERENCE: Kind = Kind {
    field: "preference",
    kinds: [
        "VirtualMachineClusterPreference",
        "VirtualMachinePreference",
    ],
    common: common::preference,
    check: preference::check,
};

/// Checks an object of [`GROUP`]. Its values are checked in each VM that they end up in.
pub fn check_object(object: &Field) {
    let kind = object.child("kind");
    let known = [INSTANCETYPE.kinds, PREFERENCE.kinds].concat();
    if let Some(kind) = kind.one_of(&known) {
        let is_size = INSTANCETYPE.kinds.contains(&kind);
        (if is_size { INSTANCETYPE } else { PREFERENCE }.check)(&object.child("spec"));
    }
}

/// An instancetype or a preference that a VM has chosen.
struct Choice<'a> {
    /// Where the VM names it.
    field: Field<'a>,
    /// Such as "the instancetype u1.medium".
    title: String,
    spec: Value,
}

/// The instancetype and the preference of one VM.
pub struct Choices<'a> {
    instancetype: Option<Choice<'a>>,
    preference: Option<Choice<'a>>,
}

impl<'a> Choices<'a> {
    /// `vm` is the `spec` of a `VirtualMachine`, and `template` that of its template.
    pub fn find(
        vm: &Mapping<'a>,
        template: &Value,
        namespace: Option<&str>,
        references: &References,
    ) -> Self {
        let find = |kind: Kind| kind.find(vm.get(kind.field), template, namespace, references);
        Self {
            instancetype: find(INSTANCETYPE),
            preference: find(PREFERENCE),
        }
    }

    /// The template's `spec` with the choices written into it.
    pub fn expand(&self, template: &Value) -> Expansion {
        let mut expansion = Expansion::new(template);
        if let Some(instancetype) = &self.instancetype {
            let preference = self.preference.as_ref().map(|choice| &choice.spec);
            size::apply(
                instancetype,
                preference.unwrap_or(&Value::Null),
                &mut expansion,
            );
        }
        if let Some(preference) = &self.preference {
            preference::apply(preference, &mut expansion);
        }
        expansion
    }

    /// Refuses a VM that is smaller than its preference allows.
    pub fn check_requirements(&self, machine: &VmDefinition) {
        let Some(Choice { field, spec, .. }) = &self.preference else {
            return;
        };
        let (required, config) = (&spec["requirements"], &machine.config);
        let vcpus = required["cpu"]["guest"].as_u64().unwrap_or(0);
        let mib = quantity::amount(&required["memory"]["guest"]).unwrap_or(0) / MIB;
        if vcpus > config.vcpu_count.into() {
            let has = config.vcpu_count;
            field.refuse(format_args!("requires {vcpus} vCPUs, and the VM has {has}"));
        }
        if mib > config.mem_size_mib {
            let has = config.mem_size_mib;
            field.refuse(format_args!(
                "requires {mib}Mi of memory, and the VM has {has}Mi"
            ));
        }
        if let Some(other) = required["architecture"]
            .as_str()
            .filter(|it| *it != "amd64")
        {
            field.refuse(format_args!("requires {other}, and Husk runs on amd64"));
        }
    }
}

impl Kind {
    fn find<'a>(
        &self,
        field: Field<'a>,
        template: &Value,
        namespace: Option<&str>,
        references: &References,
    ) -> Option<Choice<'a>> {
        let matcher = field.object();
        // It names KubeVirt's copy of the object as it was when the VM was made.
        matcher.ignore(&["revisionName"]);
        let policy = matcher.get("inferFromVolumeFailurePolicy");
        let may_fail = policy.one_of(&["Reject", "Ignore"]) == Some("Ignore");
        let (name, volume) = (matcher.get("name"), matcher.get("inferFromVolume"));
        let kind = matcher.get("kind").text();
        if !field.is_set() {
            return None;
        }
        let (name, kind) = match volume.text().filter(|_| !name.asks()) {
            None => (name.required_text(), kind),
            Some(volume_name) => {
                let label = format!("{GROUP}default-{}", self.field);
                let Some(labels) = labels_of(volume_name, &label, template, namespace, references)
                else {
                    let why = format!(
                        "no claim, DataVolume or DataSource behind it is known to have the label {label}"
                    );
                    match may_fail {
                        true => volume.note(format_args!("is ignored: {why}")),
                        false if references.are_in_cluster => volume.refuse(why),
                        false => {
                            volume.refuse(format_args!("{why}; give that object with --reference"))
                        }
                    }
                    return None;
                };
                (
                    labels[&label].as_str()?,
                    labels[format!("{label}-kind")].as_str(),
                )
            }
        };
        // KubeVirt takes any case, and the plural.
        let is_meant = |known: &&str| {
            kind.is_none_or(|kind| known.eq_ignore_ascii_case(kind.trim_end_matches(['s', 'S'])))
        };
        let Some(kind) = self.kinds.into_iter().find(is_meant) else {
            matcher
                .get("kind")
                .refuse(format_args!("must be {}", self.kinds.join(" or ")));
            return None;
        };
        let spec = match references.find(kind, namespace, name) {
            Some(object) => Some(object["spec"].clone()),
            None if kind == self.kinds[0] => (self.common)(name),
            None => None,
        };
        if spec.is_none() && !name.is_empty() {
            let place = if references.are_in_cluster {
                "the cluster"
            } else {
                "the files; add it to them"
            };
            field.refuse(format_args!(
                "the {kind} {name:?} is neither built in nor in {place}"
            ));
        }
        Some(Choice {
            title: format!("the {} {name}", self.field),
            spec: spec?,
            field,
        })
    }
}

/// The labels of the first object behind a volume that has `label`: its claim, or what that is
/// cloned from.
fn labels_of<'a>(
    volume: &str,
    label: &str,
    template: &Value,
    namespace: Option<&'a str>,
    references: &References<'a>,
) -> Option<&'a Value> {
    let mut volumes = template["volumes"].as_array()?.iter();
    let volume = volumes.find(|other| other["name"] == volume)?;
    let name = volume["persistentVolumeClaim"]["claimName"].as_str();
    let mut object =
        references.claim_object(namespace, name.or(volume["dataVolume"]["name"].as_str())?)?;
    // At most a DataVolume, its DataSource, and that one's claim.
    for _ in 0..3 {
        let labels = &object["metadata"]["labels"];
        if labels[label].is_string() {
            return Some(labels);
        }
        let (kind, source) = match &object["spec"]["sourceRef"] {
            Value::Null => ("PersistentVolumeClaim", &object["spec"]["source"]["pvc"]),
            source => ("DataSource", source),
        };
        let namespace = source["namespace"].as_str().or(namespace);
        object = references.find(kind, namespace, source["name"].as_str()?)?;
    }
    None
}

//! The objects that VMs refer to by name: claims, instancetypes and network attachments.

use std::collections::HashMap;

use serde_json::Value;

use crate::machine::Claim;
use crate::quantity;

const DATA_VOLUME: &str = "DataVolume";
const CLAIM: &str = "PersistentVolumeClaim";

/// The objects of all the files that were read, by kind and name, each with its namespace.
#[derive(Default)]
pub struct References<'a> {
    objects: HashMap<(&'a str, &'a str), Vec<Namespaced<'a>>>,
    /// Whether they come from a cluster instead, so that no advice on files applies.
    pub are_in_cluster: bool,
}

type Namespaced<'a> = (Option<&'a str>, &'a Value);

impl<'a> References<'a> {
    pub fn of_cluster() -> Self {
        Self {
            are_in_cluster: true,
            ..Self::default()
        }
    }

    /// Adds an object, or those of a list. They have not been checked.
    pub fn add(&mut self, object: &'a Value) {
        let list = |value: &'a Value| value.as_array().into_iter().flatten();
        let kind = object["kind"].as_str().unwrap_or_default();
        if kind.ends_with("List") {
            return list(&object["items"]).for_each(|item| self.add(item));
        }
        let namespace = object["metadata"]["namespace"].as_str();
        self.insert(kind, namespace, object);
        for template in list(&object["spec"]["dataVolumeTemplates"]) {
            self.insert(DATA_VOLUME, namespace, template);
        }
    }

    fn insert(&mut self, kind: &'a str, namespace: Option<&'a str>, object: &'a Value) {
        if let Some(name) = object["metadata"]["name"].as_str() {
            let same_name = self.objects.entry((kind, name)).or_default();
            same_name.push((namespace, object));
        }
    }

    /// Where either side names no namespace, it may well turn out to be the other's.
    pub fn find(&self, kind: &str, namespace: Option<&str>, name: &str) -> Option<&'a Value> {
        // This shortens the lifetime of the keys, so that they can be compared with the arguments.
        let objects: &HashMap<(&str, &str), Vec<Namespaced<'a>>> = &self.objects;
        let candidates = objects.get(&(kind, name))?;
        let exact = candidates.iter().find(|(other, _)| *other == namespace);
        let possible = || {
            let mut candidates = candidates.iter();
            candidates.find(|(other, _)| other.is_none() || namespace.is_none())
        };
        exact.or_else(possible).map(|(_, object)| *object)
    }

    /// The claim of this name, or else the DataVolume that will make it.
    pub fn claim_object(&self, namespace: Option<&str>, name: &str) -> Option<&'a Value> {
        self.find(CLAIM, namespace, name)
            .or_else(|| self.find(DATA_VOLUME, namespace, name))
    }

    pub fn claim(&self, namespace: Option<&str>, name: &str) -> Claim {
        let Some(object) = self.claim_object(namespace, name) else {
            return Claim::default();
        };
        // A DataVolume has the claim's fields under `pvc`, or under `storage`. With the latter, CDI
        // chooses the mode that suits the storage class.
        let (pvc, storage) = (&object["spec"]["pvc"], &object["spec"]["storage"]);
        let spec = match object["kind"] == CLAIM {
            true => &object["spec"],
            false if pvc.is_object() => pvc,
            false => storage,
        };
        let default_mode = (object["kind"] == CLAIM || pvc.is_object()).then_some("Filesystem");
        let mode = spec["volumeMode"].as_str().or(default_mode);
        let annotations = object["metadata"]["annotations"].as_object();
        let mut keys = annotations.into_iter().flat_map(|all| all.keys());
        Claim {
            is_block: mode.map(|mode| mode == "Block"),
            bytes: quantity::amount(&spec["resources"]["requests"]["storage"]),
            is_imported: self.find(DATA_VOLUME, namespace, name).is_some()
                || keys.any(|key| key.starts_with("cdi.kubevirt.io/storage.import")),
        }
    }
}

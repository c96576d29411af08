//! Reads a VM or an instance, with the objects of the cluster that it refers to.

use anyhow::Result;
use manifest::{Diagnostic, ManifestError, Vm};
use serde_json::Value;

use crate::cluster::Cluster;
use crate::kinds::*;
use crate::object::{Fields, Key, Object};

/// A `VirtualMachine` or an instance that Husk can run.
pub struct Resolved {
    pub vm: Vm,
    /// What works differently from KubeVirt.
    pub notes: Vec<Diagnostic>,
    references: Vec<Value>,
}

impl Resolved {
    /// The outer error is the cluster's, and the inner one the manifest's.
    pub async fn read(cluster: &Cluster, object: &Object) -> Result<Result<Self, ManifestError>> {
        let mut references = Vec::new();
        let (mut wanted, mut next) = (named_by(object), 0);
        // Only `inferFromVolume` needs to know what a volume is cloned from.
        let infers = ["instancetype", "preference"]
            .iter()
            .any(|key| object.has(&format!("/spec/{key}/inferFromVolume")));
        if infers {
            let templates = object.list("/spec/dataVolumeTemplates").iter();
            wanted
                .extend(templates.flat_map(|template| clone_sources(template, object.namespace())));
        }
        while let Some((kind, key)) = wanted.get(next).cloned() {
            next += 1;
            let Some(found) = cluster.get(kind, &key).await? else {
                continue;
            };
            if infers {
                let mut more = inferred_from(&found, object.namespace());
                more.retain(|reference| !wanted.contains(reference));
                wanted.extend(more);
            }
            references.push(found.0);
        }
        Ok(
            Vm::from_object(object, &references).map(|(vm, notes)| Self {
                vm,
                notes,
                references,
            }),
        )
    }

    /// A claim or a DataVolume that the VM names, if the cluster has it.
    pub fn find(&self, kind: &Kind, name: &str) -> Option<&Value> {
        let mut all = self.references.iter();
        all.find(|found| found["kind"] == kind.name && found.text("/metadata/name") == name)
    }
}

type Reference = (&'static Kind, Key);

fn named_by(object: &Object) -> Vec<Reference> {
    let (key, mut all) = (object.key(), Vec::new());
    let spec = object
        .pointer("/spec/template/spec")
        .unwrap_or(&object["spec"]);
    for volume in spec.list("/volumes") {
        for field in [
            "/persistentVolumeClaim/claimName",
            "/ephemeral/persistentVolumeClaim/claimName",
            "/dataVolume/name",
        ] {
            if let Some(name) = volume.at(field).as_str() {
                all.extend([CLAIM, DATA_VOLUME].map(|kind| (kind, key.sibling(name))));
            }
        }
    }
    for network in spec.list("/networks") {
        let id = network.text("/multus/networkName");
        let (namespace, name) = id.split_once('/').unwrap_or((&key.namespace, id));
        all.push((NETWORK_ATTACHMENT, Key::new(namespace, name)));
    }
    let names =
        ["/spec/instancetype/name", "/spec/preference/name"].map(|field| object.text(field));
    all.extend(choices(names, &key.namespace));
    all
}

/// The objects that an instancetype and a preference of these names may be.
fn choices([instancetype, preference]: [&str; 2], namespace: &str) -> [Reference; 4] {
    [
        (INSTANCETYPE, Key::new(namespace, instancetype)),
        (CLUSTER_INSTANCETYPE, Key::new("", instancetype)),
        (PREFERENCE, Key::new(namespace, preference)),
        (CLUSTER_PREFERENCE, Key::new("", preference)),
    ]
}

/// What a claim, a DataVolume or a DataSource leads to: its source, and what its labels choose.
fn inferred_from(volume: &Object, vm_namespace: &str) -> Vec<Reference> {
    let names = ["instancetype", "preference"].map(|what| {
        volume.text(&format!(
            "/metadata/labels/instancetype.kubevirt.io~1default-{what}"
        ))
    });
    let choices = choices(names, vm_namespace).into_iter();
    choices
        .chain(clone_sources(volume, volume.namespace()))
        .collect()
}

/// What a DataVolume or a DataSource in `namespace` is a copy of. A snapshot counts as a claim.
///
/// Only one is valid, but all are given, so that no harmless source can hide another from a check.
pub fn clone_sources(volume: &Value, namespace: &str) -> Vec<Reference> {
    let places = [
        (DATA_SOURCE, "/spec/sourceRef"),
        (DATA_SOURCE, "/spec/source/dataSource"),
        (CLAIM, "/spec/source/pvc"),
        (CLAIM, "/spec/source/snapshot"),
    ];
    let named = places.into_iter().filter(|(_, field)| volume.has(field));
    let reference = |(kind, field)| {
        let source = volume.at(field);
        let own = Some(source.text("/namespace")).filter(|own| !own.is_empty());
        (
            kind,
            Key::new(own.unwrap_or(namespace), source.text("/name")),
        )
    };
    named.map(reference).collect()
}

//! Registers KubeVirt's API with the cluster.
//!
//! None of this is in `controller.yaml`, because applying that would overwrite an installed
//! KubeVirt before anything could refuse.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};
use subresources::GROUP;

use crate::cluster::{Cluster, NAME};
use crate::keys::Keys;
use crate::kinds::*;
use crate::object::{Fields, Key, Object};
use crate::pod::POD_PREFIX;

const MANAGED_BY: &str = "/metadata/labels/app.kubernetes.io~1managed-by";
/// The columns of `kubectl get`: each has a heading and a path.
type Columns = &'static [(&'static str, &'static str)];
const AGE: (&str, &str) = ("Age", ".metadata.creationTimestamp");
const PHASE: (&str, &str) = ("Phase", ".status.phase");
const READY: (&str, &str) = ("Ready", ".status.conditions[?(@.type=='Ready')].status");

/// Each kind, with its short names and its columns.
#[rustfmt::skip]
const RESOURCES: [(&Kind, &[&str], Columns); 7] = [
    (VM, &["vm", "vms"], &[AGE, ("Status", ".status.printableStatus"), READY]),
    (INSTANCE, &["vmi", "vmis"],
        &[AGE, PHASE, ("IP", ".status.interfaces[0].ipAddress"), ("NodeName", ".status.nodeName"), READY]),
    (MIGRATION, &["vmim", "vmims"], &[PHASE, ("VMI", ".spec.vmiName")]),
    (INSTANCETYPE, &["vminstancetype", "vminstancetypes", "vmf", "vmfs"], &[AGE]),
    (CLUSTER_INSTANCETYPE, &["vmclusterinstancetype", "vmclusterinstancetypes", "vmcf", "vmcfs"], &[AGE]),
    (PREFERENCE, &["vmpref", "vmprefs", "vmp", "vmps"], &[AGE]),
    (CLUSTER_PREFERENCE, &["vmcp", "vmcps"], &[AGE]),
];

/// Defines the custom resources, unless another program has any part of this API.
pub async fn define_resources(cluster: &Cluster) -> Result<()> {
    let definitions = RESOURCES.map(definition);
    let names = definitions.iter().map(|definition| (CRD, definition.key()));
    let others = [
        (CRD, Key::new("", "kubevirts.kubevirt.io")),
        (API_SERVICE, api_service_key()),
    ];
    for (kind, key) in others.into_iter().chain(names) {
        let found = cluster.get(kind, &key).await?;
        ensure!(
            found.is_none_or(|found| found.text(MANAGED_BY) == NAME),
            "KubeVirt is installed: the {} {} is not Husk's. Remove KubeVirt, or use `husk render` beside it",
            kind.name,
            key.name
        );
    }
    for definition in &definitions {
        cluster.apply(CRD, definition).await?;
    }
    Ok(())
}

/// The schema is open, since the webhook gives better findings than a schema could.
fn definition((kind, short_names, columns): (&Kind, &[&str], Columns)) -> Object {
    let open = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let column = |&(name, path): &(&str, &str)| json!({"name": name, "jsonPath": path, "type": if name == "Age" { "date" } else { "string" }});
    let mut version = json!({
        "name": kind.api_version.rsplit('/').next(),
        "served": true,
        "storage": true,
        "schema": {"openAPIV3Schema": {"type": "object", "properties": {"spec": open, "status": open}}},
        "additionalPrinterColumns": Vec::from_iter(columns.iter().map(column)),
    });
    if [VM, MIGRATION].contains(&kind) {
        version.set("/subresources/status", json!({}));
    }
    let is_namespaced = ![CLUSTER_INSTANCETYPE, CLUSTER_PREFERENCE].contains(&kind);
    let mut definition = json!({"spec": {
        "group": kind.group(),
        "scope": if is_namespaced { "Namespaced" } else { "Cluster" },
        "names": {"kind": kind.name, "plural": kind.plural, "shortNames": short_names},
        "versions": [version],
    }});
    definition.set(
        "/spec/names/categories",
        is_namespaced.then(|| json!(["all"])),
    );
    definition.set(MANAGED_BY, NAME);
    Object::new(
        CRD,
        &Key::new("", &format!("{}.{}", kind.plural, kind.group())),
        definition,
    )
}

fn api_service_key() -> Key {
    Key::new("", &format!("v1.{GROUP}"))
}

/// The first step of the webhooks' paths. The API server shows no certificate to a webhook, so this
/// keeps casual callers out. It is no proof: the API server quotes it when a call has failed.
pub fn webhook_token(keys: &Keys) -> String {
    keys.derive("webhooks")
}

/// Points the API server at our Service, for the aggregated API and the webhooks.
pub async fn register_server(cluster: &Cluster, namespace: &str, keys: &Keys) -> Result<()> {
    let review = Object::new(SELF_REVIEW, &Key::new("", ""), json!({}));
    let own_name = cluster
        .create(SELF_REVIEW, &review)
        .await?
        .at("/status/userInfo/username")
        .clone();
    let bundle = BASE64_STANDARD.encode(&keys.trusted);
    let webhook = |name: &str, rules: Value, condition: String, side_effects: &str| {
        let path = format!("/{}/{name}", webhook_token(keys));
        json!({"webhooks": [{
            "name": format!("{name}.husk.io"),
            "clientConfig": {"caBundle": bundle, "service": {"namespace": namespace, "name": NAME, "path": path}},
            "rules": rules,
            "matchConditions": [{"name": "applies", "expression": condition}],
            "sideEffects": side_effects,
            "failurePolicy": "Fail",
            "timeoutSeconds": 30,
            "admissionReviewVersions": ["v1"],
        }]})
    };
    let rule = |group: &str, resource: &str, operations: &[&str]| json!({"apiGroups": [group], "apiVersions": ["*"], "resources": [resource], "operations": operations});
    let admission = webhook(
        "admission",
        json!(RESOURCES.map(|(kind, ..)| rule(kind.group(), kind.plural, &["CREATE", "UPDATE"]))),
        // Finalizers can then be removed while the controller is away.
        format!(
            "request.userInfo.username != {own_name} && \
             (oldObject == null || !has(oldObject.metadata.deletionTimestamp))"
        ),
        "None",
    );
    let eviction = webhook(
        "eviction",
        json!([rule("", "pods/eviction", &["CREATE"])]),
        format!("request.name.startsWith('{POD_PREFIX}')"),
        "NoneOnDryRun",
    );
    let api_service = json!({"spec": {
        "group": GROUP,
        "version": "v1",
        "groupPriorityMinimum": 1000,
        "versionPriority": 15,
        "caBundle": bundle,
        "service": {"namespace": namespace, "name": NAME},
    }});

    // So that deleting what `controller.yaml` made takes these away too.
    let own_key = Key::new("", NAME);
    let owner = cluster.get(CLUSTER_ROLE, &own_key).await?;
    let owner = owner.context("the ClusterRole of controller.yaml is missing")?;
    for (kind, key, mut object) in [
        (MUTATING_WEBHOOKS, &own_key, admission),
        (VALIDATING_WEBHOOKS, &own_key, eviction),
        (API_SERVICE, &api_service_key(), api_service),
    ] {
        object.set(MANAGED_BY, NAME);
        object.push("/metadata/ownerReferences", owner.reference());
        cluster.apply(kind, &Object::new(kind, key, object)).await?;
    }
    Ok(())
}

//! The webhook that checks users' objects as they are applied, and fills in what they must keep.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use manifest::{MachineVersion, ManifestError, RenderOptions, thousandths};
use serde_json::{Value, json};
use subresources::Caller;

use super::Server;
use super::access::IGNITION;
use super::response::refusal;
use crate::kinds::{INSTANCE, MIGRATION, VM};
use crate::object::{FINALIZER, Fields, Object, merge_patch};
use crate::resolve::Resolved;
use crate::rules::{MIGRATION_LABEL, migration_obstacle};

const UUID: &str = "/spec/template/spec/domain/firmware/uuid";
const MIGRATION_FIELDS: [&str; 3] = ["vmiName", "addedNodeSelector", "priority"];

impl Server {
    /// Gives the fields of the `AdmissionResponse` to a request that is allowed.
    pub(super) async fn admit(&self, request: &Value) -> Result<Value> {
        let caller: Caller = serde_json::from_value(request["userInfo"].clone())?;
        let (sent, kind) = (&request["object"], request.text("/kind/kind"));
        let old = request
            .has("/oldObject")
            .then(|| Object(request["oldObject"].clone()));
        let mut object = Object(sent.clone());
        if ![VM.name, INSTANCE.name, MIGRATION.name].contains(&kind) {
            manifest::check_instancetype(&object).map_err(invalid)?;
            return Ok(json!({}));
        }
        object.set("/metadata/namespace", request.text("/namespace"));
        if !object.has_finalizer(FINALIZER) {
            object.push("/metadata/finalizers", json!(FINALIZER));
        }
        // An instance's status is not a subresource, and yet only we may write it.
        if kind == INSTANCE.name {
            object.set("/status", old.as_ref().map(|old| old["status"].clone()));
        }
        // `kubectl replace` and Cluster API send the VM without what we have added.
        if let Some(old) = old
            .as_ref()
            .filter(|_| kind == VM.name && object.text(UUID).is_empty())
        {
            object.set(UUID, old.at(UUID).clone());
        }

        if let Some(old) = &old {
            let template = if kind == VM.name {
                "/spec/template"
            } else {
                ""
            };
            undo_respelling(&mut object, old, &format!("{template}/spec/domain"));
        }

        let mut warnings = Vec::new();
        match &old {
            Some(old)
                if merge_patch(&old["spec"], &object["spec"]).is_none()
                    && old.at(IGNITION) == object.at(IGNITION) => {}
            Some(_) if kind != VM.name => {
                return Err(refusal(
                    400,
                    format!("the spec of a {kind} cannot be changed"),
                ));
            }
            _ if kind == MIGRATION.name => self.admit_migration(&mut object).await?,
            _ => {
                let resolved = self.validate(&object).await?;
                self.authorize_changes(&caller, &object, &resolved, old.as_ref())
                    .await?;
                // Written down, it stays the same when the VM is restored under another name.
                let machine = resolved.vm.machine();
                if kind == VM.name
                    && object.has("/spec/template")
                    && machine.version != MachineVersion::V1
                {
                    object.set(UUID, machine.instance_id.as_str());
                }
                let notes = resolved
                    .notes
                    .iter()
                    .filter(|note| note.path != "metadata.generateName");
                warnings.extend(notes.map(ToString::to_string));
            }
        }
        let changes = ["metadata", "spec", "status"]
            .into_iter()
            .filter(|part| object[part] != sent[part]);
        let patch = Value::from_iter(changes.map(|part| match &object[part] {
            Value::Null => json!({"op": "remove", "path": format!("/{part}")}),
            value => json!({"op": "add", "path": format!("/{part}"), "value": value}),
        }));
        Ok(
            json!({"warnings": warnings, "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(patch.to_string())}),
        )
    }

    pub(super) async fn validate(&self, object: &Object) -> Result<Resolved> {
        if object["kind"] == VM.name && !object.has("/spec/template") {
            return Err(refusal(400, "spec.template: is required"));
        }
        let resolved = Resolved::read(self.cluster, object)
            .await?
            .map_err(invalid)?;
        resolved
            .vm
            .pod(&RenderOptions::default())
            .map_err(invalid)?;
        Ok(resolved)
    }

    async fn admit_migration(&self, migration: &mut Object) -> Result<()> {
        let mut fields = migration["spec"].as_object().into_iter().flatten();
        if let Some((field, _)) =
            fields.find(|(field, _)| !MIGRATION_FIELDS.contains(&field.as_str()))
        {
            return Err(refusal(400, format!("spec.{field}: is not supported")));
        }
        let name = migration.text("/spec/vmiName").to_owned();
        let instance = self.find(INSTANCE, &migration.key().sibling(&name)).await?;
        if let Some(why) = migration_obstacle(Some(&instance)) {
            return Err(refusal(409, why));
        }
        migration.set(MIGRATION_LABEL, manifest::label_value(&name));
        Ok(())
    }
}

/// A Go client that changes only a label sends the rest back in its own spelling: `4Gi` for `4096Mi`,
/// and `{}` for a struct that was left out. That must not count as a change of the VM.
fn undo_respelling(object: &mut Object, old: &Object, domain: &str) {
    for field in ["resources", "devices"].map(|name| format!("{domain}/{name}")) {
        if !old.has(&field) && *object.at(&field) == json!({}) {
            object.set(&field, Value::Null);
        }
    }
    for group in ["memory", "resources/requests", "resources/limits"] {
        let group = format!("{domain}/{group}");
        for (name, was) in old.at(&group).as_object().into_iter().flatten() {
            let field = format!("{group}/{}", name.replace('/', "~1"));
            if thousandths(was).is_some_and(|was| thousandths(object.at(&field)) == Some(was)) {
                object.set(&field, was.clone());
            }
        }
    }
}

fn invalid(findings: ManifestError) -> anyhow::Error {
    refusal(400, format!("Husk cannot run this:\n{findings}"))
}

//! Kubernetes objects as JSON.
//!
//! They have no types of their own here, because `husk-kubevirt` is what knows and checks KubeVirt's
//! fields, and because a write must keep the fields that nobody here knows.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, SystemTime};

use serde_json::{Map, Value, json};

use crate::kinds::Kind;

/// Keeps an object until the controller has ended what belongs to it.
pub const FINALIZER: &str = "husk.io/controller";

/// The namespace and the name of an object. A cluster-wide one has an empty namespace.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    /// Another name in the same namespace.
    pub fn sibling(&self, name: &str) -> Self {
        Self::new(&self.namespace, name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}/{}", self.namespace, self.name)
    }
}

/// Reads and writes by JSON pointer. What is absent or of another type reads as empty, and a write
/// replaces it, so no object can cause a panic.
pub trait Fields {
    fn at(&self, pointer: &str) -> &Value;

    fn set(&mut self, pointer: &str, value: impl Into<Value>);

    fn text(&self, pointer: &str) -> &str {
        self.at(pointer).as_str().unwrap_or_default()
    }

    fn list(&self, pointer: &str) -> &[Value] {
        self.at(pointer).as_array().map_or(&[], Vec::as_slice)
    }

    fn has(&self, pointer: &str) -> bool {
        !self.at(pointer).is_null()
    }

    fn time(&self, pointer: &str) -> Option<SystemTime> {
        humantime::parse_rfc3339(self.text(pointer)).ok()
    }

    fn push(&mut self, pointer: &str, item: Value) {
        self.set(pointer, [self.list(pointer), &[item]].concat());
    }

    fn retain(&mut self, pointer: &str, keep: impl Fn(&Value) -> bool) {
        let kept = Vec::from_iter(self.list(pointer).iter().filter(|item| keep(item)).cloned());
        self.set(pointer, Some(kept).filter(|kept| !kept.is_empty()));
    }
}

impl Fields for Value {
    fn at(&self, pointer: &str) -> &Value {
        self.pointer(pointer).unwrap_or(&Value::Null)
    }

    /// Null removes the field.
    fn set(&mut self, pointer: &str, value: impl Into<Value>) {
        let value = value.into();
        let unescape = |step: &str| step.replace("~1", "/");
        let (parents, last) = pointer.rsplit_once('/').unwrap_or(("", pointer));
        if value.is_null() {
            if let Some(Value::Object(parent)) = self.pointer_mut(parents) {
                parent.remove(&unescape(last));
            }
            return;
        }
        let mut place = self;
        for step in pointer.split('/').skip(1) {
            if !place.is_object() {
                *place = json!({});
            }
            place = &mut place[unescape(step)];
        }
        *place = value;
    }
}

/// An object with `metadata`.
#[derive(Clone, Debug, PartialEq)]
pub struct Object(pub Value);

impl Deref for Object {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

impl DerefMut for Object {
    fn deref_mut(&mut self) -> &mut Value {
        &mut self.0
    }
}

impl Object {
    /// `rest` has the fields other than the kind and the name.
    pub fn new(kind: &Kind, key: &Key, mut rest: Value) -> Self {
        rest.set("/apiVersion", kind.api_version);
        rest.set("/kind", kind.name);
        for (field, text) in [
            ("/metadata/namespace", &key.namespace),
            ("/metadata/name", &key.name),
        ] {
            rest.set(field, Some(text.as_str()).filter(|text| !text.is_empty()));
        }
        Self(rest)
    }

    pub fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    pub fn namespace(&self) -> &str {
        self.text("/metadata/namespace")
    }

    pub fn key(&self) -> Key {
        Key::new(self.namespace(), self.name())
    }

    pub fn uid(&self) -> &str {
        self.text("/metadata/uid")
    }

    /// The `resourceVersion`, which grows with each write to objects of one kind.
    pub fn version(&self) -> u64 {
        self.text("/metadata/resourceVersion").parse().unwrap_or(0)
    }

    pub fn age(&self) -> Duration {
        let created = self.time("/metadata/creationTimestamp");
        created
            .and_then(|time| time.elapsed().ok())
            .unwrap_or_default()
    }

    pub fn is_deleting(&self) -> bool {
        self.has("/metadata/deletionTimestamp")
    }

    pub fn phase(&self) -> &str {
        self.text("/status/phase")
    }

    /// Whether this pod, instance or migration has ended.
    pub fn is_final(&self) -> bool {
        matches!(self.phase(), "Succeeded" | "Failed")
    }

    /// The reference to the object that controls this one.
    pub fn controller(&self) -> Option<&Value> {
        let mut owners = self.list("/metadata/ownerReferences").iter();
        owners.find(|owner| owner["controller"] == true)
    }

    pub fn is_controlled_by(&self, owner: &Self) -> bool {
        self.controller()
            .is_some_and(|found| found["uid"] == owner.uid())
    }

    pub fn set_controller(&mut self, owner: &Self) {
        let mut reference = owner.reference();
        reference.set("/controller", true);
        reference.set("/blockOwnerDeletion", true);
        self.push("/metadata/ownerReferences", reference);
    }

    pub fn reference(&self) -> Value {
        json!({"apiVersion": self["apiVersion"], "kind": self["kind"], "name": self.name(), "uid": self.uid()})
    }

    pub fn has_finalizer(&self, name: &str) -> bool {
        self.list("/metadata/finalizers").contains(&json!(name))
    }

    pub fn condition(&self, kind: &str) -> Option<&Value> {
        let mut conditions = self.list("/status/conditions").iter();
        conditions.find(|condition| condition["type"] == kind)
    }

    pub fn is(&self, condition: &str) -> bool {
        self.condition(condition)
            .is_some_and(|found| found["status"] == "True")
    }

    /// The condition, if it is there and false.
    pub fn failed(&self, condition: &str) -> Option<&Value> {
        self.condition(condition)
            .filter(|found| found["status"] == "False")
    }

    /// Setting what is there already changes nothing, so that a settled object is never written.
    pub fn set_condition(&mut self, kind: &str, is_true: bool, reason: &str, message: &str) {
        let status = if is_true { "True" } else { "False" };
        let same = self.condition(kind).filter(|old| old["status"] == status);
        let since = same.map_or_else(|| now().into(), |old| old["lastTransitionTime"].clone());
        let mut condition = json!({"type": kind, "status": status, "lastTransitionTime": since});
        for (field, text) in [("/reason", reason), ("/message", message)] {
            condition.set(field, Some(text).filter(|text| !text.is_empty()));
        }
        self.put_condition(condition);
    }

    pub fn put_condition(&mut self, condition: Value) {
        let mut all = self.list("/status/conditions").to_vec();
        match all.iter_mut().find(|old| old["type"] == condition["type"]) {
            Some(old) => *old = condition,
            None => all.push(condition),
        }
        self.set("/status/conditions", all);
    }

    pub fn remove_condition(&mut self, kind: &str) {
        self.retain("/status/conditions", |condition| condition["type"] != kind);
    }
}

pub fn now() -> String {
    timestamp(SystemTime::now())
}

pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

/// To Kubernetes, a null field is an absent one.
pub fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(without_nulls).collect(),
        Value::Object(fields) => {
            let set = fields.iter().filter(|(_, value)| !value.is_null());
            set.map(|(key, value)| (key.clone(), without_nulls(value)))
                .collect()
        }
        other => other.clone(),
    }
}

/// The JSON merge patch that turns `old` into `new`, if they differ.
pub fn merge_patch(old: &Value, new: &Value) -> Option<Value> {
    let (Value::Object(old_fields), Value::Object(new_fields)) = (old, new) else {
        return Some(without_nulls(new)).filter(|new| *new != without_nulls(old));
    };
    let keys = old_fields.keys().chain(
        new_fields
            .keys()
            .filter(|key| !old_fields.contains_key(*key)),
    );
    let changes = Map::from_iter(
        keys.filter_map(|key| Some((key.clone(), merge_patch(&old[key], &new[key])?))),
    );
    (!changes.is_empty()).then_some(Value::Object(changes))
}

#[test]
fn a_patch_has_only_what_has_changed() {
    let old = json!({"a": {"gone": 1, "same": [{"x": null}]}, "text": "t"});
    let mut new = old.clone();
    assert_eq!(merge_patch(&old, &without_nulls(&new)), None);
    new.set("/a/gone", Value::Null);
    new.set("/never/there", Value::Null);
    new.set("/text/b~1c", 2);
    assert_eq!(
        merge_patch(&old, &new),
        Some(json!({"a": {"gone": null}, "text": {"b/c": 2}}))
    );
}

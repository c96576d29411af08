//! A copy of a VM's template, into which settings are written.

use serde_json::{Map, Value, json};

use crate::field::Field;

/// The `spec` of an instance, and the annotations that come with it. A path is a JSON pointer.
pub struct Expansion {
    pub spec: Value,
    pub annotations: Map<String, Value>,
    /// For the VM's `dataVolumeTemplates` that name none.
    pub storage_class: Option<String>,
    /// The path of each value that was written, and where it came from.
    origins: Vec<(String, String)>,
}

impl Expansion {
    pub fn new(spec: &Value) -> Self {
        Self {
            spec: spec.clone(),
            annotations: Map::new(),
            storage_class: None,
            origins: Vec::new(),
        }
    }

    /// As in Go, an empty string, and a count of zero, are the same as none.
    pub(super) fn has(&self, path: &str) -> bool {
        self.spec
            .pointer(path)
            .is_some_and(|value| !value.is_null() && value != "" && value != 0)
    }

    pub(super) fn len(&self, path: &str) -> usize {
        let list = self.spec.pointer(path).and_then(Value::as_array);
        list.map_or(0, Vec::len)
    }

    /// Writes a value where the template has none.
    pub(super) fn set_default(&mut self, path: &str, value: &Value, origin: &str) {
        if !value.is_null()
            && !self.has(path)
            && let Some(place) = self.make_place(path)
        {
            *place = value.clone();
            self.origins.push((path.into(), origin.into()));
        }
    }

    /// Adds to a list.
    pub(super) fn extend(&mut self, path: &str, items: Vec<Value>) {
        match self.make_place(path) {
            Some(Value::Array(list)) => list.extend(items),
            Some(place @ Value::Null) => *place = Value::Array(items),
            _ => {}
        }
    }

    /// Makes the parents that are missing. One of the wrong type is left for the reader to report.
    fn make_place(&mut self, path: &str) -> Option<&mut Value> {
        let mut place = &mut self.spec;
        for step in path.split('/').skip(1) {
            if place.is_null() {
                *place = json!({});
            }
            place = match (place, step.parse::<usize>()) {
                (Value::Object(object), _) => object.entry(step).or_insert(Value::Null),
                (Value::Array(list), Ok(index)) => list.get_mut(index)?,
                _ => return None,
            };
        }
        Some(place)
    }

    /// Adds annotations, without replacing any.
    pub(super) fn annotate(&mut self, annotations: &Value) {
        for (key, value) in annotations.as_object().into_iter().flatten() {
            self.annotations.entry(key).or_insert(value.clone());
        }
    }

    /// Once `spec` has been read, says in each finding on a written value where that came from.
    pub fn attribute(&self, spec: &Field) {
        for (path, origin) in &self.origins {
            spec.attribute(&field_path(path), origin);
        }
    }
}

/// Turns `/disks/0/bus` into `disks[0].bus`.
pub(super) fn field_path(pointer: &str) -> String {
    let step = |step: &str| match step.parse::<usize>() {
        Ok(index) => format!("[{index}]"),
        Err(_) => format!(".{step}"),
    };
    let path: String = pointer.split('/').skip(1).map(step).collect();
    path.trim_start_matches('.').into()
}

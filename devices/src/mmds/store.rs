//! The document that the host writes and the guest reads.

use std::fmt;

use serde_json::{Map, Value};

/// Why the metadata was left as it was.
#[derive(Debug, PartialEq, Eq)]
pub enum StoreError {
    TooLarge { limit: usize },
    NothingToPatch,
}

impl fmt::Display for StoreError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooLarge { limit } => {
                write!(
                    out,
                    "the metadata would exceed {limit} bytes; see --mmds-size-limit"
                )
            }
            Self::NothingToPatch => out.write_str("the metadata is not initialized; PUT it first"),
        }
    }
}

/// The metadata: one JSON document of bounded size.
pub struct Store {
    document: Option<Value>,
    limit: usize,
}

impl Store {
    /// `limit` bounds the document's length as compact JSON.
    pub fn new(limit: usize) -> Self {
        Self {
            document: None,
            limit,
        }
    }

    pub fn get(&self) -> Option<&Value> {
        self.document.as_ref()
    }

    pub fn put(&mut self, document: Value) -> Result<(), StoreError> {
        if document.to_string().len() > self.limit {
            return Err(StoreError::TooLarge { limit: self.limit });
        }
        self.document = Some(document);
        Ok(())
    }

    pub fn patch(&mut self, patch: Value) -> Result<(), StoreError> {
        let document = self.document.clone().ok_or(StoreError::NothingToPatch)?;
        self.put(merge(document, patch))
    }
}

/// A JSON merge patch (RFC 7396).
fn merge(target: Value, patch: Value) -> Value {
    let Value::Object(changes) = patch else {
        return patch;
    };
    let mut fields = if let Value::Object(fields) = target {
        fields
    } else {
        Map::new()
    };
    for (name, change) in changes {
        let old = fields.remove(&name).unwrap_or_default();
        if !change.is_null() {
            fields.insert(name, merge(old, change));
        }
    }
    fields.into()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_patch_merges_and_a_refused_one_changes_nothing() {
        let mut store = Store::new(40);
        assert_eq!(store.patch(json!({})), Err(StoreError::NothingToPatch));
        store.put(json!({"a": {"b": "1", "c": "2"}})).unwrap();
        store.patch(json!({"a": {"b": null, "d": "3"}})).unwrap();
        let large = json!({"e": "x".repeat(40)});
        assert_eq!(store.patch(large), Err(StoreError::TooLarge { limit: 40 }));
        assert_eq!(store.get(), Some(&json!({"a": {"c": "2", "d": "3"}})));
    }
}

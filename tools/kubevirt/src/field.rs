//! A cursor over a document that collects every error instead of stopping at the first.

use std::cell::RefCell;
use std::fmt;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::diagnostic::Diagnostic;

static NULL: Value = Value::Null;

/// Collects the errors and notes of one document.
#[derive(Default)]
pub struct Diagnostics {
    pub errors: RefCell<Vec<Diagnostic>>,
    pub notes: RefCell<Vec<Diagnostic>>,
}

/// A value at a path in a document. A field that is absent is null.
///
/// Its accessors record an error and return `None` if the value has the wrong type.
#[derive(Clone)]
pub struct Field<'a> {
    pub value: &'a Value,
    path: String,
    diagnostics: &'a Diagnostics,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value, diagnostics: &'a Diagnostics) -> Self {
        Self {
            value,
            path: String::new(),
            diagnostics,
        }
    }

    /// The field under `key`. Unlike [`Self::object`], it does not report the other keys as unknown.
    pub fn child(&self, key: &str) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self {
            value: self.value.get(key).unwrap_or(&NULL),
            path: format!("{}{dot}{key}", self.path),
            diagnostics: self.diagnostics,
        }
    }

    /// The same place in the document, with another value.
    pub fn with_value<'b>(&self, value: &'b Value) -> Field<'b>
    where
        'a: 'b,
    {
        Field {
            value,
            path: self.path.clone(),
            diagnostics: self.diagnostics,
        }
    }

    /// Tells where the value under `path` came from, in what has been said of it so far. It is for
    /// values that are not in the user's text.
    pub fn attribute(&self, path: &str, origin: &str) {
        let path = format!("{}.{path}", self.path);
        for list in [&self.diagnostics.errors, &self.diagnostics.notes] {
            for found in list.borrow_mut().iter_mut() {
                let rest = found.path.strip_prefix(&path);
                if rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '['])) {
                    found.message += &format!(" (it comes from {origin})");
                }
            }
        }
    }

    pub fn is_set(&self) -> bool {
        !self.value.is_null()
    }

    fn diagnostic(&self, message: impl fmt::Display) -> Diagnostic {
        Diagnostic {
            file: None,
            line: None,
            path: self.path.clone(),
            message: message.to_string(),
        }
    }

    pub fn refuse(&self, why: impl fmt::Display) {
        self.diagnostics
            .errors
            .borrow_mut()
            .push(self.diagnostic(why));
    }

    /// Says that the field is accepted, but works differently from KubeVirt's.
    pub fn note(&self, how: impl fmt::Display) {
        self.diagnostics
            .notes
            .borrow_mut()
            .push(self.diagnostic(how));
    }

    /// Whether the field is neither absent, false nor empty.
    pub fn asks(&self) -> bool {
        match self.value {
            Value::Null | Value::Bool(false) => false,
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            _ => true,
        }
    }

    /// Adds a note, if the field asks for anything.
    pub fn note_if_asked(&self, how: impl fmt::Display) {
        if self.asks() {
            self.note(how);
        }
    }

    /// Refuses the field, if it asks for anything.
    pub fn unsupported(&self, why: &str) {
        if self.asks() {
            self.refuse(format_args!("is not supported: {why}"));
        }
    }

    /// Unwraps a result, or refuses the field with its error.
    pub fn accept<T>(&self, result: Result<T, impl fmt::Display>) -> Option<T> {
        result.map_err(|why| self.refuse(why)).ok()
    }

    fn typed<T>(&self, found: Option<T>, expected: &str) -> Option<T> {
        if found.is_none() && self.is_set() {
            self.refuse(format_args!("must be {expected}"));
        }
        found
    }

    /// As in Kubernetes, an empty string is the same as none.
    pub fn text(&self) -> Option<&'a str> {
        self.typed(self.value.as_str(), "a string; quote it")
            .filter(|text| !text.is_empty())
    }

    pub fn owned_text(&self) -> Option<String> {
        self.text().map(str::to_owned)
    }

    pub fn required_text(&self) -> &'a str {
        if !self.is_set() || self.value.as_str() == Some("") {
            self.refuse("is required");
        }
        self.text().unwrap_or_default()
    }

    /// A required name that is also safe as a file name.
    pub fn label(&self) -> &'a str {
        let text = self.required_text();
        if !text.is_empty() && !is_dns_label(text) {
            self.refuse(format_args!(
                "{text:?} must be at most 63 lower-case letters, digits and inner hyphens"
            ));
        }
        text
    }

    pub fn one_of(&self, allowed: &[&str]) -> Option<&'a str> {
        let text = self.text()?;
        if !allowed.contains(&text) {
            let allowed = allowed.join(" or ");
            self.refuse(format_args!("{text:?} is not supported: use {allowed}"));
            return None;
        }
        Some(text)
    }

    pub fn flag(&self) -> Option<bool> {
        self.typed(self.value.as_bool(), "true or false")
    }

    pub fn is_true(&self) -> bool {
        self.flag() == Some(true)
    }

    pub fn number(&self, range: RangeInclusive<u32>) -> Option<u32> {
        let number = self.value.as_u64().and_then(|n| u32::try_from(n).ok());
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.typed(number.filter(|number| range.contains(number)), &expected)
    }

    pub fn items(&self) -> Vec<Self> {
        let items = self.typed(self.value.as_array(), "a list");
        let item = |(index, value): (usize, &'a Value)| Self {
            value,
            path: format!("{}[{index}]", self.path),
            diagnostics: self.diagnostics,
        };
        items.into_iter().flatten().enumerate().map(item).collect()
    }

    /// A map whose keys are the user's own.
    pub fn map(&self) -> Map<String, Value> {
        let map = self.typed(self.value.as_object(), "a mapping");
        map.cloned().unwrap_or_default()
    }

    /// A map of the user's own keys to strings, such as labels.
    pub fn strings(&self) -> Map<String, Value> {
        let map = self.map();
        for key in map.keys() {
            self.child(key).text();
        }
        map
    }

    /// An object without fields, such as `rng: {}`. Tells whether it is there.
    pub fn marker(&self) -> bool {
        self.object();
        self.is_set()
    }

    pub fn object(&self) -> Mapping<'a> {
        self.typed(self.value.as_object(), "a mapping");
        Mapping {
            field: self.clone(),
            known: RefCell::default(),
        }
    }
}

/// A mapping with fixed keys. When it is dropped, each key that was never read is reported as
/// unknown.
pub struct Mapping<'a> {
    field: Field<'a>,
    known: RefCell<Vec<&'static str>>,
}

impl<'a> Mapping<'a> {
    pub fn get(&self, key: &'static str) -> Field<'a> {
        self.known.borrow_mut().push(key);
        self.field.child(key)
    }

    /// Accepts keys that have no bearing on the VM.
    pub fn ignore(&self, keys: &[&'static str]) {
        self.known.borrow_mut().extend_from_slice(keys);
    }

    pub fn unsupported(&self, keys: &[&'static str], why: &str) {
        for &key in keys {
            self.get(key).unsupported(why);
        }
    }

    /// The one of `keys` that is set, if any is.
    pub fn choice(&self, keys: &[&'static str]) -> Option<(&'static str, Field<'a>)> {
        let mut chosen = None;
        for &key in keys {
            let field = self.get(key);
            if !field.is_set() {
                continue;
            }
            if let Some((first, _)) = &chosen {
                field.refuse(format_args!("cannot be given together with {first}"));
            } else {
                chosen = Some((key, field));
            }
        }
        chosen
    }
}

impl Drop for Mapping<'_> {
    fn drop(&mut self) {
        let known = self.known.borrow();
        for key in self.field.value.as_object().into_iter().flat_map(Map::keys) {
            if known.contains(&key.as_str()) {
                continue;
            }
            let lower = key.to_lowercase();
            let nearest = known
                .iter()
                .filter(|known| known.len().abs_diff(key.len()) <= 2)
                .map(|known| (strsim::osa_distance(&lower, &known.to_lowercase()), *known))
                .min();
            self.field.child(key).refuse(match nearest {
                Some((0..=2, meant)) => format!("is not a known field; did you mean {meant}?"),
                _ => "is not a known field".to_owned(),
            });
        }
    }
}

pub fn is_dns_label(text: &str) -> bool {
    let allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
    (1..=63).contains(&text.len())
        && text.bytes().all(allowed)
        && !text.starts_with('-')
        && !text.ends_with('-')
}

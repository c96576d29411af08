//! Saved state: a map from the id of a component to its data.
//!
//! Each component's data is CBOR, in which fields go by name. So a field that is added with
//! `#[serde(default)]` needs no new version: older data simply lacks it. A component's version goes
//! up only when a release that ignored the change would run the guest wrongly.

use std::collections::BTreeMap;
use std::io;

use ciborium::tag::Required;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// CBOR's standard tag for a byte string that itself holds CBOR.
const EMBEDDED_CBOR: u64 = 24;

/// The saved state of one kind of component.
pub trait Versioned: Serialize + DeserializeOwned {
    /// The version that this release writes. It reads that one, and all before it.
    const VERSION: u32 = 1;
}

/// One component's data, still encoded, so that a reader needs to know only its own components.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Component {
    version: u32,
    data: Required<ByteBuf, EMBEDDED_CBOR>,
}

/// The saved state of any number of components, by id.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State(BTreeMap<String, Component>);

impl State {
    pub fn put<T: Versioned>(&mut self, id: &str, value: &T) {
        self.put_version(id, T::VERSION, value);
    }

    /// For a migration, which writes a fixed version from types of its own.
    pub fn put_version(&mut self, id: &str, version: u32, value: &impl Serialize) {
        let mut data = Vec::new();
        ciborium::into_writer(value, &mut data).expect("plain data can always be encoded");
        let data = Required(data.into());
        self.0.insert(id.into(), Component { version, data });
    }

    /// Removes and decodes a component that must be there.
    pub fn take<T: Versioned>(&mut self, id: &str) -> io::Result<T> {
        self.take_optional(id)?
            .ok_or_else(|| invalid(format!("the snapshot has no state for {id}")))
    }

    pub fn take_optional<T: Versioned>(&mut self, id: &str) -> io::Result<Option<T>> {
        let Some(Component { version, data }) = self.0.remove(id) else {
            return Ok(None);
        };
        if version > T::VERSION {
            return Err(invalid(format!(
                "the state of {id} has version {version}, newer than this release's {}",
                T::VERSION
            )));
        }
        ciborium::from_reader(data.0.as_slice())
            .map(Some)
            .map_err(|error| invalid(format!("the state of {id} is damaged: {error}")))
    }

    /// Fails if a component is left. A guest must not be resumed without a part that it had.
    pub fn finish(self) -> io::Result<()> {
        match self.0.keys().next() {
            None => Ok(()),
            Some(id) => Err(invalid(format!(
                "the snapshot has state for {id}, which this release does not know"
            ))),
        }
    }
}

/// Takes a component when restoring, and gives `None` at boot, where there is no saved state.
pub fn restored<T: Versioned>(saved: &mut Option<State>, id: &str) -> io::Result<Option<T>> {
    saved.as_mut().map(|state| state.take(id)).transpose()
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Serialize)]
    struct Older {
        count: u8,
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Newer {
        #[serde(default)]
        added: bool,
        count: u8,
    }

    impl Versioned for Newer {}

    fn saved_as(version: u32) -> State {
        let mut state = State::default();
        state.put_version("timer", version, &Older { count: 7 });
        state
    }

    #[test]
    fn a_field_that_was_added_with_a_default_needs_no_new_version() {
        let (count, added) = (7, false);
        assert_eq!(
            saved_as(1).take::<Newer>("timer").unwrap(),
            Newer { added, count }
        );
    }

    #[test]
    fn a_later_version_and_an_unknown_component_are_refused_by_name() {
        let later = saved_as(2).take::<Newer>("timer").unwrap_err().to_string();
        assert!(later.contains("timer has version 2"), "{later}");
        let unknown = saved_as(1).finish().unwrap_err().to_string();
        assert!(unknown.contains("state for timer"), "{unknown}");
    }
}

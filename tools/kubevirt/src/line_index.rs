//! Where in the text each field stands. It is worked out only when there is something to report.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

/// The line numbers of a value's children. Each child has its part of a path (`.key` or `[index]`),
/// its line, and its own children.
#[derive(Default)]
pub struct LineIndex(Vec<(String, u64, LineIndex)>);

impl LineIndex {
    /// The line of the field at `path`, or else of its nearest parent.
    pub fn find(&self, path: &str) -> Option<u64> {
        self.descend(&format!(".{path}"))
    }

    fn descend(&self, path: &str) -> Option<u64> {
        let lines = self.0.iter().filter_map(|(step, line, children)| {
            let rest = path.strip_prefix(step.as_str())?;
            (rest.is_empty() || rest.starts_with(['.', '[']))
                .then(|| children.descend(rest).unwrap_or(*line))
        });
        lines.max().filter(|&line| line > 0)
    }
}

impl<'de> Deserialize<'de> for LineIndex {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

macro_rules! scalars_have_no_children {
    ($($visit:ident($scalar:ty)),*) => {$(
        fn $visit<E: serde::de::Error>(self, _: $scalar) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> Visitor<'de> for LineIndex {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("any value")
    }

    scalars_have_no_children!(
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_unit<E: serde::de::Error>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_none<E: serde::de::Error>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element::<Spanned<Self>>()? {
            let step = format!("[{}]", self.0.len());
            self.0.push((step, item.referenced.line(), item.value));
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some(key) = entries.next_key::<Spanned<String>>()? {
            let step = format!(".{}", key.value);
            let children = entries.next_value()?;
            self.0.push((step, key.referenced.line(), children));
        }
        Ok(self)
    }
}

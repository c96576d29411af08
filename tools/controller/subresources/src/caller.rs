//! Who is calling. The API server authenticates the user, and names them in headers.

use std::collections::BTreeMap;

use http::HeaderMap;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use yasna::models::{ObjectIdentifier, TaggedDerValue};

const COMMON_NAME: [u64; 4] = [2, 5, 4, 3];

/// A user, in the form of Kubernetes' `UserInfo`.
#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Caller {
    pub username: String,
    pub groups: Vec<String>,
    pub extra: BTreeMap<String, Vec<String>>,
}

/// The API server's `--requestheader-*` settings.
#[derive(Debug, Default)]
pub struct FrontProxy {
    /// The common names that its client certificate may have. With none, any will do.
    pub allowed_names: Vec<String>,
    pub username_headers: Vec<String>,
    pub group_headers: Vec<String>,
    pub extra_header_prefixes: Vec<String>,
}

impl FrontProxy {
    /// The user that the headers name, if they come from the API server.
    ///
    /// `subject` is that of a client certificate which the front proxy's CA has signed, as DER
    /// without its outer sequence.
    pub fn caller(&self, subject: &[u8], headers: &HeaderMap) -> Option<Caller> {
        let is_allowed = |name: &Vec<u8>| self.allowed_names.iter().any(|it| it.as_bytes() == name);
        if !self.allowed_names.is_empty() && !common_name(subject).is_some_and(|it| is_allowed(&it))
        {
            return None;
        }
        let text =
            |value: &http::HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
        let values = |names: &[String]| {
            Vec::from_iter(
                names
                    .iter()
                    .flat_map(|name| headers.get_all(name.as_str()))
                    .map(text),
            )
        };
        let mut caller = Caller {
            username: values(&self.username_headers)
                .into_iter()
                .find(|name| !name.is_empty())?,
            groups: values(&self.group_headers),
            extra: BTreeMap::new(),
        };
        for prefix in &self.extra_header_prefixes {
            for (name, value) in headers {
                if let Some(key) = name.as_str().strip_prefix(&prefix.to_lowercase()) {
                    let key = percent_decode_str(key).decode_utf8_lossy().into_owned();
                    caller.extra.entry(key).or_default().push(text(value));
                }
            }
        }
        Some(caller)
    }
}

/// Of several, the last counts, as in Go.
fn common_name(subject: &[u8]) -> Option<Vec<u8>> {
    let sequence = TaggedDerValue::from_tag_pc_and_bytes(
        yasna::tags::TAG_SEQUENCE,
        yasna::PCBit::Constructed,
        subject.into(),
    );
    let der = yasna::construct_der(|writer| writer.write_tagged_der(&sequence));
    let mut name = None;
    let mut read_attribute = |reader: yasna::BERReader| {
        reader.read_sequence(|fields| {
            let (kind, value) = (fields.next().read_oid()?, fields.next().read_tagged_der()?);
            if kind == ObjectIdentifier::from_slice(&COMMON_NAME) {
                name = Some(value.value().to_vec());
            }
            Ok(())
        })
    };
    yasna::parse_der(&der, |names| {
        names.read_sequence_of(|set| set.read_set_of(&mut read_attribute))
    })
    .ok()?;
    name
}

#[test]
fn only_the_front_proxy_may_name_a_user() {
    let proxy = FrontProxy {
        allowed_names: vec!["proxy".into()],
        username_headers: vec!["X-Remote-User".into()],
        group_headers: vec!["X-Remote-Group".into()],
        extra_header_prefixes: vec!["X-Remote-Extra-".into()],
    };
    let mut headers = HeaderMap::new();
    let subject = b"\x31\x0e\x30\x0c\x06\x03\x55\x04\x03\x0c\x05proxy";
    assert_eq!(proxy.caller(subject, &headers), None);
    for (name, value) in [
        ("x-remote-user", "ann"),
        ("x-remote-group", "a"),
        ("x-remote-group", "b"),
        ("x-remote-extra-example.org%2fscope", "all"),
    ] {
        headers.append(name, value.parse().unwrap());
    }
    let caller = proxy.caller(subject, &headers).unwrap();
    assert_eq!(
        (caller.username.as_str(), caller.groups.join(",").as_str()),
        ("ann", "a,b")
    );
    assert_eq!(caller.extra["example.org/scope"], ["all"]);
    assert_eq!(
        proxy.caller(
            b"\x31\x0e\x30\x0c\x06\x03\x55\x04\x03\x0c\x05other",
            &headers
        ),
        None
    );
}

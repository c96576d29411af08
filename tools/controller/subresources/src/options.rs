//! The body of a call.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

/// The fields of all of KubeVirt's `...Options`. Each call uses its own, and Go clients send null
/// for those that they leave out.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Options {
    dry_run: Option<Vec<String>>,
    pub paused: Option<bool>,
    /// In seconds. `stop` and `restart` spell it differently.
    #[serde(alias = "gracePeriodSeconds")]
    pub grace_period: Option<u32>,
    pub added_node_selector: Option<BTreeMap<String, String>>,
    /// The volume to add or remove, with its disk and its source.
    pub name: Option<String>,
    pub disk: Option<Map<String, Value>>,
    pub volume_source: Option<Map<String, Value>>,
    #[serde(deserialize_with = "duration")]
    pub unfreeze_timeout: Option<Duration>,
}

impl Options {
    /// A body may be absent.
    pub fn parse(body: &[u8]) -> serde_json::Result<Self> {
        match body.trim_ascii() {
            b"" | b"null" => Ok(Self::default()),
            json => serde_json::from_slice(json),
        }
    }

    pub fn is_dry_run(&self) -> bool {
        self.dry_run
            .as_ref()
            .is_some_and(|stages| !stages.is_empty())
    }
}

fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    let text = Option::<String>::deserialize(input)?;
    let parsed = text.as_deref().map(humantime::parse_duration).transpose();
    parsed.map_err(D::Error::custom)
}

#[test]
fn bodies_are_read_as_go_writes_them() {
    assert!(!Options::parse(b"").unwrap().is_dry_run());
    let body = br#"{"kind":"X","dryRun":["All"],"gracePeriodSeconds":0,"unfreezeTimeout":"5m0s","disk":null}"#;
    let options = Options::parse(body).unwrap();
    assert!(options.is_dry_run());
    assert_eq!(options.grace_period, Some(0));
    assert_eq!(options.unfreeze_timeout, Some(Duration::from_secs(300)));
    assert!(Options::parse(br#"{"gracePeriod":-1}"#).is_err());
}

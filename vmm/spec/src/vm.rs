//! The whole configuration, as the config file and `/vm/config` spell it.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::*;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct VmConfig {
    pub boot_source: Option<BootSource>,
    #[serde(rename = "machine-config", deserialize_with = "null_as_default")]
    pub machine: MachineConfig,
    pub cpu_config: Option<CpuConfigSource>,
    pub drives: Vec<Drive>,
    pub network_interfaces: Vec<NetworkInterface>,
    pub vsock: Option<Vsock>,
    pub entropy: Option<Entropy>,
    pub balloon: Option<Balloon>,
    pub pmem: Vec<Pmem>,
    pub memory_hotplug: Option<MemoryHotplug>,
    pub mmds_config: Option<MmdsConfig>,
    pub logger: Option<LoggerConfig>,
    pub metrics: Option<MetricsConfig>,
    #[serde(skip_serializing_if = "is_default")]
    pub serial: Option<SerialConfig>,
    #[serde(skip_serializing_if = "is_default")]
    pub console: Option<ConsoleConfig>,
    #[serde(flatten)]
    pub other_keys: OnlyNulls,
}

/// Some of Firecracker's clients write keys of their own, set to null. Any other value is refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<String, Option<IgnoredAny>>")]
pub struct OnlyNulls {}

impl TryFrom<BTreeMap<String, Option<IgnoredAny>>> for OnlyNulls {
    type Error = String;

    fn try_from(keys: BTreeMap<String, Option<IgnoredAny>>) -> Result<Self, String> {
        match keys.iter().find(|(_, value)| value.is_some()) {
            Some((key, _)) => Err(format!("unknown field `{key}` in the object that ends")),
            None => Ok(Self {}),
        }
    }
}

fn null_as_default<'de, D: serde::Deserializer<'de>>(reader: D) -> Result<MachineConfig, D::Error> {
    Option::deserialize(reader).map(Option::unwrap_or_default)
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LoggerConfig {
    pub log_path: Option<String>,
    /// `Off`, `Error`, `Warning`, `Info`, `Debug` or `Trace`, in any case.
    pub level: Option<String>,
    pub show_level: Option<bool>,
    pub show_log_origin: Option<bool>,
    /// Keeps only the records of modules whose path starts with this.
    pub module: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MetricsConfig {
    pub metrics_path: String,
    #[serde(default)]
    pub emit_id: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub properties: Option<BTreeMap<String, String>>,
}

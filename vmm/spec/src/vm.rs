//! The whole configuration, as the config file and `/vm/config` spell it.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::*;

/// All that a VM is made of.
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
    #[serde(skip_serializing_if = "is_default")]
    pub watchdog: Option<Watchdog>,
    #[serde(skip_serializing_if = "is_default")]
    pub display: Option<Display>,
    #[serde(skip_serializing_if = "is_default")]
    pub filesystems: Vec<Filesystem>,
    #[serde(flatten)]
    pub other_keys: OnlyNulls,
}

impl VmConfig {
    /// The UEFI firmware, if the boot source has any.
    pub fn uefi(&self) -> Option<&Uefi> {
        self.boot_source.as_ref()?.uefi.as_ref()
    }

    /// Whether the vCPUs have System Management Mode.
    pub fn has_smm(&self) -> bool {
        self.uefi().is_some_and(|uefi| uefi.smm)
    }

    pub fn has_tablet(&self) -> bool {
        self.display.as_ref().is_some_and(|display| display.tablet)
    }
}

pub(crate) const UNKNOWN_KEY: &str = "unknown field";

/// Some of Firecracker's clients write keys of their own, set to null. Any other value is refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<String, Option<IgnoredAny>>")]
pub struct OnlyNulls {}

impl TryFrom<BTreeMap<String, Option<IgnoredAny>>> for OnlyNulls {
    type Error = String;

    fn try_from(keys: BTreeMap<String, Option<IgnoredAny>>) -> Result<Self, String> {
        match keys.iter().find(|(_, value)| value.is_some()) {
            Some((key, _)) => Err(format!("{UNKNOWN_KEY} `{key}` in the object that ends")),
            None => Ok(Self {}),
        }
    }
}

fn null_as_default<'de, D: serde::Deserializer<'de>>(reader: D) -> Result<MachineConfig, D::Error> {
    Option::deserialize(reader).map(Option::unwrap_or_default)
}

/// Where the VMM's log goes, and what it holds.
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

/// Where the VMM writes metrics as lines of JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MetricsConfig {
    pub metrics_path: String,
    #[serde(default)]
    pub emit_id: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub properties: Option<BTreeMap<String, String>>,
}

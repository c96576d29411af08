//! Processors, memory, and what they boot.

use serde::{Deserialize, Serialize};

use crate::is_default;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MachineConfig {
    pub vcpu_count: u8,
    pub mem_size_mib: u64,
    /// Two threads to a core.
    #[serde(default)]
    pub smt: bool,
    #[serde(default)]
    pub track_dirty_pages: bool,
    #[serde(default)]
    pub huge_pages: HugePages,
    /// Only `None` is supported.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cpu_template: Option<String>,
    /// The vCPUs are spread evenly over this many sockets; one by default.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sockets: Option<u8>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_reset: OnReset,
    /// The system UUID that SMBIOS reports.
    #[serde(default, skip_serializing_if = "is_default")]
    pub uuid: Option<String>,
    /// The system serial number that SMBIOS reports.
    #[serde(default, skip_serializing_if = "is_default")]
    pub serial_number: Option<String>,
    /// How long a busy device may poll before it sleeps. By default 50, or 0 with under two CPUs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub busy_poll_us: Option<u16>,
}

impl Default for MachineConfig {
    fn default() -> Self {
        Self {
            vcpu_count: 1,
            mem_size_mib: 128,
            smt: false,
            track_dirty_pages: false,
            huge_pages: HugePages::None,
            cpu_template: None,
            sockets: None,
            on_reset: OnReset::Exit,
            uuid: None,
            serial_number: None,
            busy_poll_us: None,
        }
    }
}

impl MachineConfig {
    /// The bytes of `uuid` in the order written, if it is set and well formed.
    pub fn uuid_bytes(&self) -> Option<[u8; 16]> {
        let text = self.uuid.as_deref()?;
        let digits = text.replace('-', "");
        let well_formed = text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
            && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        let value = u128::from_str_radix(&digits, 16).ok()?;
        well_formed.then(|| value.to_be_bytes())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum HugePages {
    #[default]
    None,
    Transparent,
    #[serde(rename = "2M")]
    Hugetlb2M,
}

/// What a reset of the guest does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnReset {
    #[default]
    Exit,
    Restart,
}

/// Either a kernel, or firmware that boots from a drive.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BootSource {
    #[serde(default, skip_serializing_if = "is_default")]
    pub kernel_image_path: Option<String>,
    pub initrd_path: Option<String>,
    pub boot_args: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub firmware_path: Option<String>,
}

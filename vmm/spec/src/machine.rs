//! Processors, memory, and what they boot.

use serde::{Deserialize, Serialize};

use crate::is_default;

/// The processors and the memory of a VM, and the settings that belong to no device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MachineConfig {
    pub vcpu_count: u8,
    /// The most that `vcpu_count` can be raised to after boot. Without it, the count is fixed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_vcpu_count: Option<u8>,
    pub mem_size_mib: u64,
    /// Two threads to a core.
    #[serde(default)]
    pub smt: bool,
    #[serde(default)]
    pub track_dirty_pages: bool,
    #[serde(default)]
    pub huge_pages: HugePages,
    /// Keeps guest memory in a file that a vhost-user back end can map.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shared_memory: bool,
    /// `None`, or one of [`STATIC_CPU_TEMPLATES`](crate::STATIC_CPU_TEMPLATES) or
    /// [`CPU_MODELS`](crate::CPU_MODELS).
    #[serde(default, skip_serializing_if = "is_default")]
    pub cpu_template: Option<String>,
    /// The vCPUs are spread evenly over this many sockets; one by default.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sockets: Option<u8>,
    /// It takes the place of `smt`, for any number of threads.
    #[serde(default, skip_serializing_if = "is_default")]
    pub threads_per_core: Option<u8>,
    /// The most devices that hotplug can bring the VM to; by default a few more than it starts with.
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_device_count: Option<u8>,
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
    #[serde(default, skip_serializing_if = "is_default")]
    pub pci_layout: PciLayout,
    /// The host's CPU that each vCPU is pinned to, in order. Other threads get the CPUs that are left.
    #[serde(default, skip_serializing_if = "is_default")]
    pub vcpu_affinity: Vec<u16>,
}

impl Default for MachineConfig {
    fn default() -> Self {
        Self {
            vcpu_count: 1,
            mem_size_mib: 128,
            smt: false,
            track_dirty_pages: false,
            huge_pages: HugePages::None,
            shared_memory: false,
            cpu_template: None,
            sockets: None,
            max_vcpu_count: None,
            threads_per_core: None,
            max_device_count: None,
            on_reset: OnReset::Exit,
            uuid: None,
            serial_number: None,
            busy_poll_us: None,
            pci_layout: PciLayout::RootBus,
            vcpu_affinity: Vec::new(),
        }
    }
}

impl MachineConfig {
    /// How many vCPUs the sockets, cores and threads add up to.
    pub fn max_vcpus(&self) -> u8 {
        self.max_vcpu_count.unwrap_or(self.vcpu_count)
    }

    /// How many threads each core has.
    pub fn threads(&self) -> u8 {
        let with_smt = if self.smt && self.max_vcpus() > 1 {
            2
        } else {
            1
        };
        self.threads_per_core.unwrap_or(with_smt)
    }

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

/// The host's pages behind guest memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum HugePages {
    #[default]
    None,
    Transparent,
    #[serde(rename = "2M")]
    Hugetlb2M,
    #[serde(rename = "1G")]
    Hugetlb1G,
}

impl HugePages {
    /// The size of the pages, if they come from the host's reserved pool.
    pub fn hugetlb_mib(self) -> Option<u64> {
        match self {
            Self::None | Self::Transparent => None,
            Self::Hugetlb2M => Some(2),
            Self::Hugetlb1G => Some(1024),
        }
    }
}

/// Where on PCI the devices go, which decides the guest's names for its network interfaces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum PciLayout {
    /// On the root bus, for names such as `enp0s2`.
    #[default]
    RootBus,
    /// Each behind a root port, with the interfaces first, for names from `enp1s0` on. libvirt and
    /// KubeVirt do this.
    RootPorts,
}

/// What a reset of the guest does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnReset {
    #[default]
    Exit,
    Restart,
}

/// A kernel, or firmware that boots from a drive, or UEFI firmware that boots a kernel.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BootSource {
    #[serde(default, skip_serializing_if = "is_default")]
    pub kernel_image_path: Option<String>,
    pub initrd_path: Option<String>,
    pub boot_args: Option<String>,
    /// SeaBIOS.
    #[serde(default, skip_serializing_if = "is_default")]
    pub firmware_path: Option<String>,
    /// Beside `firmware_path`, it is used only if the drives boot by UEFI and not by BIOS. The
    /// first start decides that, and takes the other out of the configuration.
    #[serde(default, skip_serializing_if = "is_default")]
    pub uefi: Option<Uefi>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub fw_cfg: Vec<FwCfgFile>,
}

/// A file that the firmware or the guest reads through QEMU's fw_cfg device, as Ignition does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FwCfgFile {
    /// Such as `opt/com.coreos/config`.
    pub name: String,
    pub path: String,
}

impl BootSource {
    /// Every file that it names.
    pub fn paths(&self) -> impl Iterator<Item = &String> {
        let uefi = self.uefi.iter().flat_map(|uefi| {
            let variables = uefi.vars_template_path.iter().chain(&uefi.vars_path);
            [&uefi.code_path].into_iter().chain(variables)
        });
        [
            &self.kernel_image_path,
            &self.initrd_path,
            &self.firmware_path,
        ]
        .into_iter()
        .flatten()
        .chain(uefi)
        .chain(self.fw_cfg.iter().map(|file| &file.path))
    }
}

/// OVMF, the UEFI firmware for virtual machines.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Uefi {
    /// Such as `OVMF_CODE_4M.fd`, or an `OVMF.fd` that has its variables in it.
    pub code_path: String,
    /// The variables that a new VM starts with. Secure Boot is on if they hold its keys.
    #[serde(default, skip_serializing_if = "is_default")]
    pub vars_template_path: Option<String>,
    /// The file that keeps the variables. An empty one is filled from the template. Without a
    /// file, they last through reboots and snapshots, and end with the VM.
    #[serde(default, skip_serializing_if = "is_default")]
    pub vars_path: Option<String>,
    /// Lets only System Management Mode write the variables. OVMF's builds for Secure Boot need it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub smm: bool,
}

//! What the guest's tables and command line are made from.

use devices::disk::BootRecord;
use devices::pci::PciAddress;
use spec::VmConfig;

use super::layout::Layout;

/// A machine that is about to boot, as plain data.
pub struct MachineDescription<'a> {
    pub config: &'a VmConfig,
    pub layout: &'a Layout,
    /// The address and interrupt pin of each MMIO device.
    pub mmio_devices: Vec<(u64, u32)>,
    pub pci: Option<PciDescription>,
    /// Empty unless firmware is to boot.
    pub boot_drives: Vec<BootDrive<'a>>,
    /// The user's own items for fw_cfg, by name.
    pub fw_cfg_files: Vec<(String, Vec<u8>)>,
    /// The number that the guest will give to the pmem device that is its root.
    pub root_pmem_index: usize,
}

/// The shape of the PCI hierarchy. It is fixed until the next boot.
#[derive(Clone, Debug, PartialEq)]
pub struct PciDescription {
    pub root_ports: Vec<PciAddress>,
    /// Every place that has a device, or can be given one.
    pub slots: Vec<PciAddress>,
    /// Those of them where a device can come or go.
    pub hotplug_slots: Vec<PciAddress>,
}

/// A drive that firmware could try.
pub struct BootDrive<'a> {
    pub config: &'a spec::Drive,
    pub address: PciAddress,
    pub record: BootRecord,
}

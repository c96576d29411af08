//! Where things are: in the guest's memory, among its ports, and on its interrupt pins.

use std::ops::Range;

use devices::virtio::transport::{MmioTransport, PciTransport};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

// What a directly booted kernel is given, in the first MiB.
pub const GDT: u64 = 0x500;
pub const PVH_START_INFO: u64 = 0x6000;
pub const PVH_MODULES: u64 = 0x6040;
pub const PVH_MEMORY_MAP: u64 = 0x6080;
pub const ZERO_PAGE: u64 = 0x7000;
pub const STACK_TOP: u64 = 0x8ff0;
pub const PAGE_TABLES: u64 = 0x9000;
pub const COMMAND_LINE: u64 = 0x2_0000;
const BIOS_AREA: Range<u64> = 0x9_fc00..MIB;
const DIRECT_BOOT_TABLES: u64 = 0xe_0000;
pub const SMBIOS: u64 = 0xf_1000;
pub const MP_TABLE: u64 = 0xf_0000;
pub const KERNEL_START: u64 = MIB;

/// The ACPI tables, with the VM generation id in the last page.
const TABLES_LEN: u64 = 0x1_0000;

// The hole below 4 GiB.
const HOLE: Range<u64> = 3 * GIB..4 * GIB;
const MMIO_DEVICES: u64 = 0xd000_0000;
pub const ECAM: Range<u64> = 0xe000_0000..0xe010_0000;
pub const PCI_WINDOW: Range<u64> = ECAM.end..IO_APIC;
pub const IO_APIC: u64 = 0xfec0_0000;
pub const LOCAL_APIC: u64 = 0xfee0_0000;
/// Four pages that KVM on Intel wants for itself.
pub const KVM_PAGES: Range<u64> = 0xfeff_c000..0xff00_0000;

pub const KEYBOARD_PORTS: Range<u64> = 0x60..0x65;
pub const RTC_PORTS: Range<u64> = 0x70..0x72;
pub const SERIAL_PORTS: Range<u64> = 0x3f8..0x400;
pub const FIRMWARE_LOG_PORTS: Range<u64> = 0x402..0x403;
pub const PVPANIC_PORTS: Range<u64> = 0x505..0x506;
pub const FW_CFG_PORTS: Range<u64> = 0x510..0x512;
pub const POWER_PORTS: Range<u64> = 0x600..0x600 + devices::legacy::Power::LEN;
pub const PCI_PORTS: Range<u64> = 0xcf8..0xd00;

pub const PINS: u32 = 24;
pub const KEYBOARD_PIN: u32 = 1;
pub const SERIAL_PIN: u32 = 4;
pub const ACPI_EVENT_PIN: u32 = 9;
/// Never raised. Only firmware boot has it, and that uses PCI, whose devices take no pins.
pub const SCI_PIN: u32 = 10;
/// The pins that no PC driver claims unasked.
const DEVICE_PINS: [u32; 17] = [
    5, 6, 7, 10, 11, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 3,
];

/// The address and pin of the `index`th MMIO device.
pub fn mmio_place(index: usize) -> Result<(u64, u32)> {
    let full = format_args!(
        "a VM has at most {} MMIO devices; --enable-pci allows more",
        DEVICE_PINS.len()
    );
    let pin = DEVICE_PINS.get(index).context(full)?;
    Ok((MMIO_DEVICES + index as u64 * MmioTransport::LEN, *pin))
}

/// The BAR of the `index`th PCI device, where there is no firmware to place it.
pub fn pci_bar(index: usize) -> u32 {
    (PCI_WINDOW.start + index as u64 * PciTransport::BAR_LEN) as u32
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// Below the hole, and perhaps above it.
    pub ram: Vec<Range<u64>>,
    pub firmware: Option<Range<u64>>,
    pub hotplug: Option<Range<u64>>,
    /// Files mapped for pmem follow one another from here.
    pub files_start: u64,
    pub(super) tables: Range<u64>,
}

/// The kinds of range in a memory map.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Usage {
    Ram = 1,
    Reserved = 2,
}

impl Layout {
    pub fn new(config: &spec::VmConfig, firmware_len: Option<u64>) -> Self {
        let size = config.machine.mem_size_mib * MIB;
        let low = size.min(HOLE.start);
        let high = HOLE.end..HOLE.end + size - low;
        let hotplug = config.memory_hotplug.map(|hotplug| {
            let start = high
                .end
                .next_multiple_of(GIB.max(u64::from(hotplug.block_size_mib) * MIB));
            start..start + u64::from(hotplug.total_size_mib) * MIB
        });
        // Firmware keeps the first MiB for itself.
        let tables = if firmware_len.is_some() {
            low - TABLES_LEN
        } else {
            DIRECT_BOOT_TABLES
        };
        Self {
            files_start: hotplug.as_ref().unwrap_or(&high).end.next_multiple_of(GIB),
            ram: [0..low, high]
                .into_iter()
                .filter(|range| !range.is_empty())
                .collect(),
            firmware: firmware_len.map(|len| HOLE.end - len..HOLE.end),
            hotplug,
            tables: tables..tables + TABLES_LEN,
        }
    }

    /// Whether a saved layout is one that a boot of `config` can have made.
    pub fn suits(&self, config: &spec::VmConfig) -> bool {
        let room = KVM_PAGES.end..HOLE.end;
        let firmware_start = self.firmware.as_ref().map(|firmware| firmware.start);
        firmware_start.is_none_or(|start| room.contains(&start))
            && *self == Self::new(config, firmware_start.map(|start| HOLE.end - start))
    }

    /// All guest memory by address, which is its order in a snapshot's memory file.
    pub fn regions(&self) -> Vec<Range<u64>> {
        let mut regions: Vec<_> = self
            .ram
            .iter()
            .chain(&self.firmware)
            .chain(&self.hotplug)
            .cloned()
            .collect();
        regions.sort_by_key(|region| region.start);
        regions
    }

    pub(super) fn low_ram_end(&self) -> u64 {
        self.ram[0].end
    }

    pub(super) fn generation_id(&self) -> u64 {
        self.tables.end - 0x1000
    }

    pub(super) fn memory_map(&self) -> Vec<(Range<u64>, Usage)> {
        let reserved = if self.firmware.is_some() {
            self.tables.clone()
        } else {
            BIOS_AREA
        };
        let mut map = vec![
            (0..reserved.start, Usage::Ram),
            (reserved.clone(), Usage::Reserved),
            (reserved.end..self.low_ram_end(), Usage::Ram),
            (ECAM, Usage::Reserved),
            (KVM_PAGES, Usage::Reserved),
        ];
        map.extend(self.ram.get(1).map(|high| (high.clone(), Usage::Ram)));
        map.retain(|(range, _)| !range.is_empty());
        map
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ram_that_does_not_fit_below_the_hole_goes_above_it() {
        let mut config = spec::VmConfig::default();
        config.machine.mem_size_mib = 3072;
        assert_eq!(Layout::new(&config, None).ram.len(), 1);
        config.machine.mem_size_mib = 3073;
        let layout = Layout::new(&config, Some(0x2_0000));
        assert_eq!(
            layout.regions(),
            [0..3 * GIB, 0xfffe_0000..4 * GIB, 4 * GIB..4 * GIB + MIB]
        );
        assert_eq!(layout.files_start, 5 * GIB);
    }

    #[test]
    fn a_saved_layout_that_was_edited_does_not_suit() {
        let config = spec::VmConfig::default();
        let layout = Layout::new(&config, Some(0x2_0000));
        assert!(layout.suits(&config));
        let edits: [fn(&mut Layout); 4] = [
            |layout| layout.ram.clear(),
            |layout| layout.ram[0].start = u64::MAX,
            |layout| layout.firmware = Some(5 * GIB..6 * GIB),
            |layout| layout.tables.end = 0,
        ];
        for edit in edits {
            let mut edited = layout.clone();
            edit(&mut edited);
            assert!(!edited.suits(&config), "{edited:?}");
        }
    }
}

//! Where things are: in the guest's memory, among its ports, and on its interrupt pins.

use std::ops::Range;

use devices::acpi::{HotplugController, Power};
use devices::display::BochsDisplay;
use devices::legacy::FwCfg;
use devices::pci::{PciAddress, RootPort};
use devices::q35::LpcBridge;
use devices::state::Versioned;
use devices::virtio::transport::{MmioTransport, PciTransport};
use serde::{Deserialize, Serialize};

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
pub const MP_TABLE: u64 = 0xf_0000;
pub const SMBIOS: u64 = 0xf_2000;
/// Where real-mode code jumps to restart a PC.
pub const RESET_VECTOR: u64 = 0xf_fff0;
pub const KERNEL_START: u64 = MIB;

/// The ACPI tables, with the VM generation id in the last page.
const TABLES_LEN: u64 = 0x1_0000;

// The hole below 4 GiB.
const HOLE: Range<u64> = 3 * GIB..4 * GIB;
const MMIO_DEVICES: u64 = 0xd000_0000;
/// Configuration space, of a machine that has only the root bus.
const ECAM: Range<u64> = 0xe000_0000..0xe010_0000;
pub const PCI_WINDOW: Range<u64> = ECAM.end..IO_APIC;
/// The frame buffer's place in guest memory. The guest finds it wherever its BAR is.
pub const FRAME_BUFFER: Range<u64> = 0xfd00_0000..0xfd00_0000 + BochsDisplay::MEMORY_LEN;
pub const IO_APIC: u64 = 0xfec0_0000;
pub const LOCAL_APIC: u64 = 0xfee0_0000;
/// Four pages that KVM on Intel wants for itself.
pub const KVM_PAGES: Range<u64> = 0xfeff_c000..0xff00_0000;

// Under UEFI, the hole is larger, and OVMF lays it out. Builds from 2023 on put their configuration
// space at 0xe000_0000 and the BARs from the hole's start; older ones, at 0xb000_0000 and after that.
const UEFI_HOLE_START: u64 = 2 * GIB;
const UEFI_PCI_WINDOWS: [Range<u64>; 2] = [UEFI_HOLE_START..0xb000_0000, 0xc000_0000..0xe000_0000];
/// Configuration space for the operating system, where neither build has its own.
const UEFI_ECAM: u64 = 0xf000_0000;

/// A second function of the host bridge's slot, so that adding a screen moves no other device.
pub const DISPLAY_ADDRESS: PciAddress = PciAddress::on_root_bus(0, 1);

pub const KEYBOARD_PORTS: Range<u64> = 0x60..0x65;
pub const RTC_PORTS: Range<u64> = 0x70..0x72;
/// A write here raises an SMI.
pub const APM_CONTROL_PORTS: Range<u64> = 0xb2..0xb3;
pub const SERIAL_PORTS: Range<u64> = 0x3f8..0x400;
pub const FIRMWARE_LOG_PORTS: Range<u64> = 0x402..0x403;
pub const PVPANIC_PORTS: Range<u64> = 0x505..0x506;
pub const FW_CFG_PORTS: Range<u64> = 0x510..0x510 + FwCfg::LEN;
pub const PCI_PORTS: Range<u64> = 0xcf8..0xd00;
pub const PCI_IO_WINDOW: Range<u64> = 0xc000..0x1_0000;

pub const PINS: u32 = 24;
pub const KEYBOARD_PIN: u32 = 1;
pub const SERIAL_PIN: u32 = 4;
pub const RTC_PIN: u32 = 8;
/// The SCI, or the Generic Event Device's interrupt.
pub const ACPI_PIN: u32 = 9;
/// The pins that the legacy PIC has, beside the I/O APIC.
pub const PIC_PINS: u32 = 16;
/// The pins that no PC driver claims unasked.
const MMIO_PINS: [u32; 17] = [
    5, 6, 7, 10, 11, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 3,
];
/// PCI devices share these. They are the PIC's too, so they work with either controller.
const INTX_PINS: [u32; 4] = [5, 11, 14, 15];

/// The address and pin of each place for an MMIO device, in the order of use. For a guest that
/// uses only the PIC, the pins that it has come first.
pub fn mmio_slots(only_pic: bool) -> Vec<(u64, u32)> {
    let mut pins = MMIO_PINS;
    pins.sort_by_key(|pin| only_pic && *pin >= PIC_PINS);
    (MMIO_DEVICES..)
        .step_by(MmioTransport::LEN as usize)
        .zip(pins)
        .collect()
}

/// The pin that the INTA of a slot on the root bus is wired to.
pub fn intx_pin(slot: u8) -> u32 {
    INTX_PINS[usize::from(slot) % INTX_PINS.len()]
}

/// The window of a root port, where there is no firmware to place it. The first MiB of the PCI
/// window is for the BARs of the root bus.
pub fn root_port_window(port: PciAddress) -> Range<u64> {
    let start = PCI_WINDOW.start + u64::from(port.devfn()) * RootPort::WINDOW_LEN;
    start..start + RootPort::WINDOW_LEN
}

/// The BAR of a virtio device, where there is no firmware to place it.
pub fn pci_bar(address: PciAddress) -> u64 {
    match address.behind_root_port {
        true => root_port_window(address).start,
        false => {
            PCI_WINDOW.start + u64::from(address.slot.saturating_sub(1)) * PciTransport::BAR_LEN
        }
    }
}

/// Where a VM's memory lies among the guest's physical addresses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// Below the hole, and perhaps above it.
    pub ram: Vec<Range<u64>>,
    pub firmware: Option<Range<u64>>,
    /// The firmware is OVMF, and its region is a flash chip after the ACPI tables' pages.
    #[serde(default)]
    pub is_uefi: bool,
    /// The top of the memory below the hole, if that is kept for System Management Mode.
    #[serde(default)]
    pub smram: Option<Range<u64>>,
    #[serde(default)]
    has_frame_buffer: bool,
    pub hotplug: Option<Range<u64>>,
    /// Files mapped for pmem follow one another from here.
    pub files_start: u64,
    pub(super) tables: Range<u64>,
}

impl Versioned for Layout {}

/// A part of guest memory, and how vCPUs may reach it.
#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    /// It lies in one region.
    pub source: Range<u64>,
    pub is_read_only: bool,
    /// A vCPU in System Management Mode has slots of its own, and sees no others.
    pub in_smm: bool,
}

impl Slot {
    pub fn writable(source: Range<u64>) -> Self {
        Self {
            source,
            is_read_only: false,
            in_smm: false,
        }
    }
}

/// How the chipset changes what the vCPUs see.
pub trait MemorySlots: Send + Sync {
    /// Shows the slot's memory at `address` from now on, or nowhere.
    fn move_slot(&self, slot: &Slot, address: Option<u64>);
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
        let is_uefi = config.uefi().is_some() && firmware_len.is_some();
        let low = size.min(if is_uefi { UEFI_HOLE_START } else { HOLE.start });
        let smram = (is_uefi && config.has_smm())
            .then(|| low.saturating_sub(smram_len(&config.machine))..low);
        let high = HOLE.end..HOLE.end + size - low;
        let hotplug = config.memory_hotplug.map(|hotplug| {
            let start = high
                .end
                .next_multiple_of(GIB.max(u64::from(hotplug.block_size_mib) * MIB));
            start..start + u64::from(hotplug.total_size_mib) * MIB
        });
        let firmware = firmware_len.map(|len| HOLE.end - len..HOLE.end);
        let tables = match &firmware {
            None => DIRECT_BOOT_TABLES,
            Some(flash) if is_uefi => flash.start - TABLES_LEN,
            // SeaBIOS keeps the first MiB for itself.
            Some(_) => low - TABLES_LEN,
        };
        Self {
            files_start: hotplug.as_ref().unwrap_or(&high).end.next_multiple_of(GIB),
            ram: [0..smram.as_ref().map_or(low, |smram| smram.start), high]
                .into_iter()
                .filter(|range| !range.is_empty())
                .collect(),
            firmware: firmware.map(|range| if is_uefi { tables..range.end } else { range }),
            is_uefi,
            smram,
            has_frame_buffer: config.display.is_some(),
            hotplug,
            tables: tables..tables + TABLES_LEN,
        }
    }

    /// Whether a saved layout is one that a boot of `config` can have made.
    pub fn matches_config(&self, config: &spec::VmConfig) -> bool {
        let room = KVM_PAGES.end + TABLES_LEN..HOLE.end;
        let firmware_start = (self.flash().or(self.firmware.clone())).map(|image| image.start);
        firmware_start.is_none_or(|start| room.contains(&start))
            && *self == Self::new(config, firmware_start.map(|start| HOLE.end - start))
    }

    /// All guest memory by address, which is its order in a snapshot's memory file.
    pub fn regions(&self) -> Vec<Range<u64>> {
        let mut regions: Vec<_> = self
            .ram
            .iter()
            .chain(&self.firmware)
            .chain(&self.smram)
            .chain(&self.hotplug)
            .cloned()
            .chain(self.has_frame_buffer.then_some(FRAME_BUFFER))
            .collect();
        regions.sort_by_key(|region| region.start);
        regions
    }

    /// The regions that devices must not reach. Otherwise the guest's kernel could have a disk
    /// read into the memory of SMM, or into the flash.
    pub fn regions_without_dma(&self) -> Vec<Range<u64>> {
        let flash = self.firmware.clone().filter(|_| self.is_uefi);
        let frame_buffer = self.has_frame_buffer.then_some(FRAME_BUFFER);
        [self.smram.clone(), flash, frame_buffer]
            .into_iter()
            .flatten()
            .collect()
    }

    /// The slots that a machine starts with, each at the address of its memory.
    pub fn slots(&self) -> Vec<Slot> {
        let ram = self.ram.iter().chain(&self.smram).cloned();
        let firmware = self.firmware.clone().map(|range| Slot {
            is_read_only: self.is_uefi,
            ..Slot::writable(range)
        });
        let mut slots = Vec::from_iter(ram.map(Slot::writable).chain(firmware));
        if self.smram.is_some() {
            let in_smm = true;
            slots.extend(
                slots
                    .clone()
                    .into_iter()
                    .map(|slot| Slot { in_smm, ..slot }),
            );
        }
        slots
    }

    /// Where the flash is, under UEFI.
    pub fn flash(&self) -> Option<Range<u64>> {
        self.is_uefi.then_some(self.tables.end..HOLE.end)
    }

    /// The slot through which the code that may write the flash reads it.
    pub(super) fn flash_slot(&self) -> Option<Slot> {
        self.slots().into_iter().rfind(|slot| slot.is_read_only)
    }

    /// The ACPI registers of the operating system. Under UEFI they make way for the firmware's.
    pub(super) fn power_ports(&self) -> Range<u64> {
        let start = if self.is_uefi {
            LpcBridge::PORTS.end
        } else {
            LpcBridge::PORTS.start
        };
        start..start + Power::LEN
    }

    pub(super) fn hotplug_ports(&self) -> Range<u64> {
        let start = self.power_ports().start + 0x20;
        start..start + HotplugController::LEN
    }

    /// Where configuration space is. Each root port adds a bus, and those need more room.
    pub(super) fn ecam(&self, root_ports: usize) -> Range<u64> {
        let start = match root_ports {
            _ if self.is_uefi => UEFI_ECAM,
            0 => ECAM.start,
            _ => HOLE.start,
        };
        start..start + (1 + root_ports as u64) * MIB
    }

    /// Where below 4 GiB the operating system may put BARs.
    pub(super) fn pci_windows(&self) -> &'static [Range<u64>] {
        if self.is_uefi {
            &UEFI_PCI_WINDOWS
        } else {
            &[PCI_WINDOW]
        }
    }

    /// The window for 64-bit BARs: the top quarter of what the guest can address, if that is free.
    pub(super) fn pci_window64(&self, address_bits: u32) -> Option<Range<u64>> {
        let end = 1u64.checked_shl(address_bits)?;
        Some(end / 4 * 3..end).filter(|window| window.start >= self.files_start)
    }

    pub(super) fn low_ram_end(&self) -> u64 {
        self.ram[0].end
    }

    /// The same, with SMRAM.
    pub(super) fn top_of_low_memory(&self) -> u64 {
        self.smram
            .as_ref()
            .map_or(self.low_ram_end(), |smram| smram.end)
    }

    pub(super) fn generation_id(&self) -> u64 {
        self.tables.end - 0x1000
    }

    pub(super) fn memory_map(&self) -> Vec<(Range<u64>, Usage)> {
        if self.is_uefi {
            // OVMF takes SMRAM from the top of what it is given, and reserves its own devices.
            let low = 0..self.top_of_low_memory();
            let ram = [low].into_iter().chain(self.ram.get(1).cloned());
            return ram.map(|range| (range, Usage::Ram)).collect();
        }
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

/// SMM keeps a stack for each vCPU, and page tables for all of memory.
fn smram_len(machine: &spec::MachineConfig) -> u64 {
    let mib = 16 + u64::from(machine.vcpu_count) / 4 + (machine.mem_size_mib >> 16);
    mib.next_multiple_of(2) * MIB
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
    fn a_saved_layout_that_was_edited_does_not_match() {
        let config = spec::VmConfig::default();
        let layout = Layout::new(&config, Some(0x2_0000));
        assert!(layout.matches_config(&config));
        let edits: [fn(&mut Layout); 4] = [
            |layout| layout.ram.clear(),
            |layout| layout.ram[0].start = u64::MAX,
            |layout| layout.firmware = Some(5 * GIB..6 * GIB),
            |layout| layout.tables.end = 0,
        ];
        for edit in edits {
            let mut edited = layout.clone();
            edit(&mut edited);
            assert!(!edited.matches_config(&config), "{edited:?}");
        }
    }
}

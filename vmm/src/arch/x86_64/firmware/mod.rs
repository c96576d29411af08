//! Boot through firmware, which learns about the machine from fw_cfg.

mod bios;
mod table_loader;
mod uefi;

use devices::legacy::FwCfgState;
use devices::pci::PciAddress;
use spec::DriveBus;

pub use bios::Bios;
pub use uefi::{KernelItems, Uefi, kernel_items, open_variable_file};

use super::cpu_topology::CpuTopology;
use super::description::{BootDrive, MachineDescription};
use super::smbios;

/// The named items of fw_cfg.
type Files<'a> = Vec<(&'a str, Vec<u8>)>;

/// What both firmwares are told, and the `files` of one of them.
pub fn fw_cfg<'a>(
    machine: &'a MachineDescription<'_>,
    topology: CpuTopology,
    mut files: Files<'a>,
) -> FwCfgState {
    let memory_map = machine.layout.memory_map().into_iter();
    let e820 = memory_map.flat_map(|(range, usage)| {
        let place = [range.start, range.end - range.start].map(u64::to_le_bytes);
        [place.as_flattened(), &(usage as u32).to_le_bytes()].concat()
    });
    let structures = smbios::structures(&machine.config.machine);
    files.extend([
        ("etc/e820", e820.collect()),
        ("etc/smbios/smbios-anchor", smbios::anchor(&structures, 0)),
        ("etc/smbios/smbios-tables", structures),
    ]);
    let own = machine.fw_cfg_files.iter();
    files.extend(own.map(|(name, contents)| (name.as_str(), contents.clone())));
    let apic_id_limit = topology.apic_ids().last().unwrap_or(0) + 1;
    FwCfgState::new(machine.config.machine.vcpu_count, apic_id_limit, files)
}

/// The drives, in the order in which they are to be tried.
fn in_boot_order<'a>(drives: &'a [BootDrive<'a>]) -> Vec<&'a BootDrive<'a>> {
    let mut sorted = Vec::from_iter(drives);
    sorted.sort_by_key(|BootDrive { config, .. }| {
        (
            config.boot_order.is_none(),
            config.boot_order,
            !config.is_root_device,
            // An installed system wins over its installer.
            config.cdrom,
        )
    });
    sorted
}

/// A drive's line in the file `bootorder`, which is a path in Open Firmware's notation.
fn boot_path(drive: &BootDrive<'_>) -> String {
    let PciAddress { slot, function, .. } = drive.address;
    let place = match function {
        0 => format!("{slot:x}"),
        _ => format!("{slot:x},{function:x}"),
    };
    let controller = match drive.address.behind_root_port {
        true => format!("pci-bridge@{place}/scsi@0"),
        false => format!("scsi@{place}"),
    };
    match drive.config.effective_bus() {
        DriveBus::Virtio => format!("/pci@i0cf8/{controller}/disk@0,0\n"),
        DriveBus::Scsi => format!("/pci@i0cf8/{controller}/channel@0/disk@0,0\n"),
    }
}

//! Boot through SeaBIOS.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use acpi_tables::rsdp::Rsdp;
use devices::GuestRam;
use devices::disk::BootRecord;
use devices::legacy::FwCfgState;

use super::boot::write;
use super::layout::{KERNEL_START, SERIAL_PORTS};
use super::{Plan, smbios};
use crate::error::{Context, Result, ensure};
use crate::plug::{self, Place};

const KIB: u64 = 1024;
const RSDP_FILE: &str = "etc/acpi/rsdp";

pub struct Firmware(Vec<u8>);

impl Firmware {
    pub fn new(mut file: File) -> Result<Self> {
        let len = file.seek(SeekFrom::End(0))?;
        ensure!(
            len == 128 * KIB || len == 256 * KIB,
            "the firmware has {len} bytes, but SeaBIOS has 128 or 256 KiB; UEFI is not supported"
        );
        let mut image = vec![0; len as usize];
        file.read_exact_at(&mut image, 0)
            .context("cannot read the firmware")?;
        Ok(Self(image))
    }

    pub fn len(&self) -> u64 {
        self.0.len() as u64
    }

    /// `acpi` is in guest memory already, and starts with the RSDP. Returns what fw_cfg is to hold.
    pub fn load(&self, plan: &Plan<'_>, ram: &GuestRam, acpi: &[u8]) -> Result<FwCfgState> {
        // It starts just below 4 GiB, and goes on in a copy just below 1 MiB.
        write(ram, (1 << 32) - self.len(), &self.0)?;
        write(ram, KERNEL_START - self.len(), &self.0)?;

        let e820 = plan
            .layout
            .memory_map()
            .into_iter()
            .flat_map(|(range, usage)| {
                let place = [range.start, range.end - range.start].map(u64::to_le_bytes);
                [place.as_flattened(), &(usage as u32).to_le_bytes()].concat()
            });
        let structures = smbios::structures(&plan.config.machine);
        let files = vec![
            ("bootorder", boot_order(plan)?.into_bytes()),
            (RSDP_FILE, acpi[..Rsdp::len()].into()),
            ("etc/e820", e820.collect()),
            (
                "etc/sercon-port",
                (SERIAL_PORTS.start as u16).to_le_bytes().into(),
            ),
            ("etc/show-boot-menu", vec![0, 0]),
            ("etc/smbios/smbios-anchor", smbios::anchor(&structures, 0)),
            ("etc/smbios/smbios-tables", structures),
            ("etc/table-loader", place_rsdp()),
        ];
        Ok(FwCfgState::new(plan.config.machine.vcpu_count, files))
    }
}

/// The table loader's one command. The tables lie in reserved memory, so nothing needs patching.
fn place_rsdp() -> Vec<u8> {
    const ALLOCATE: u8 = 1;
    const IN_F_SEGMENT: u8 = 2;
    let mut command = vec![0; 128];
    command[4..][..RSDP_FILE.len()].copy_from_slice(RSDP_FILE.as_bytes());
    (command[0], command[60], command[64]) = (ALLOCATE, 16, IN_F_SEGMENT);
    command
}

/// SeaBIOS tries only the first disk, so those that cannot boot are left off the list.
fn boot_order(plan: &Plan<'_>) -> Result<String> {
    let mut drives: Vec<_> = plan.config.drives.iter().collect();
    drives.sort_by_key(|drive| {
        (
            drive.boot_order.is_none(),
            drive.boot_order,
            !drive.is_root_device,
        )
    });
    let (mut paths, mut uefi) = (String::new(), None);
    for drive in drives {
        let device = plan.devices.get(&plug::drive_name(&drive.drive_id))?;
        match (device.boot_record, device.place) {
            (Some(BootRecord::Bios), Place::Pci { slot }) => {
                paths += &format!("/pci@i0cf8/scsi@{slot:x}/disk@0,0\n")
            }
            (Some(BootRecord::UefiOnly), _) => uefi = uefi.or(Some(&drive.drive_id)),
            _ => {}
        }
    }
    if let Some(id) = uefi {
        ensure!(
            !paths.is_empty(),
            "the drive {id:?} boots only by UEFI, which is not supported; use an image that also boots by BIOS"
        );
    }
    ensure!(
        !paths.is_empty(),
        "no drive is bootable: none has boot code in its first sector (is each format right?)"
    );
    Ok(paths)
}

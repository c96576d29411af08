//! Boot through SeaBIOS.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use acpi_tables::rsdp::Rsdp;
use devices::GuestRam;
use devices::display::BochsDisplay;
use devices::legacy::FwCfgState;

use super::table_loader::{self, Zone};
use super::{boot_path, fw_cfg, in_boot_order};
use crate::arch::x86_64::acpi::Tables;
use crate::arch::x86_64::cpu_topology::CpuTopology;
use crate::arch::x86_64::description::{BootDrive, MachineDescription};
use crate::arch::x86_64::layout::{KERNEL_START, SERIAL_PORTS};
use crate::arch::x86_64::write;
use crate::error::{Context, Result, ensure};

const KIB: u64 = 1024;
const RSDP_FILE: &str = "etc/acpi/rsdp";

/// A SeaBIOS image, with the video BIOS if the machine has a screen.
pub struct Bios {
    image: Vec<u8>,
    pub video_bios: Option<Vec<u8>>,
}

fn read_if(mut file: File, is_possible: impl Fn(u64) -> Result<()>) -> Result<Vec<u8>> {
    let len = file.seek(SeekFrom::End(0))?;
    is_possible(len)?;
    let mut image = vec![0; len as usize];
    file.read_exact_at(&mut image, 0)
        .context("cannot read the firmware")?;
    Ok(image)
}

impl Bios {
    pub fn new(image: File, video_bios: Option<File>) -> Result<Self> {
        let image = read_if(image, |len| {
            ensure!(
                len == 128 * KIB || len == 256 * KIB,
                "the firmware has {len} bytes, but SeaBIOS has 128 or 256 KiB; OVMF goes in uefi"
            );
            Ok(())
        })?;
        let fits = |len| {
            ensure!(
                len <= BochsDisplay::ROM_LEN.into(),
                "the video BIOS has {len} bytes, over 64 KiB"
            );
            Ok(())
        };
        let video_bios = video_bios.map(|file| read_if(file, fits)).transpose()?;
        Ok(Self { image, video_bios })
    }

    pub fn len(&self) -> u64 {
        self.image.len() as u64
    }

    /// Returns what fw_cfg is to hold.
    pub fn load(
        self,
        machine: &MachineDescription<'_>,
        topology: CpuTopology,
        ram: &GuestRam,
        acpi: &Tables,
    ) -> Result<FwCfgState> {
        // It starts just below 4 GiB, and goes on in a copy just below 1 MiB.
        write(ram, (1 << 32) - self.len(), &self.image)?;
        write(ram, KERNEL_START - self.len(), &self.image)?;
        // The tables lie in reserved memory, so the firmware has only the RSDP to place.
        write(ram, machine.layout.tables.start, &acpi.bytes)?;
        let place_rsdp = table_loader::allocate(RSDP_FILE, 16, Zone::FSegment);

        let serial_port = (SERIAL_PORTS.start as u16).to_le_bytes();
        let files = vec![
            ("bootorder", boot_order(&machine.boot_drives)?.into_bytes()),
            (RSDP_FILE, acpi.bytes[..Rsdp::len()].into()),
            ("etc/sercon-port", serial_port.into()),
            ("etc/show-boot-menu", vec![0, 0]),
            (table_loader::FILE, place_rsdp),
        ];
        Ok(fw_cfg(machine, topology, files))
    }
}

/// SeaBIOS tries only the first disk, so those that cannot boot are left off the list.
fn boot_order(drives: &[BootDrive<'_>]) -> Result<String> {
    /// SeaBIOS has room to set up only so many disks.
    const MAX_DISKS: usize = 31;
    let sorted = in_boot_order(drives).into_iter();
    let bootable = sorted.clone().filter(|drive| drive.record.bios);
    let mut paths: String = bootable.take(MAX_DISKS).map(boot_path).collect();
    if let Some(drive) = sorted.clone().find(|drive| drive.record.uefi) {
        ensure!(
            !paths.is_empty(),
            "the drive {:?} boots only by UEFI, which needs OVMF",
            drive.config.drive_id
        );
    }
    ensure!(
        !paths.is_empty(),
        "no drive is bootable: none has a boot loader (is it blank, or is its format wrong?)"
    );
    if drives.len() > MAX_DISKS {
        // This makes it leave alone the disks that are not listed.
        paths += "HALT\n";
    }
    Ok(paths)
}

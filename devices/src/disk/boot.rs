//! Tells which firmware could boot a disk or a CD-ROM.
//!
//! A BIOS runs any first sector that ends in the boot signature, and cannot tell when that code
//! hangs. Partitioning and formatting tools write such sectors on disks with no system on them.

use std::io;

use super::{CD_BLOCK, Disk, SECTOR};

/// Which kinds of firmware would find something to boot at the start of a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BootRecord {
    /// It has a boot loader in its first sector, or an image for a BIOS in its catalog.
    pub bios: bool,
    /// It is partitioned for UEFI, or has an image for it in its catalog.
    pub uefi: bool,
}

impl BootRecord {
    /// For a disk that only the firmware itself can look at.
    pub const UNKNOWN: Self = Self {
        bios: true,
        uefi: true,
    };
}

const EFI_SYSTEM: u8 = 0xef;
const GPT_PROTECTIVE: u8 = 0xee;
const ACTIVE: u8 = 0x80;

/// The first instructions of the code that GNU Parted puts in a new partition table.
const PARTED_CODE: &[u8] = &[0xfa, 0xb8, 0x00, 0x10, 0x8e, 0xd0, 0xbc, 0x00, 0xb0];

/// A master boot record, or the first sector of a file system.
struct BootSector([u8; SECTOR as usize]);

impl BootSector {
    /// A sector beyond the end of the disk is blank.
    fn read(disk: &dyn Disk, number: u32) -> io::Result<Self> {
        let (mut bytes, offset) = ([0; SECTOR as usize], u64::from(number) * SECTOR);
        if offset + SECTOR <= disk.size() {
            disk.read(offset, &bytes.as_mut_slice().into())?;
        }
        Ok(Self(bytes))
    }

    fn has_signature(&self) -> bool {
        self.0.ends_with(&[0x55, 0xaa])
    }

    fn says(&self, text: &str) -> bool {
        self.0.windows(text.len()).any(|at| at == text.as_bytes())
    }

    /// Whether it holds a boot loader, rather than nothing or a formatting tool's apology.
    fn has_code(&self) -> bool {
        // exFAT fills its unused code with zeroes or halt instructions.
        let code = &self.0[if self.says("EXFAT   ") { 120 } else { 0 }..440];
        self.has_signature()
            && code.iter().any(|byte| !matches!(byte, 0 | 0xf4))
            && !self.says("is not a bootable disk")
    }

    /// Whether all that its code does is to run the first sector of the active partition.
    fn is_chain_loader(&self) -> bool {
        self.0.starts_with(PARTED_CODE) || self.says("Invalid partition table")
    }

    fn partitions(&self) -> &[[u8; 16]] {
        self.0[446..510].as_chunks().0
    }
}

/// Looks where firmware would: at El Torito's catalog on a CD-ROM, and else at the first sector.
pub fn boot_record(disk: &dyn Disk, is_cdrom: bool) -> io::Result<BootRecord> {
    if is_cdrom {
        return el_torito(disk);
    }
    let first = BootSector::read(disk, 0)?;
    let boots = match first.partitions().iter().find(|entry| entry[0] == ACTIVE) {
        _ if !first.is_chain_loader() => first.has_code(),
        Some(&[.., a, b, c, d, _, _, _, _]) => {
            BootSector::read(disk, u32::from_le_bytes([a, b, c, d]))?.has_code()
        }
        None => false,
    };
    let is_for_uefi = |entry: &[u8; 16]| matches!(entry[4], GPT_PROTECTIVE | EFI_SYSTEM);
    Ok(BootRecord {
        bios: first.has_signature() && boots,
        uefi: first.has_signature() && first.partitions().iter().any(is_for_uefi),
    })
}

/// A block of a CD-ROM. One beyond the end of the disc is blank.
fn read_block(disk: &dyn Disk, number: u32) -> io::Result<Vec<u8>> {
    let (mut bytes, offset) = (vec![0; CD_BLOCK as usize], u64::from(number) * CD_BLOCK);
    if offset + CD_BLOCK <= disk.size() {
        disk.read(offset, &bytes.as_mut_slice().into())?;
    }
    Ok(bytes)
}

fn el_torito(disk: &dyn Disk) -> io::Result<BootRecord> {
    const DESCRIPTOR_BLOCK: u32 = 17;
    const CATALOG_POINTER: usize = 0x47;
    // The kinds of entry in the catalog. A header names the platform of the images after it.
    const FIRST_HEADER: u8 = 0x01;
    const HEADER: u8 = 0x90;
    const LAST_HEADER: u8 = 0x91;
    const BOOT_IMAGE: u8 = 0x88;
    const X86_BIOS: u8 = 0;

    let mut record = BootRecord {
        bios: false,
        uefi: false,
    };
    let descriptor = read_block(disk, DESCRIPTOR_BLOCK)?;
    if !descriptor.starts_with(b"\0CD001\x01EL TORITO SPECIFICATION") {
        return Ok(record);
    }
    let pointer = u32::from_le_bytes(descriptor[CATALOG_POINTER..].as_chunks().0[0]);
    let (catalog, mut platform) = (read_block(disk, pointer)?, None);
    for (index, entry) in catalog.as_chunks::<32>().0.iter().enumerate() {
        match (entry[0], platform) {
            (FIRST_HEADER | HEADER | LAST_HEADER, _) => platform = Some(entry[1]),
            // SeaBIOS tries no image but the first.
            (BOOT_IMAGE, Some(X86_BIOS)) => record.bios |= index == 1,
            (BOOT_IMAGE, Some(EFI_SYSTEM)) => record.uefi = true,
            _ => {}
        }
    }
    Ok(record)
}

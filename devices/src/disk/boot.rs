//! Tells whether BIOS firmware could boot a disk.

use std::io;

use super::Disk;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BootRecord {
    None,
    /// The first sector has a signature but no code, and firmware would hang in it.
    Empty,
    UefiOnly,
    Bios,
}

const EFI_SYSTEM: u8 = 0xef;
const GPT_PROTECTIVE: u8 = 0xee;

pub fn boot_record(disk: &dyn Disk) -> io::Result<BootRecord> {
    let mut sector = [0; 512];
    if disk.size() >= 512 {
        disk.read(0, &sector.as_mut_slice().into())?;
    }
    let mut partition_types = sector[446..510].chunks(16).map(|partition| partition[4]);
    Ok(if sector[510..] != [0x55, 0xaa] {
        BootRecord::None
    } else if sector[..440].iter().any(|byte| *byte != 0) {
        BootRecord::Bios
    } else if partition_types.any(|kind| kind == GPT_PROTECTIVE || kind == EFI_SYSTEM) {
        BootRecord::UefiOnly
    } else {
        BootRecord::Empty
    })
}

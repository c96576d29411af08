//! Chooses between a BIOS and UEFI, for a VM that has been given both.

use devices::disk::{BootRecord, boot_record};
use spec::{Drive, VmConfig};

use crate::device_manager::open_image;
use crate::error::{Context, Result};
use crate::host::HostResources;

/// Leaves one firmware in the configuration: UEFI only if no drive boots without it.
///
/// The choice is made once, so that a system which the guest installs finds the same firmware.
pub fn choose(host: &HostResources, config: &mut VmConfig) -> Result<()> {
    let has_both =
        |source: &&mut spec::BootSource| source.firmware_path.is_some() && source.uefi.is_some();
    let Some(source) = config.boot_source.as_mut().filter(has_both) else {
        return Ok(());
    };
    let record_of = |drive: &Drive| match drive.socket {
        Some(_) => Ok(BootRecord::UNKNOWN),
        None => boot_record(&*open_image(host, drive)?.disk, drive.cdrom).context(&drive.drive_id),
    };
    let records: Vec<_> = config.drives.iter().map(record_of).collect::<Result<_>>()?;
    let drives = || config.drives.iter().zip(&records);
    // An installer that boots either way must not keep the system that it installed from booting.
    let has_uefi_disk = drives().any(|(drive, record)| record.uefi && !drive.cdrom);
    let wants_bios = |(drive, record): (&Drive, &BootRecord)| {
        record.bios && !(drive.cdrom && record.uefi && has_uefi_disk)
    };
    if records.iter().any(|record| record.uefi) && !drives().any(wants_bios) {
        source.firmware_path = None;
    } else {
        source.uefi = None;
    }
    Ok(config.validate()?)
}

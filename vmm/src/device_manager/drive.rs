//! Drives.

use devices::disk::{BootRecord, Image, Layer, boot_record};
use devices::virtio::VirtioDevice;
use devices::virtio::block::{Block, VhostUserBlock};
use devices::virtio::scsi::Scsi;
use spec::{DiskFormat, Drive, DriveBus};

use super::builder::Builder;
use crate::error::{Result, ensure};
use crate::host::{Access, HostResources};

/// Opens a drive's image with all that lies under it. Its locks are not taken yet.
pub fn open_image(host: &HostResources, drive: &Drive) -> Result<Image> {
    let layer = |path: &str, format: DiskFormat, data_file: &Option<String>, access| -> Result<_> {
        let data_file = data_file
            .as_ref()
            .map(|path| host.open(path, access))
            .transpose()?;
        Ok(Layer {
            name: path.into(),
            file: host.open(path, access)?,
            format,
            data_file,
        })
    };
    let access = if drive.read_only() {
        Access::Read
    } else {
        Access::ReadWrite
    };
    let Some(path) = &drive.path_on_host else {
        ensure!(drive.cdrom, "it has no path_on_host");
        return Ok(Image::empty());
    };
    let mut layers = vec![layer(path, drive.format, &drive.data_file, access)?];
    for image in &drive.backing {
        layers.push(layer(
            &image.path,
            image.format,
            &image.data_file,
            Access::Read,
        )?);
    }
    let mut image = Image::open(layers, !drive.read_only(), drive.direct)?;
    if drive.shareable {
        image.allow_other_writers();
    }
    Ok(image)
}

pub(super) fn build(builder: &mut Builder<'_>, drive: &Drive) -> Result<Box<dyn VirtioDevice>> {
    let boots_by_firmware = builder.resources.layout.firmware.is_some();
    if let Some(socket) = &drive.socket {
        builder.ensure_shared_memory()?;
        // What the back end holds is for the firmware to find out.
        builder.extras.boot_record = boots_by_firmware.then_some(BootRecord::UNKNOWN);
        let socket = builder.host.connect(socket)?;
        return Ok(Box::new(VhostUserBlock::new(
            builder.context.clone(),
            drive,
            socket,
        )?));
    }
    let image = open_image(builder.host, drive)?;
    if boots_by_firmware {
        builder.extras.boot_record = Some(boot_record(&*image.disk, drive.cdrom)?);
    }
    let context = builder.context.clone();
    Ok(match drive.effective_bus() {
        DriveBus::Virtio => Box::new(Block::new(context, drive, image, builder.saved()?)?),
        DriveBus::Scsi => Box::new(Scsi::new(context, drive, image, builder.saved()?)?),
    })
}

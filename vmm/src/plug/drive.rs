//! Drives.

use devices::disk::{BootRecord, Image, Layer, boot_record};
use devices::virtio::block::{Block, VhostUserBlock};
use spec::{DiskFormat, Drive};

use super::{Plugboard, drive_name, saved_as};
use crate::error::{Context, Result};
use crate::host::{Access, Host};

pub fn open_image(host: &Host, drive: &Drive) -> Result<Image> {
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
    let path = drive
        .path_on_host
        .as_ref()
        .context("it has no path_on_host")?;
    let mut layers = vec![layer(path, drive.format, &drive.data_file, access)?];
    for image in &drive.backing {
        layers.push(layer(
            &image.path,
            image.format,
            &image.data_file,
            Access::Read,
        )?);
    }
    Ok(Image::open(layers, !drive.read_only(), drive.direct)?)
}

pub(super) fn plug(board: &mut Plugboard<'_, '_>) -> Result<()> {
    // The root drive must be the guest's first.
    let (root, others): (Vec<_>, Vec<_>) = board
        .parts
        .config
        .drives
        .iter()
        .partition(|drive| drive.is_root_device);
    let boots_by_firmware = board.site.layout.firmware.is_some();
    for drive in root.into_iter().chain(others) {
        let name = drive_name(&drive.drive_id);
        // What a vhost-user back end holds is for the firmware to find out.
        let mut record = BootRecord::Bios;
        let device = match &drive.socket {
            Some(socket) => board.add(name, |board, link, _| {
                Ok(VhostUserBlock::new(
                    link,
                    drive,
                    board.parts.host.connect(socket)?,
                )?)
            }),
            None => board.add(name, |board, link, saved| {
                let image = open_image(board.parts.host, drive)?;
                if boots_by_firmware {
                    record = boot_record(&*image.disk)?;
                }
                Ok(Block::new(link, drive, image, saved_as!(Block, saved))?)
            }),
        }?;
        device.boot_record = boots_by_firmware.then_some(record);
    }
    Ok(())
}

//! What can be done to the drives of a VM that has started.

use devices::virtio::ImageDrive;
use devices::virtio::block::{Block, VhostUserBlock};
use devices::virtio::scsi::Scsi;
use devices::virtio::transport::Core;
use spec::{Drive, DriveBus, DriveUpdate, Medium, VmConfig, VmState};

use super::Control;
use super::updates::merge;
use crate::device_manager;
use crate::error::{Context, ErrorKind, Result, ensure};
use crate::machine::Machine;

impl Control {
    pub fn update_drive(&mut self, update: DriveUpdate) -> Result<()> {
        let name = device_manager::drive_id(&update.drive_id);
        let change = |config: &mut VmConfig| {
            let drive = find(config, &update.drive_id)?;
            merge(&mut drive.rate_limiter, update.rate_limiter);
            drive.path_on_host = update.path_on_host.clone().or(drive.path_on_host.take());
            Ok(drive.clone())
        };
        self.update(change, |control, machine, drive| {
            if drive.socket.is_some() {
                ensure!(
                    update.size_bytes.is_none(),
                    "size_bytes: that is up to the vhost-user back end"
                );
                return Ok(machine.devices.with(&name, VhostUserBlock::refresh)??);
            }
            if update.path_on_host.is_some() {
                control.replace_image(machine, &drive).context(&name)?;
            }
            let core = machine.devices.get(&name)?.virtio();
            let mut core = core.context("it has no image")?;
            let device = image_drive(&mut core, &drive)?;
            // A request with nothing else to do has the image measured again.
            if update.size_bytes.is_some()
                || (update.path_on_host.is_none() && update.rate_limiter.is_none())
            {
                device.grow(update.size_bytes).context(&name)?;
            }
            if update.rate_limiter.is_some() {
                device.set_rate_limit(drive.rate_limiter);
            }
            Ok(())
        })
    }

    /// Puts another disc in a CD-ROM drive, or none, and closes the old one's files.
    pub fn change_medium(&mut self, id: &str, medium: Medium) -> Result<()> {
        let (name, old) = (device_manager::drive_id(id), self.config.clone());
        let change = |config: &mut VmConfig| {
            let drive = find(config, id)?;
            ensure!(drive.cdrom, "the drive {id:?} is not a CD-ROM drive");
            (drive.path_on_host, drive.format) = (medium.path_on_host, medium.format);
            (drive.backing, drive.data_file) = (medium.backing, medium.data_file);
            Ok(drive.clone())
        };
        self.update(change, |control, machine, drive| {
            if !medium.force {
                // The guest should not give its disc up for one that cannot be used.
                device_manager::open_image(&control.host, &drive).context(&name)?;
                let request_eject = |scsi: &mut Scsi| scsi.request_eject();
                ensure!(
                    machine.devices.with(&name, request_eject)??,
                    Busy: "the guest has locked the tray of {id:?}, and has been asked to open it; \
                     try again when it has, or use force"
                );
            }
            control.replace_image(machine, &drive).context(&name)
        })?;
        self.close_unused(&old);
        Ok(())
    }

    fn replace_image(&self, machine: &Machine, drive: &Drive) -> Result<()> {
        let name = device_manager::drive_id(&drive.drive_id);
        let core = machine.devices.get(&name)?.virtio();
        let mut core = core.context("it has no image")?;
        core.pause();
        let replaced = image_drive(&mut core, drive).and_then(|device| {
            device.flush()?;
            Ok(device.replace(device_manager::open_image(&self.host, drive)?)?)
        });
        if self.state == VmState::Running {
            core.resume();
        }
        replaced
    }
}

fn find<'a>(config: &'a mut VmConfig, id: &str) -> Result<&'a mut Drive> {
    let drive = config.drives.iter_mut().find(|drive| drive.drive_id == id);
    drive.context_as(
        ErrorKind::NotFound,
        format_args!("there is no drive {id:?}"),
    )
}

fn image_drive<'a>(core: &'a mut Core, drive: &Drive) -> Result<&'a mut dyn ImageDrive> {
    let device = match drive.effective_bus() {
        DriveBus::Virtio => core.device::<Block>().map(|it| it as &mut dyn ImageDrive),
        DriveBus::Scsi => core.device::<Scsi>().map(|it| it as &mut dyn ImageDrive),
    };
    device.context("it has no image")
}

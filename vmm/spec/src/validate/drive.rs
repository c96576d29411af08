//! The rules for one drive.

use super::{Fields, Verdict, limits};
use crate::*;

pub(super) fn validate(at: &Fields, config: &Drive) -> Verdict {
    let vhost_user = config.socket.is_some();
    let either = "give exactly one of path_on_host and socket";
    at.require(
        config.path_on_host.is_some() != vhost_user || config.cdrom && !vhost_user,
        "path_on_host",
        either,
    )?;
    let file_settings = [
        ("is_read_only", config.is_read_only.is_some()),
        ("io_engine", config.io_engine.is_some()),
        ("rate_limiter", config.rate_limiter.is_some()),
        ("format", config.format != DiskFormat::Raw),
        ("direct", config.direct),
        ("serial", config.serial.is_some()),
        ("on_error", config.on_error != OnDiskError::default()),
        ("cdrom", config.cdrom),
        ("bus", config.effective_bus() != DriveBus::Virtio),
        ("shareable", config.shareable),
    ];
    for (field, given) in file_settings {
        at.require(
            !(vhost_user && given),
            field,
            "is up to the vhost-user back end",
        )?;
    }
    at.within(
        "num_queues",
        config.num_queues.unwrap_or(1),
        1,
        limits::QUEUES,
    )?;
    at.within("backing", config.backing.len(), 0, limits::BACKING_IMAGES)?;
    bus(at, config)?;
    // Each writer would keep tables of its own, and give the same clusters away.
    let may_share = config.format == DiskFormat::Raw || !config.shareable;
    at.require(may_share, "shareable", "only a raw image can be shared")?;
    // It becomes one word of the kernel command line.
    let partuuid = config.partuuid.as_deref().unwrap_or_default();
    let word = partuuid.chars().all(|c| c.is_ascii_graphic() && c != '"');
    at.require(
        word,
        "partuuid",
        "holds a space, a quote or a character that is not ASCII",
    )?;

    let top = (config.format, &config.data_file);
    let below = config
        .backing
        .iter()
        .map(|image| (image.format, &image.data_file));
    for (depth, (format, data_file)) in std::iter::once(top).chain(below).enumerate() {
        let qcow2 = format == DiskFormat::Qcow2;
        let last = depth == config.backing.len();
        at.require(
            qcow2 || last,
            "backing",
            "only a qcow2 image has images under it",
        )?;
        at.require(
            qcow2 || data_file.is_none(),
            "data_file",
            "only a qcow2 image has one",
        )?;
    }
    Ok(())
}

/// What depends on the kind of device that the guest sees.
fn bus(at: &Fields, config: &Drive) -> Verdict {
    let bus = config.effective_bus();
    let (serial, most) = (config.serial.as_deref(), bus.max_serial_len());
    at.require(
        serial.unwrap_or_default().len() <= most,
        "serial",
        format_args!("is longer than {most} bytes"),
    )?;
    let is_scsi = bus == DriveBus::Scsi;
    let one_queue = config.num_queues.unwrap_or(1) == 1;
    at.require(one_queue || !is_scsi, "num_queues", "a SCSI drive has one")?;
    if config.cdrom {
        at.require(is_scsi, "bus", "a CD-ROM drive must be on scsi")?;
        at.require(
            config.read_only(),
            "is_read_only",
            "a CD-ROM cannot be written",
        )?;
    }
    Ok(())
}

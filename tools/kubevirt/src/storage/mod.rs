//! `spec.volumes`, and the disks and shares that show them to the guest.

mod sources;

use spec::{DriveBus, OnDiskError, limits};

pub use sources::image_file;

use crate::context::Context;
use crate::field::{Field, Mapping};
use crate::machine::{Disk, Volume, VolumeSource};
use sources::DeclaredVolume;

/// The most bytes in the tag of a virtio-fs device.
const MAX_TAG_LEN: usize = 36;
const NO_BUS_NOTE: &str = "it is on virtio, as /dev/vdX; with no bus, KubeVirt's is on SATA";

/// The guest's disks, and its shares.
pub fn read(
    volumes: &Field,
    devices: &Mapping,
    vcpus: u8,
    context: &Context,
) -> (Vec<Disk>, Vec<Volume>) {
    let mut unused = sources::read(volumes, context);
    let has_queues = devices.get("blockMultiQueue").is_true();
    let template = Disk {
        queues: has_queues.then_some(u16::from(vcpus).min(limits::QUEUES)),
        ..Disk::default()
    };

    let mut disks: Vec<Disk> = Vec::new();
    for item in devices.get("disks").items() {
        let fields = item.object();
        let mut disk = read_disk(&item, &fields, template.clone());
        let mut earlier = disks.iter().map(|other| other.boot_order);
        if disk.boot_order.is_some() && earlier.any(|order| order == disk.boot_order) {
            fields.get("bootOrder").refuse("is another disk's too");
        }
        let own_name = fields.get("name").label();
        let name = fields.get("volumeName").text().unwrap_or(own_name);
        let volume = take(&mut unused, name);
        if volume.is_none() && !disk.is_cdrom && !name.is_empty() {
            item.refuse(format_args!(
                "needs a volume named {name:?} that no other disk uses"
            ));
        }
        let cache = read_cache(&fields.get("cache"));
        disk = with_volume(disk, volume.and_then(|found| found.volume), cache);
        disks.push(disk);
    }
    let filesystems = devices.get("filesystems").items();
    let shares = filesystems
        .iter()
        .filter_map(|item| read_share(item, &mut unused))
        .collect();
    // KubeVirt adds a disk for each volume that has none.
    for DeclaredVolume { field, volume, .. } in unused {
        field.note(format_args!("has no disk, so {NO_BUS_NOTE}"));
        disks.push(with_volume(template.clone(), volume, None));
    }
    (disks, shares)
}

fn take<'a>(unused: &mut Vec<DeclaredVolume<'a>>, name: &str) -> Option<DeclaredVolume<'a>> {
    let index = unused.iter().position(|volume| volume.name == name)?;
    Some(unused.remove(index))
}

/// `direct` is what the disk's `cache` says, if it has that.
fn with_volume(mut disk: Disk, volume: Option<Volume>, direct: Option<bool>) -> Disk {
    let mut is_claim = false;
    if let Some(VolumeSource::Claim {
        read_only,
        ephemeral: false,
        ..
    }) = volume.as_ref().map(|volume| &volume.source)
    {
        is_claim = true;
        disk.read_only |= read_only;
    }
    Disk {
        // The page cache would count against the pod's memory, and hide others' writes.
        direct: direct.unwrap_or(is_claim),
        // No other VM can get at any other kind of volume.
        shareable: disk.shareable && is_claim,
        volume,
        ..disk
    }
}

/// Tells whether to bypass the host's page cache, if the field says.
fn read_cache(field: &Field) -> Option<bool> {
    let mode = field.one_of(&["none", "writeback", "writethrough"])?;
    if mode == "writethrough" {
        field.note("it is writeback: a write is durable once the guest has flushed it");
    }
    Some(mode == "none")
}

fn read_disk(item: &Field, fields: &Mapping, mut disk: Disk) -> Disk {
    fields.unsupported(&["floppy", "lun"], "use disk or cdrom");
    let lacking = ["blockSize", "changedBlockTracking", "tag"];
    fields.unsupported(&lacking, "Husk's disks have no such setting");
    // These choose among QEMU's ways to do I/O, which the guest cannot tell apart.
    fields.ignore(&["dedicatedIOThread", "io"]);

    if let Some(("cdrom", field)) = fields.choice(&["disk", "cdrom"]) {
        check_cdrom(&field.object());
        (disk.is_cdrom, disk.read_only, disk.bus) = (true, true, DriveBus::Scsi);
    } else {
        let target = fields.get("disk").object();
        disk.bus = read_bus(item, &target.get("bus"));
        disk.read_only = target.get("readonly").is_true();
        let why = "disks are on the bus in the order listed";
        target.unsupported(&["pciAddress"], why);
        target
            .get("dev")
            .note_if_asked(format_args!("has no effect: {why}"));
    }
    let order = fields.get("bootOrder").number(1..=u32::from(u16::MAX));
    disk.boot_order = order.map(|order| order as u16);
    disk.serial = fields.get("serial").owned_text();
    disk.shareable = fields.get("shareable").is_true();
    let policy = fields.get("errorPolicy");
    match policy.one_of(&["stop", "report", "enospace", "ignore"]) {
        Some("report") => disk.on_error = OnDiskError::Report,
        Some("enospace") => {
            policy.note("it is stop: other errors than a full disk pause the VM too")
        }
        Some("ignore") => {
            policy.note("it is report: the guest is never told that a failed write was done");
            disk.on_error = OnDiskError::Report;
        }
        _ => {}
    }
    disk
}

fn read_bus(disk: &Field, bus: &Field) -> DriveBus {
    match bus.one_of(&["virtio", "scsi", "sata", "usb"]) {
        None if !bus.asks() => disk.note(format_args!("has no bus, so {NO_BUS_NOTE}")),
        None | Some("virtio") => {}
        Some("scsi") => return DriveBus::Scsi,
        Some(_) => {
            bus.note("the disk is on virtio-scsi instead, and is still /dev/sdX");
            return DriveBus::Scsi;
        }
    }
    DriveBus::Virtio
}

fn check_cdrom(cdrom: &Mapping) {
    let (bus, read_only, tray) = (cdrom.get("bus"), cdrom.get("readonly"), cdrom.get("tray"));
    if bus.one_of(&["scsi", "sata", "usb", "virtio"]) != Some("scsi") {
        bus.note("the drive is on virtio-scsi instead, and is still /dev/srN");
    }
    if read_only.flag() == Some(false) {
        read_only.note("has no effect: a CD-ROM cannot be written");
    }
    if tray.one_of(&["closed", "open"]) == Some("open") {
        tray.note("has no effect: the drive starts with its tray closed");
    }
}

fn read_share(item: &Field, unused: &mut Vec<DeclaredVolume>) -> Option<Volume> {
    let filesystem = item.object();
    if !filesystem.get("virtiofs").marker() {
        filesystem.get("virtiofs").refuse("is required");
    }
    let name = filesystem.get("name").required_text();
    if name.len() > MAX_TAG_LEN {
        let why = format!("is longer than the {MAX_TAG_LEN} bytes of a virtio-fs tag");
        filesystem.get("name").refuse(why);
    }
    let Some(found) = take(unused, name) else {
        item.refuse(format_args!(
            "needs a volume named {name:?} that nothing else uses"
        ));
        return None;
    };
    let volume = found.volume?;
    let is_folder = match &volume.source {
        VolumeSource::Claim {
            claim, ephemeral, ..
        } => claim.is_block != Some(true) && !ephemeral,
        source => matches!(source, VolumeSource::Files { .. }),
    };
    if !is_folder {
        item.refuse(
            "needs a claim with a file system, a configMap, a secret, a serviceAccount or a downwardAPI",
        );
    }
    Some(volume)
}

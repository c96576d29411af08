//! `spec.volumes`, and the disks that show them to the guest.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use spec::{CacheType, Drive, OnDiskError, limits};

use crate::field::{Field, Object};
use crate::machine::{CloudInit, Data, Disk, ImageFile, SeedKind, Volume, VolumeSource};
use crate::quantity::MIB;

const MAX_EMPTY_DISK_MIB: u64 = 64 << 20;
const SOURCES: [&str; 10] = [
    "containerDisk",
    "registryDisk",
    "persistentVolumeClaim",
    "dataVolume",
    "ephemeral",
    "emptyDisk",
    "cloudInitNoCloud",
    "cloudInitConfigDrive",
    "configMap",
    "secret",
];
const OTHER_SOURCES: [&str; 8] = [
    "containerPath",
    "downwardAPI",
    "downwardMetrics",
    "hostDisk",
    "iscsi",
    "memoryDump",
    "serviceAccount",
    "sysprep",
];

/// A volume that no disk has taken yet. It has no source if that was refused.
type Spare<'a> = (&'a str, Option<VolumeSource>);

pub fn read(volumes: &Field, devices: &Object, vcpus: u8) -> Vec<Disk> {
    let mut spare = read_volumes(volumes);
    let queues = devices.get("blockMultiQueue").is_true();
    let template = Drive {
        cache_type: CacheType::Writeback,
        num_queues: queues.then_some(u16::from(vcpus)),
        ..Drive::default()
    };

    let mut chosen: Vec<(Drive, Spare)> = Vec::new();
    for item in devices.get("disks").items() {
        let disk = item.object();
        let drive = read_drive(&disk, template.clone());
        let mut earlier = chosen.iter().map(|(other, _)| other.boot_order);
        if drive.boot_order.is_some() && earlier.any(|order| order == drive.boot_order) {
            disk.get("bootOrder").refuse("is another disk's too");
        }
        let own_name = disk.get("name").label();
        let name = disk.get("volumeName").text().unwrap_or(own_name);
        match spare.iter().position(|(spare, _)| *spare == name) {
            Some(index) => chosen.push((drive, spare.remove(index))),
            None if name.is_empty() => {}
            None => item.refuse(format_args!(
                "needs a volume named {name:?} that no other disk uses"
            )),
        }
    }
    // KubeVirt adds a disk for each volume that has none.
    chosen.extend(spare.into_iter().map(|volume| (template.clone(), volume)));

    let mut disks = Vec::new();
    for (mut drive, (name, source)) in chosen {
        let Some(source) = source else { continue };
        drive.drive_id = name.replace('-', "_");
        if let VolumeSource::Claim {
            read_only: true,
            ephemeral: false,
            ..
        } = source
        {
            drive.is_read_only = Some(true);
        }
        let name = name.to_owned();
        let volume = Volume { name, source };
        disks.push(Disk { drive, volume });
    }
    disks
}

fn read_drive(disk: &Object, mut drive: Drive) -> Drive {
    disk.unsupported(&["cdrom", "floppy", "lun"], "use disk, with the bus virtio");
    disk.unsupported(&["shareable"], "a disk has one writer");
    let lacking = ["blockSize", "changedBlockTracking", "tag"];
    disk.unsupported(&lacking, "Husk's disks have no such setting");
    // These choose among QEMU's ways to do I/O, which the guest cannot tell apart.
    disk.ignore(&["dedicatedIOThread", "io"]);

    let target = disk.get("disk").object();
    target.get("bus").one_of(&["virtio"]);
    let why = "disks are on the bus in the order listed";
    target.unsupported(&["pciAddress"], why);
    if target.get("dev").is_set() {
        target.get("dev").note(format_args!("has no effect: {why}"));
    }
    drive.is_read_only = target.get("readonly").flag();

    let order = disk.get("bootOrder").number(1..=u32::from(u16::MAX));
    drive.boot_order = order.map(|order| order as u16);
    drive.serial = disk.get("serial").owned_text();
    let longest = limits::DRIVE_SERIAL;
    if drive
        .serial
        .as_ref()
        .is_some_and(|text| text.len() > longest)
    {
        let why = format!("is longer than the {longest} bytes that virtio has room for");
        disk.get("serial").refuse(why);
    }
    drive.direct = disk.get("cache").one_of(&["none", "writeback"]) == Some("none");
    if disk.get("errorPolicy").one_of(&["stop", "report"]) == Some("report") {
        drive.on_error = OnDiskError::Report;
    }
    drive
}

fn read_volumes<'a>(list: &Field<'a>) -> Vec<Spare<'a>> {
    let mut volumes: Vec<Spare<'a>> = Vec::new();
    for item in list.items() {
        let volume = item.object();
        let name = volume.get("name").label();
        if volumes.iter().any(|(other, _)| *other == name) {
            volume.get("name").refuse("is another volume's too");
        }
        volume.unsupported(&OTHER_SOURCES, "Husk has no such kind of volume");
        let source = volume.choice(&SOURCES);
        if source.is_none() && !OTHER_SOURCES.iter().any(|key| item.child(key).is_set()) {
            item.refuse("needs a source, such as containerDisk or persistentVolumeClaim");
        }
        let source = source.map(|(kind, field)| read_source(kind, &field));
        let is_seed =
            |source: &Option<VolumeSource>| matches!(source, Some(VolumeSource::CloudInit(_)));
        if is_seed(&source) && volumes.iter().any(|(_, other)| is_seed(other)) {
            item.refuse("is a second cloud-init volume, and cloud-init reads only one");
        }
        volumes.push((name, source));
    }
    volumes
}

fn read_source(kind: &str, field: &Field) -> VolumeSource {
    let source = field.object();
    let label = || {
        let label = source.get("volumeLabel").text();
        label.unwrap_or("cfgdata").to_owned()
    };
    match kind {
        "containerDisk" | "registryDisk" => {
            VolumeSource::ContainerDisk(image_file(&source, "path", Some("/disk")))
        }
        "persistentVolumeClaim" => claim(&source, "claimName", false),
        "dataVolume" => claim(&source, "name", false),
        "ephemeral" => {
            let base = source.get("persistentVolumeClaim").object();
            claim(&base, "claimName", true)
        }
        "emptyDisk" => {
            let capacity = source.get("capacity");
            if !capacity.is_set() {
                capacity.refuse("is required");
            }
            let bytes = capacity.mebibytes(MAX_EMPTY_DISK_MIB).unwrap_or(0) * MIB;
            VolumeSource::Empty { bytes }
        }
        "cloudInitNoCloud" => cloud_init(&source, SeedKind::NoCloud),
        "cloudInitConfigDrive" => cloud_init(&source, SeedKind::ConfigDrive),
        "configMap" => VolumeSource::ConfigMap {
            name: source.get("name").required_text().to_owned(),
            optional: source.get("optional").is_true(),
            label: label(),
        },
        _ => VolumeSource::Secret {
            name: source.get("secretName").required_text().to_owned(),
            optional: source.get("optional").is_true(),
            label: label(),
        },
    }
}

fn claim(source: &Object, name_key: &'static str, ephemeral: bool) -> VolumeSource {
    let why = "disks cannot be added while the VM runs";
    source.unsupported(&["hotpluggable"], why);
    VolumeSource::Claim {
        name: source.get(name_key).required_text().to_owned(),
        read_only: source.get("readOnly").is_true() || ephemeral,
        ephemeral,
    }
}

fn cloud_init(source: &Object, kind: SeedKind) -> VolumeSource {
    let data = |keys: &[&'static str]| {
        let (key, field) = source.choice(keys)?;
        if key.ends_with("Ref") {
            let name = field.object().get("name").required_text();
            return Some(Data::Secret(name.to_owned()));
        }
        let text = field.text()?;
        if !key.ends_with("Base64") {
            return Some(Data::Inline(text.as_bytes().to_vec()));
        }
        let packed: String = text.split_ascii_whitespace().collect();
        let decoded = BASE64_STANDARD.decode(packed);
        field.accept(
            decoded
                .map(Data::Inline)
                .map_err(|error| format!("is not base64: {error}")),
        )
    };
    VolumeSource::CloudInit(CloudInit {
        kind,
        // KubeVirt's guides write userDataSecretRef, and its API secretRef.
        user_data: data(&[
            "userData",
            "userDataBase64",
            "secretRef",
            "userDataSecretRef",
        ]),
        network_data: data(&["networkData", "networkDataBase64", "networkDataSecretRef"]),
    })
}

pub fn image_file(source: &Object, path_key: &'static str, default: Option<&str>) -> ImageFile {
    let path = source.get(path_key);
    if default.is_none() && (!path.is_set() || *path.value == "") {
        path.refuse("is required");
    }
    let policy = source.get("imagePullPolicy");
    let policy = policy.one_of(&["Always", "IfNotPresent", "Never"]);
    let default = default.unwrap_or_default();
    ImageFile {
        image: source.get("image").required_text().to_owned(),
        path: path.image_path().unwrap_or_else(|| default.to_owned()),
        pull_policy: policy.map(str::to_owned),
        pull_secret: source.get("imagePullSecret").owned_text(),
    }
}

impl Field<'_> {
    /// A path inside a container image.
    pub fn image_path(&self) -> Option<String> {
        let path = self.owned_text()?;
        if !path.starts_with('/') || path.split('/').any(|step| step == "..") {
            self.refuse("must be an absolute path with no \"..\" in it");
        }
        Some(path)
    }
}

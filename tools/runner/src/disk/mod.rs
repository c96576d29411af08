//! A disk as the user describes it.

pub(crate) mod direct;
mod format;
pub(crate) mod merge;
mod prepare;

use std::io;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use spec::{DiskFormat, DriveBus, OnDiskError};

pub(crate) use format::by_contents as format_by_contents;

use crate::seed::{CloudInit, Files};
use crate::text::split_options;
use crate::units;

/// A disk's size is a whole number of these.
pub const SECTOR: u64 = 512;

/// One disk of a VM: where its contents come from, where its writes go, and its options.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Disk {
    /// Without one, it is numbered by its place among the others that have none.
    pub id: Option<String>,
    pub source: DiskSource,
    pub write_mode: WriteMode,
    /// In bytes. A smaller disk is grown to this.
    pub size: Option<u64>,
    /// It is cut to the length that the bus allows.
    pub serial: Option<String>,
    pub boot_order: Option<u16>,
    /// A SCSI disk has one, whatever this says.
    pub queues: Option<u16>,
    /// Bypass the page cache, where the files' file systems allow that.
    pub direct: bool,
    pub on_error: OnDiskError,
    pub bus: DriveBus,
    /// A CD-ROM is on SCSI and read-only, whatever `bus` and `write_mode` say.
    pub cdrom: bool,
    /// A seed, or other files, become ISO 9660 and not FAT. On a CD-ROM they always do.
    pub iso: bool,
    /// Other VMs may write the raw image at the same time.
    pub shareable: bool,
}

/// Where a disk's contents come from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DiskSource {
    /// An image, then the images under it.
    Images(Vec<Image>),
    /// Zeroes, or in a CD-ROM drive no disc.
    Empty,
    /// A cloud-init seed, made for this VM.
    #[serde(skip)]
    Seed(CloudInit),
    /// A file system with these files, as for a ConfigMap.
    #[serde(skip)]
    Files { label: String, files: Files },
}

/// One image file of a backing chain.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Image {
    pub path: PathBuf,
    /// `None` leaves it to be worked out from the name or the contents.
    pub format: Option<DiskFormat>,
    pub data_file: Option<PathBuf>,
}

/// Where the guest's writes to a disk go.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum WriteMode {
    /// To a scratch file that goes with the VM.
    Ephemeral,
    /// To this qcow2 overlay, which is made if it is not there.
    Overlay(PathBuf),
    /// To the image itself.
    Write,
    /// To the image, which is made if it is not there.
    Create,
    ReadOnly,
}

impl Image {
    pub fn new(path: impl Into<PathBuf>, format: Option<DiskFormat>) -> Self {
        Self {
            path: path.into(),
            format,
            data_file: None,
        }
    }
}

impl Disk {
    pub fn new(source: DiskSource, write_mode: WriteMode) -> Self {
        let on_error = OnDiskError::default();
        Self {
            id: None,
            source,
            write_mode,
            size: None,
            serial: None,
            boot_order: None,
            queues: None,
            direct: false,
            on_error,
            bus: DriveBus::default(),
            cdrom: false,
            iso: false,
            shareable: false,
        }
    }

    /// A CD-ROM drive.
    pub fn cdrom(source: DiskSource) -> Self {
        Self {
            cdrom: true,
            ..Self::new(source, WriteMode::ReadOnly)
        }
    }

    /// Parses the value of `--cdrom`, which is that of `--disk` or starts with `none`.
    pub fn parse_cdrom(text: &str) -> Result<Self, String> {
        let mut disk: Self = text.parse()?;
        let is_only_read = matches!(disk.write_mode, WriteMode::Ephemeral | WriteMode::ReadOnly);
        if !is_only_read || disk.size.is_some() {
            return Err("a CD-ROM cannot be written, or given a size".into());
        }
        if disk.primary_file() == Some("none".as_ref()) {
            disk.source = DiskSource::Empty;
        }
        (disk.cdrom, disk.write_mode) = (true, WriteMode::ReadOnly);
        Ok(disk)
    }

    /// What the ids of such disks start with.
    pub(crate) fn id_prefix(&self) -> &'static str {
        if self.cdrom { "cdrom" } else { "disk" }
    }

    /// A read-only cloud-init seed disk.
    pub fn seed(cloud_init: CloudInit) -> Self {
        Self::new(DiskSource::Seed(cloud_init), WriteMode::ReadOnly)
    }

    /// The file that identifies this disk to the user: its overlay, or else its top image.
    pub fn primary_file(&self) -> Option<&Path> {
        match (&self.write_mode, &self.source) {
            (WriteMode::Overlay(path), _) => Some(path),
            (_, DiskSource::Images(images)) => Some(&images.first()?.path),
            _ => None,
        }
    }

    /// The same disk, for a process that has another working folder.
    pub fn with_absolute_paths(mut self) -> io::Result<Self> {
        let mut paths = Vec::new();
        if let DiskSource::Images(images) = &mut self.source {
            for image in images {
                paths.push(&mut image.path);
                paths.extend(&mut image.data_file);
            }
        }
        if let WriteMode::Overlay(path) = &mut self.write_mode {
            paths.push(path);
        }
        for path in paths {
            *path = std::path::absolute(&path)?;
        }
        Ok(self)
    }

    /// Whether what the guest writes outlives the VM.
    pub fn is_persistent(&self) -> bool {
        !matches!(self.writes(), WriteMode::Ephemeral | WriteMode::ReadOnly)
    }

    /// The lasting file that preparing this disk would make, since it is not there.
    pub(crate) fn file_to_make(&self) -> Option<&Path> {
        let may_make = matches!(self.writes(), WriteMode::Overlay(_) | WriteMode::Create);
        self.primary_file()
            .filter(|path| may_make && !path.exists())
    }

    /// Whether preparing this disk would make its top image, and not open one.
    pub(crate) fn is_new(&self) -> bool {
        match &self.source {
            DiskSource::Images(_) => {
                *self.writes() == WriteMode::Ephemeral || self.file_to_make().is_some()
            }
            DiskSource::Empty => !self.cdrom,
            DiskSource::Seed(_) | DiskSource::Files { .. } => true,
        }
    }

    /// Where writes really go.
    fn writes(&self) -> &WriteMode {
        match self.cdrom {
            true => &WriteMode::ReadOnly,
            false => &self.write_mode,
        }
    }

    fn set_write_mode(&mut self, write_mode: WriteMode) -> Result<(), String> {
        self.write_mode = match (&self.write_mode, write_mode) {
            (WriteMode::Write, WriteMode::Create) | (WriteMode::Create, WriteMode::Write) => {
                WriteMode::Create
            }
            (WriteMode::Ephemeral, write_mode) => write_mode,
            _ => return Err("give only one of overlay=, write, create and readonly".into()),
        };
        Ok(())
    }
}

/// Parses the value of `--disk`. As for QEMU, a comma in a name is written twice.
impl FromStr for Disk {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut disk = Self::new(DiskSource::Empty, WriteMode::Ephemeral);
        let parts = if Path::new(text).exists() {
            vec![text.into()]
        } else {
            split_options(text)
        };
        let is_empty_disk = parts[0].starts_with("size=");
        let mut images = Vec::from_iter((!is_empty_disk).then(|| Image::new(&parts[0], None)));
        for part in &parts[images.len()..] {
            let (key, value) = part
                .trim_start()
                .split_once('=')
                .map_or((part.trim(), None), |(k, v)| (k, Some(v)));
            let number = |text: &str| {
                text.parse()
                    .map_err(|_| format!("{key}: {text:?} is not a number up to 65535"))
            };
            // `format` and `data-file` describe the image that was named last.
            match (key, value, images.last_mut()) {
                ("format", Some("raw"), Some(image)) => image.format = Some(DiskFormat::Raw),
                ("format", Some("qcow2"), Some(image)) => image.format = Some(DiskFormat::Qcow2),
                ("format", Some(other), Some(_)) => {
                    return Err(format!(
                        "the format {other:?} is neither raw nor qcow2; `qemu-img convert` converts it"
                    ));
                }
                ("data-file", Some(path), Some(image)) => image.data_file = Some(path.into()),
                ("backing", Some(path), Some(_)) => images.push(Image::new(path, None)),
                ("overlay", Some(path), Some(_)) => {
                    disk.set_write_mode(WriteMode::Overlay(path.into()))?
                }
                ("write", None, Some(_)) => disk.set_write_mode(WriteMode::Write)?,
                ("create", None, Some(_)) => disk.set_write_mode(WriteMode::Create)?,
                ("readonly", None, Some(_)) => disk.set_write_mode(WriteMode::ReadOnly)?,
                ("size", Some(size), _) => disk.size = Some(units::bytes(size)?),
                ("serial", Some(serial), _) => disk.serial = Some(serial.into()),
                ("boot", Some(order), _) => disk.boot_order = Some(number(order)?),
                ("queues", Some(count), _) => disk.queues = Some(number(count)?),
                ("bus", Some("virtio"), _) => disk.bus = DriveBus::Virtio,
                ("bus", Some("scsi"), _) => disk.bus = DriveBus::Scsi,
                ("bus", Some(other), _) => {
                    return Err(format!("the bus {other:?} is neither virtio nor scsi"));
                }
                ("shareable", None, Some(_)) => disk.shareable = true,
                ("direct", None, _) => disk.direct = true,
                ("on-error", Some("pause"), _) => disk.on_error = OnDiskError::Pause,
                ("on-error", Some("report"), _) => disk.on_error = OnDiskError::Report,
                (.., None) => {
                    return Err(format!(
                        "{part:?} is not an option of a disk without an image"
                    ));
                }
                _ => {
                    return Err(format!(
                        "{part:?} is not an option of a disk; `husk run --help` lists them"
                    ));
                }
            }
        }
        match (&disk.write_mode, disk.size) {
            (WriteMode::Create, None) => return Err("create needs size=".into()),
            (WriteMode::ReadOnly, Some(_)) => {
                return Err("a readonly disk cannot be given a size".into());
            }
            (WriteMode::Ephemeral | WriteMode::Overlay(_), _) if disk.shareable => {
                return Err("shareable needs write, create or readonly".into());
            }
            _ if disk.bus == DriveBus::Scsi && disk.queues.is_some_and(|count| count != 1) => {
                return Err("a SCSI disk has one queue".into());
            }
            _ if parts[0].is_empty() => return Err("the image's name is empty".into()),
            _ if is_empty_disk => {}
            _ => disk.source = DiskSource::Images(images),
        }
        Ok(disk)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_describe_the_image_named_last() {
        let disk: Disk = "a,,b=c.img,format=qcow2,backing=base,format=raw, overlay=o,size=1G"
            .parse()
            .unwrap();
        let images = vec![
            Image::new("a,b=c.img", Some(DiskFormat::Qcow2)),
            Image::new("base", Some(DiskFormat::Raw)),
        ];
        assert_eq!(
            disk,
            Disk {
                size: Some(1 << 30),
                ..Disk::new(DiskSource::Images(images), WriteMode::Overlay("o".into()))
            }
        );
    }

    #[test]
    fn a_mistake_is_named() {
        let mistakes = [
            ("a,wrte", "\"wrte\""),
            ("a,write,readonly", "only one"),
            ("a,write=no", "\"write=no\""),
            ("a,format=vmdk", "qemu-img convert"),
            ("a,create", "size="),
            ("a,size=20", "20G"),
            ("size=1G,write", "without an image"),
            ("", "empty"),
            ("a,bus=sata", "neither virtio nor scsi"),
            ("a,bus=scsi,queues=2", "one queue"),
            ("a,shareable", "needs write"),
        ];
        for (text, expected) in mistakes {
            let message = text.parse::<Disk>().unwrap_err();
            assert!(message.contains(expected), "{text}: {message}");
        }
    }
}

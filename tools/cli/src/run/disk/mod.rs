//! A disk as the user describes it.

mod format;
mod prepare;
pub mod qcow2;

use std::path::{Path, PathBuf};
use std::str::FromStr;

use spec::{DiskFormat, OnDiskError};

pub use format::by_contents as format_by_contents;

use super::seed::{CloudInit, Files};
use crate::units;

#[derive(Clone, Debug, PartialEq)]
pub struct Disk {
    pub source: Source,
    pub access: Access,
    /// In bytes. A smaller disk is grown to this.
    pub size: Option<u64>,
    pub serial: Option<String>,
    pub boot_order: Option<u16>,
    pub queues: Option<u16>,
    pub direct: bool,
    pub on_error: OnDiskError,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// An image, then the images under it.
    Images(Vec<Image>),
    Empty,
    Seed(CloudInit),
    Files {
        label: String,
        files: Files,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    pub path: PathBuf,
    pub format: Option<DiskFormat>,
    pub data_file: Option<PathBuf>,
}

/// Where the guest's writes go.
#[derive(Clone, Debug, PartialEq)]
pub enum Access {
    ThrowAway,
    Overlay(PathBuf),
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
    pub fn new(source: Source, access: Access) -> Self {
        let on_error = OnDiskError::default();
        Self {
            source,
            access,
            size: None,
            serial: None,
            boot_order: None,
            queues: None,
            direct: false,
            on_error,
        }
    }

    pub fn seed(cloud_init: CloudInit) -> Self {
        Self::new(Source::Seed(cloud_init), Access::ReadOnly)
    }

    /// The file that best says which disk this is.
    pub fn subject(&self) -> Option<&Path> {
        match (&self.access, &self.source) {
            (Access::Overlay(path), _) => Some(path),
            (_, Source::Images(images)) => Some(&images.first()?.path),
            _ => None,
        }
    }

    /// Whether what the guest writes outlives the VM.
    pub fn is_kept(&self) -> bool {
        !matches!(self.access, Access::ThrowAway | Access::ReadOnly)
    }

    fn set_access(&mut self, access: Access) -> Result<(), String> {
        self.access = match (&self.access, access) {
            (Access::Write, Access::Create) | (Access::Create, Access::Write) => Access::Create,
            (Access::ThrowAway, access) => access,
            _ => return Err("give only one of overlay=, write, create and readonly".into()),
        };
        Ok(())
    }
}

/// Parses the value of `--disk`. As for QEMU, a comma in a name is written twice.
impl FromStr for Disk {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut disk = Self::new(Source::Empty, Access::ThrowAway);
        let parts = if Path::new(text).exists() {
            vec![text.into()]
        } else {
            split(text)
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
            // These describe the image that was named last.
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
                    disk.set_access(Access::Overlay(path.into()))?
                }
                ("write", None, Some(_)) => disk.set_access(Access::Write)?,
                ("create", None, Some(_)) => disk.set_access(Access::Create)?,
                ("readonly", None, Some(_)) => disk.set_access(Access::ReadOnly)?,
                ("size", Some(size), _) => disk.size = Some(units::bytes(size)?),
                ("serial", Some(serial), _) => disk.serial = Some(serial.into()),
                ("boot", Some(order), _) => disk.boot_order = Some(number(order)?),
                ("queues", Some(count), _) => disk.queues = Some(number(count)?),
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
        match (&disk.access, disk.size) {
            (Access::Create, None) => return Err("create needs size=".into()),
            (Access::ReadOnly, Some(_)) => {
                return Err("a readonly disk cannot be given a size".into());
            }
            _ if parts[0].is_empty() => return Err("the image's name is empty".into()),
            _ if is_empty_disk => {}
            _ => disk.source = Source::Images(images),
        }
        Ok(disk)
    }
}

fn split(text: &str) -> Vec<String> {
    // No argument holds a NUL.
    text.replace(",,", "\0")
        .split(',')
        .map(|part| part.replace('\0', ","))
        .collect()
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
                ..Disk::new(Source::Images(images), Access::Overlay("o".into()))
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
        ];
        for (text, clue) in mistakes {
            let message = text.parse::<Disk>().unwrap_err();
            assert!(message.contains(clue), "{text}: {message}");
        }
    }
}

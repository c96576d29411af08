//! A folder of the host's that the guest can mount, by virtio-fs.

mod virtiofsd;

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use client::Client;
use protocol::command::MountShare;
use serde::{Deserialize, Serialize};
use spec::Filesystem;
use spec::limits::FILESYSTEM_TAG;
use uuid::Uuid;

use crate::text::split_options;

/// One shared folder of a VM.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    /// The name by which the guest mounts it: `mount -t virtiofs TAG /mnt`.
    pub tag: String,
    pub folder: PathBuf,
    pub read_only: bool,
    /// Where the guest's agent mounts it. Without one, that is left to the guest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mount_point: Option<String>,
}

/// What the servers of one VM's shared folders have in common.
#[derive(Clone)]
pub(crate) struct ShareHost {
    /// A folder that only this user can enter, for a socket that lasts a moment.
    pub private_folder: PathBuf,
    /// Whether there is a container around the servers, should nothing else confine them.
    pub in_pod: bool,
}

impl Share {
    /// A folder that the agent mounts at `mount_point`.
    ///
    /// The tag follows from that path, so a clone's share for the same path replaces this one.
    pub fn mounted(folder: PathBuf, mount_point: &str, read_only: bool) -> Self {
        let fits = mount_point.len() <= FILESYSTEM_TAG && !mount_point.contains('\n');
        let hashed = || Uuid::new_v5(&Uuid::NAMESPACE_URL, mount_point.as_bytes()).to_string();
        Self {
            tag: if fits { mount_point.into() } else { hashed() },
            folder,
            read_only,
            mount_point: Some(mount_point.into()),
        }
    }

    /// Parses the value of `-v`, which is `HOST:GUEST[:ro]`. Only the host's path may have colons.
    pub fn parse_volume(text: &str) -> Result<Self, String> {
        let (paths, read_only) = match text.rsplit_once(':') {
            Some((paths, mode @ ("ro" | "rw"))) => (paths, mode == "ro"),
            _ => (text, false),
        };
        let Some((folder, path)) = paths.rsplit_once(':').filter(|(it, _)| !it.is_empty()) else {
            return Err("it must be HOST:GUEST, as in ./src:/src".into());
        };
        if !path.starts_with('/') {
            return Err(format!(
                "{path:?} is neither an absolute path in the guest, nor ro or rw"
            ));
        }
        let path: PathBuf = Path::new(path).components().collect();
        if path.parent().is_none() {
            return Err("a folder cannot be mounted on /; --rootfs makes one the root".into());
        }
        Ok(Self::mounted(
            folder.into(),
            &path.to_string_lossy(),
            read_only,
        ))
    }

    /// What to ask of the agent, if it is to mount the folder.
    pub(crate) fn mount_request(&self) -> Option<MountShare> {
        Some(MountShare {
            tag: self.tag.clone(),
            path: self.mount_point.clone()?,
            read_only: self.read_only,
        })
    }

    /// The same folder, for a process that has another working folder.
    pub fn with_absolute_path(self) -> io::Result<Self> {
        let folder = std::path::absolute(&self.folder)?;
        Ok(Self { folder, ..self })
    }

    /// The VMM's description of it.
    pub(crate) fn describe(&self, id: &str) -> Filesystem {
        Filesystem {
            fs_id: id.into(),
            tag: self.tag.clone(),
            socket: format!("virtiofsd of {id}"),
        }
    }

    /// Starts the folder's server, and lends the VMM the connection to it. The server ends when
    /// the VMM closes that.
    pub(crate) fn serve(&self, device: &Filesystem, host: &ShareHost, api: &Client) -> Result<()> {
        let start = || {
            let folder = fs::canonicalize(&self.folder)?;
            ensure!(folder.is_dir(), "it is not a folder");
            virtiofsd::start(&folder, self.read_only, host)
        };
        let connection =
            start().with_context(|| format!("cannot share {}", self.folder.display()))?;
        Ok(api.lend(&device.socket, &[connection.as_fd()])?)
    }
}

/// Parses the value of `--share`. A comma in a name is written twice.
impl FromStr for Share {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = match Path::new(text).is_dir() {
            true => vec![text.into()],
            false => split_options(text),
        };
        let (folder, mut tag, mut read_only) = (PathBuf::from(&parts[0]), None, false);
        for part in &parts[1..] {
            match part.trim_start().split_once('=') {
                Some(("tag", given)) => tag = Some(given.into()),
                None if part.trim() == "readonly" => read_only = true,
                _ => return Err(format!("{part:?} is neither tag=TAG nor readonly")),
            }
        }
        // `.` and `..` have no name of their own.
        let real_path = || fs::canonicalize(&folder).unwrap_or_default();
        let name = |path: &Path| Some(path.file_name()?.to_string_lossy().into_owned());
        let tag: String = (tag.or_else(|| name(&folder)).or_else(|| name(&real_path())))
            .ok_or("the folder has no name for the guest to mount it by; add tag=TAG")?;
        if !(1..=FILESYSTEM_TAG).contains(&tag.len()) {
            return Err(format!(
                "the tag {tag:?} is not 1 to {FILESYSTEM_TAG} bytes long; give another with tag=TAG"
            ));
        }
        Ok(Self {
            tag,
            folder,
            read_only,
            mount_point: None,
        })
    }
}

#[test]
fn the_tag_is_the_name_of_the_folder_unless_one_is_given() {
    let tag = |text: &str| text.parse::<Share>().map(|share| share.tag);
    assert_eq!(tag("/a/b,,c/").unwrap(), "b,c");
    assert_eq!(tag("/usr/bin/..").unwrap(), "usr");
    assert_eq!(tag("/,readonly,tag=root").unwrap(), "root");
    assert!(tag("/").unwrap_err().contains("tag=TAG"));
    assert!(tag(&"a".repeat(37)).unwrap_err().contains("36 bytes"));
    assert!(tag("a,ro").unwrap_err().contains("readonly"));
}

#[test]
fn volumes_are_read_as_docker_reads_them() {
    let read = Share::parse_volume;
    let expected = Share::mounted("/a:b,c".into(), "/my src", true);
    assert_eq!(read("/a:b,c://my src/:ro").unwrap(), expected);
    assert!(!read(".:/src:rw").unwrap().read_only);
    let long = read(&format!(".:{}", "/long".repeat(9))).unwrap();
    assert_eq!(long.tag.len(), FILESYSTEM_TAG);
    for (text, cause) in [
        ("/src", "HOST:GUEST"),
        (":/src", "HOST:GUEST"),
        (".:src", "absolute"),
        (".:/src:z", "ro or rw"),
        (".:/", "--rootfs"),
    ] {
        assert!(read(text).unwrap_err().contains(cause), "{text}");
    }
}

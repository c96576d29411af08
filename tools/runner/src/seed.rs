//! Small disks made from files: cloud-init's seeds, and a pod's ConfigMaps and Secrets.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result};
use fatfs::{FileSystem, FormatVolumeOptions, FsOptions};
use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::json;

use crate::units::MIB;

const MAX_FILE: u64 = 64 * MIB;
/// The room that a file may take beyond its size: at least one cluster of so small a disk.
const FILE_OVERHEAD: u64 = 32 << 10;
/// The root folder of FAT16 has a fixed size, and a long name takes up to 21 entries.
const ENTRIES_PER_FILE: usize = 21;

/// The contents of files, by their paths, with `/` between folders.
pub type Files = BTreeMap<String, Vec<u8>>;

/// The layout of a cloud-init seed disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SeedFormat {
    /// cloud-init's own.
    Nocloud,
    /// OpenStack's, which Cluster API uses
    Configdrive,
}

/// What goes on a cloud-init seed disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CloudInit {
    pub format: SeedFormat,
    pub user_data: Option<Vec<u8>>,
    pub network_data: Option<Vec<u8>>,
    pub instance_id: Option<String>,
    pub ssh_keys: Vec<String>,
}

/// The UUID and the host name that the guest is given.
pub struct GuestIdentity {
    pub uuid: String,
    pub hostname: String,
}

impl CloudInit {
    /// The label of the seed disk, and its files.
    pub fn contents(&self, GuestIdentity { uuid, hostname }: &GuestIdentity) -> (&str, Files) {
        let id = self.instance_id.as_ref().unwrap_or(uuid);
        // NoCloud expects YAML. JSON is valid YAML, and its quoting keeps a host name such as `no`
        // a string.
        let (label, names, metadata) = match self.format {
            SeedFormat::Nocloud => (
                "cidata",
                ["meta-data", "user-data", "network-config"].map(String::from),
                json!({ "instance-id": id, "local-hostname": hostname, "public-keys": self.ssh_keys }),
            ),
            SeedFormat::Configdrive => {
                let keys = self
                    .ssh_keys
                    .iter()
                    .enumerate()
                    .map(|(number, key)| (format!("key-{number}"), key));
                let keys: BTreeMap<_, _> = keys.collect();
                (
                    "config-2",
                    ["meta_data.json", "user_data", "network_data.json"]
                        .map(|name| format!("openstack/latest/{name}")),
                    json!({ "uuid": id, "name": hostname, "hostname": hostname, "public_keys": keys }),
                )
            }
        };
        // NoCloud ignores a seed without a user-data file, so an empty one is always written.
        let user_data = self.user_data.clone().unwrap_or_default();
        let contents = [
            Some(metadata.to_string().into_bytes()),
            Some(user_data),
            self.network_data.clone(),
        ];
        let files = names
            .into_iter()
            .zip(contents)
            .filter_map(|(name, content)| Some((name, content?)));
        (label, files.collect())
    }
}

/// Reads a file for a seed, up to a limit. It may be a pipe such as `<(command)`.
pub fn read_seed_file(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if File::open(path)?
        .take(MAX_FILE + 1)
        .read_to_end(&mut bytes)? as u64
        > MAX_FILE
    {
        return Err(io::Error::other(format!(
            "it is larger than {} MiB",
            MAX_FILE / MIB
        )));
    }
    Ok(bytes)
}

/// Makes a FAT file system. It lives in memory, so the secrets on it reach no disk of the host's.
pub fn disk(label: &str, files: &Files) -> Result<File> {
    let mut image = File::from(memfd_create("seed", MemfdFlags::CLOEXEC)?);
    let needed: u64 = files
        .values()
        .map(|content| content.len() as u64 + FILE_OVERHEAD)
        .sum();
    image.set_len((needed + needed / 16 + MIB).next_multiple_of(MIB))?;
    let mut padded = [b' '; 11];
    padded
        .iter_mut()
        .zip(label.bytes())
        .for_each(|(place, byte)| *place = byte);
    let root_entries = ((files.len() + 1) * ENTRIES_PER_FILE)
        .next_multiple_of(16)
        .min(0x8000) as u16;
    let options = FormatVolumeOptions::new()
        .volume_label(padded)
        .max_root_dir_entries(root_entries);
    fatfs::format_volume(&image, options)?;
    image.rewind()?;
    let volume = FileSystem::new(&image, FsOptions::new())?;
    for (path, content) in files {
        let write = || {
            for (end, _) in path.match_indices('/') {
                volume.root_dir().create_dir(&path[..end])?;
            }
            if volume.root_dir().open_file(path).is_ok() {
                return Err(io::Error::other(
                    "FAT takes it for another name that differs only in case",
                ));
            }
            volume.root_dir().create_file(path)?.write_all(content)
        };
        write().with_context(|| format!("cannot put {path:?} on the disk {label}"))?;
    }
    volume.unmount()?;
    Ok(image)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn user_data_of_any_size_arrives_byte_for_byte() {
        let identity = GuestIdentity {
            uuid: "id".into(),
            hostname: "no: \"#".into(),
        };
        for size in [0, 1, 1 << 20, 9 << 20] {
            let user_data: Vec<_> = b"\xef\xbb\xbf\r\n\0\x1f\x8b"
                .iter()
                .copied()
                .cycle()
                .take(size)
                .collect();
            let seed = CloudInit {
                format: SeedFormat::Configdrive,
                user_data: Some(user_data.clone()),
                network_data: None,
                instance_id: None,
                ssh_keys: vec!["ssh-rsa AAAA".into()],
            };
            let (label, files) = seed.contents(&identity);
            let mut image = disk(label, &files).unwrap();
            image.rewind().unwrap();
            let volume = FileSystem::new(image, FsOptions::new()).unwrap();
            let read = |name: &str| {
                let mut bytes = Vec::new();
                let mut file = volume
                    .root_dir()
                    .open_file(&format!("openstack/latest/{name}"))?;
                file.read_to_end(&mut bytes).map(|_| bytes)
            };
            assert_eq!(volume.volume_label(), "config-2");
            assert!(read("user_data").unwrap() == user_data);
            assert!(read("network_data.json").is_err());
            let metadata: serde_json::Value =
                serde_json::from_slice(&read("meta_data.json").unwrap()).unwrap();
            assert_eq!(metadata["hostname"], identity.hostname);
            assert_eq!(metadata["public_keys"]["key-0"], "ssh-rsa AAAA");
        }
    }

    #[test]
    fn names_that_fat_cannot_tell_apart_are_refused() {
        let files = Files::from([("key".into(), vec![1]), ("KEY".into(), vec![2])]);
        assert!(format!("{:#}", disk("cfgdata", &files).unwrap_err()).contains("only in case"));
    }
}

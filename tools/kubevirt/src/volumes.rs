//! Where a VM's volumes are: the layout that rendered pods have, and `husk run` expects.
//!
//! | Under the folder    | What                                            |
//! |---------------------|-------------------------------------------------|
//! | `NAME/disk/`        | a containerDisk: its path in the image          |
//! | `NAME/disk.img`     | a claim with a file system                      |
//! | `NAME`              | a claim that is a block device                  |
//! | `NAME/`             | a claim that is shared as a folder              |
//! | `NAME/KEY`          | a ConfigMap, Secret or other files of the pod's |
//! | `NAME/user/KEY`     | cloud-init's Secrets; also `NAME/network/KEY`   |
//! | `.kernel/PATH`      | the kernel and initrd: their paths in the image |
//! | `.credentials/NAME` | a Secret of `accessCredentials`                 |
//! | `.uefi/vars.fd`     | persistent UEFI variables                       |

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use crate::machine::{CloudInit, CloudInitData, ImageFile};

/// Where a rendered pod mounts the volumes.
pub const VOLUMES_FOLDER: &str = "/volumes";
pub(crate) const KERNEL_VOLUME: &str = ".kernel";
pub(crate) const CREDENTIALS_FOLDER: &str = ".credentials";
pub(crate) const VARIABLES_VOLUME: &str = ".uefi";

/// Finds the files of a VM's volumes. Its errors name the path.
#[derive(Clone, Debug)]
pub struct Volumes(pub PathBuf);

impl Volumes {
    pub fn container_disk(&self, volume: &str, file: &ImageFile) -> io::Result<PathBuf> {
        only_file(&under(&self.0.join(volume), Path::new(&file.path)))
    }

    pub fn kernel_file(&self, file: &ImageFile) -> io::Result<PathBuf> {
        self.container_disk(KERNEL_VOLUME, file)
    }

    /// The volume's folder, or its block device.
    pub fn path(&self, volume: &str) -> io::Result<PathBuf> {
        let path = self.0.join(volume);
        fs::metadata(&path).map_err(at(&path))?;
        Ok(path)
    }

    /// The folder of a Secret that `accessCredentials` names.
    pub fn credentials(&self, secret: &str) -> io::Result<PathBuf> {
        self.path(&format!("{CREDENTIALS_FOLDER}/{secret}"))
    }

    /// The file of persistent UEFI variables, which may not be there yet.
    pub fn uefi_variables(&self) -> io::Result<PathBuf> {
        Ok(self.path(VARIABLES_VOLUME)?.join("vars.fd"))
    }

    /// The files that the kubelet has written in `folder`, by their paths under it.
    pub fn files(folder: &Path) -> io::Result<BTreeMap<String, Vec<u8>>> {
        let mut files = BTreeMap::new();
        for entry in fs::read_dir(folder).map_err(at(folder))? {
            let entry = entry.map_err(at(folder))?;
            let (name, path) = (entry.file_name().display().to_string(), entry.path());
            // The kubelet keeps the real files in `..data`, and no key may start so.
            if name.starts_with("..") {
                continue;
            } else if path.is_dir() {
                let inner = Self::files(&path)?.into_iter();
                files.extend(inner.map(|(path, bytes)| (format!("{name}/{path}"), bytes)));
            } else if path.is_file() {
                files.insert(name, fs::read(&path).map_err(at(&path))?);
            }
        }
        Ok(files)
    }

    pub fn user_data(&self, volume: &str, seed: &CloudInit) -> io::Result<Option<Vec<u8>>> {
        // Cluster API's bootstrap Secrets have the last of these keys.
        let keys = ["userdata", "userData", "value"];
        data(
            seed.user_data.as_ref(),
            &self.0.join(volume).join("user"),
            &keys,
        )
    }

    pub fn network_data(&self, volume: &str, seed: &CloudInit) -> io::Result<Option<Vec<u8>>> {
        let keys = ["networkdata", "networkData"];
        data(
            seed.network_data.as_ref(),
            &self.0.join(volume).join("network"),
            &keys,
        )
    }
}

fn data(
    source: Option<&CloudInitData>,
    folder: &Path,
    keys: &[&str],
) -> io::Result<Option<Vec<u8>>> {
    match source {
        None => Ok(None),
        Some(CloudInitData::Inline(bytes)) => Ok(Some(bytes.clone())),
        Some(CloudInitData::Secret(name)) => {
            let mut paths = keys.iter().map(|key| folder.join(key));
            let path = paths.find(|path| path.exists()).ok_or_else(|| {
                io::Error::other(format!(
                    "the Secret {name}, in {}, has no key {}",
                    folder.display(),
                    keys.join(" or ")
                ))
            })?;
            fs::read(&path).map(Some).map_err(at(&path))
        }
    }
}

/// Copies a file, or a folder's only file, to the same path under `root`.
///
/// This is how a pod gets at a disk in an image that has no programs: an init container runs
/// a static `husk` there, from a shared volume.
pub fn stage(path: &Path, root: &Path) -> io::Result<()> {
    let source = only_file(path)?;
    let target = under(root, &source);
    let folder = target.parent().unwrap_or(root);
    fs::create_dir_all(folder).map_err(at(folder))?;
    // An earlier try may have left a copy that is read-only, like its source.
    match fs::remove_file(&target) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(at(&target)(error)),
        _ => {}
    }
    fs::copy(&source, &target).map(drop).map_err(|error| {
        let (from, to) = (source.display(), target.display());
        io::Error::new(error.kind(), format!("copying {from} to {to}: {error}"))
    })
}

fn under(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

fn only_file(path: &Path) -> io::Result<PathBuf> {
    if !fs::metadata(path).map_err(at(path))?.is_dir() {
        return Ok(path.to_owned());
    }
    match <[PathBuf; 1]>::try_from(files_in(path)?) {
        Ok([file]) => Ok(file),
        Err(files) => Err(io::Error::other(format!(
            "{} holds {} files, not one; name the disk with `path`",
            path.display(),
            files.len()
        ))),
    }
}

/// Follows links, and skips folders.
fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).map_err(at(folder))? {
        files.push(entry.map_err(at(folder))?.path());
    }
    files.retain(|path| path.is_file());
    files.sort();
    Ok(files)
}

fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

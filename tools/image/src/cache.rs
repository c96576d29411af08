//! The user's images, each kept as a disk under the digest of its configuration.
//!
//! | Path under `v1/` | Contents |
//! | --- | --- |
//! | `disks/DIGEST/disk` | The disk, which never changes |
//! | `disks/DIGEST/image.json` | An [`ImageInfo`]. Its time is that of the last use |
//! | `names/HASH` | A [`Name`], under the hash of its text |
//! | `unfinished/DIGEST/` | A disk that is being made. Its maker holds a lock on the folder |
//!
//! Everything appears by a rename, so any number of processes can use the cache at once.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize, Serializer};

use crate::digest::Digest;
use crate::oci::Process;

pub const DISK_FILE: &str = "disk";
const INFO_FILE: &str = "image.json";
const VERSION_FOLDER: &str = "v1";

/// What is kept of an image besides its disk.
#[derive(Serialize, Deserialize)]
pub struct ImageInfo {
    #[serde(flatten)]
    pub kind: DiskKind,
    pub process: Process,
}

/// What an image's disk holds.
#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum DiskKind {
    /// A root file system, which needs a disk of this size although its file is shorter.
    Root {
        disk_bytes: u64,
    },
    /// The disk of a containerDisk.
    Raw,
    Qcow2,
}

/// An image in the cache, as it is reported.
#[derive(Serialize)]
pub struct CachedImage {
    pub id: Digest,
    pub names: Vec<String>,
    disk: PathBuf,
    /// The room that it takes on the host.
    pub size_bytes: u64,
    #[serde(serialize_with = "as_rfc3339")]
    pub last_used: SystemTime,
    #[serde(flatten)]
    info: ImageInfo,
}

fn as_rfc3339<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_seconds(*time))
}

/// Which image a name stood for when it was last pulled.
#[derive(Serialize, Deserialize)]
struct Name {
    name: String,
    id: Digest,
}

/// The folder of images.
pub struct Cache(PathBuf);

impl Cache {
    pub fn of_user() -> Result<Self> {
        let chosen = std::env::var_os("HUSK_IMAGE_DIR").filter(|value| !value.is_empty());
        let default = || xdg::BaseDirectories::with_prefix("husk").get_cache_file("images");
        let folder = chosen.map(PathBuf::from).or_else(default);
        let folder = folder.context("you have no home folder; set HUSK_IMAGE_DIR")?;
        Ok(Self(std::path::absolute(folder)?.join(VERSION_FOLDER)))
    }

    /// Makes the folder, so that a sandbox can name it. If that fails, the first write says why.
    pub fn folder(&self) -> &Path {
        let _ = make_private_folder(&self.0);
        &self.0
    }

    fn disk_folder(&self, id: &Digest) -> PathBuf {
        self.0.join("disks").join(id.hex())
    }

    fn name_file(&self, name: &str) -> PathBuf {
        self.0.join("names").join(Digest::of(name.as_bytes()).hex())
    }

    /// The image that has this name, if its disk is here.
    pub fn find(&self, name: &str) -> Option<Digest> {
        let id = read_name(&self.name_file(name)).map(|name| name.id);
        id.filter(|id| self.disk_folder(id).exists())
    }

    /// Has `make` fill a folder with the image's disk, unless that is here or another process is
    /// making it.
    pub fn ensure(&self, id: &Digest, make: impl FnOnce(&Path) -> Result<ImageInfo>) -> Result<()> {
        let (finished, draft) = (
            self.disk_folder(id),
            self.0.join("unfinished").join(id.hex()),
        );
        if finished.exists() {
            return Ok(());
        }
        let _lock = lock_folder(&draft).with_context(|| {
            let folder = self.0.display();
            format!("cannot use {folder}; set HUSK_IMAGE_DIR to a folder you can write")
        })?;
        let fill = || -> Result<()> {
            // A pull that was killed has left its files.
            files_in(&draft)?
                .into_iter()
                .try_for_each(fs::remove_file)?;
            let info = make(&draft)?;
            let mut file = File::create_new(draft.join(INFO_FILE))?;
            file.write_all(&serde_json::to_vec(&info)?)?;
            file.sync_all()?;
            make_private_folder(&self.0.join("disks"))?;
            Ok(fs::rename(&draft, &finished)?)
        };
        if finished.exists() {
            return Ok(fs::remove_dir_all(&draft)?);
        }
        fill().inspect_err(|_| drop(fs::remove_dir_all(&draft)))
    }

    /// Notes that `name` stands for the image, and that it has just been used.
    pub fn mark_used(&self, id: &Digest, name: &str) -> Result<CachedImage> {
        if self.find(name).as_ref() != Some(id) {
            let (folder, name) = (self.0.join("names"), name.to_owned());
            make_private_folder(&folder)?;
            let (path, id) = (self.name_file(&name), id.clone());
            let mut file = tempfile::NamedTempFile::new_in(&folder)?;
            file.write_all(&serde_json::to_vec(&Name { name, id })?)?;
            file.persist(path)?;
        }
        // A cache that cannot be written can still be run from.
        let info = File::open(self.disk_folder(id).join(INFO_FILE));
        let _ = info.and_then(|info| info.set_modified(SystemTime::now()));
        self.describe(id.clone(), vec![name.into()])
    }

    fn describe(&self, id: Digest, names: Vec<String>) -> Result<CachedImage> {
        let folder = self.disk_folder(&id);
        let (disk, info) = (folder.join(DISK_FILE), folder.join(INFO_FILE));
        let read = || -> Result<_> {
            Ok(CachedImage {
                id,
                names,
                size_bytes: room_taken(&disk)?,
                disk,
                last_used: fs::metadata(&info)?.modified()?,
                info: serde_json::from_slice(&fs::read(&info)?)?,
            })
        };
        read().with_context(|| format!("{} is damaged; remove it", folder.display()))
    }

    fn names(&self) -> io::Result<Vec<Name>> {
        let files = files_in(&self.0.join("names"))?;
        Ok(files.iter().filter_map(|path| read_name(path)).collect())
    }

    /// Every image, the last used first.
    pub fn list(&self) -> Result<Vec<CachedImage>> {
        let (names, mut images) = (self.names()?, Vec::new());
        for folder in files_in(&self.0.join("disks"))? {
            let hex = folder.file_name().unwrap_or_default().to_string_lossy();
            let Ok(id) = Digest::try_from(format!("sha256:{hex}")) else {
                continue;
            };
            let own = names.iter().filter(|name| name.id == id);
            let mut own: Vec<_> = own.map(|name| name.name.clone()).collect();
            own.sort();
            images.push(self.describe(id, own)?);
        }
        images.sort_by_key(|image| std::cmp::Reverse(image.last_used));
        Ok(images)
    }

    pub fn forget(&self, name: &str) -> Result<()> {
        Ok(fs::remove_file(self.name_file(name))?)
    }

    /// VMs that use the image have its disk open, and run on.
    pub fn remove(&self, id: &Digest) -> Result<()> {
        for name in self.names()?.iter().filter(|name| name.id == *id) {
            self.forget(&name.name)?;
        }
        // It goes in one step, so that no other process finds half of it.
        let unfinished = self.0.join("unfinished");
        make_private_folder(&unfinished)?;
        let doomed = tempfile::tempdir_in(unfinished)?;
        Ok(fs::rename(self.disk_folder(id), doomed.path())?)
    }

    /// Removes what pulls that were killed have left, and gives the bytes that this frees.
    pub fn remove_unfinished(&self) -> Result<u64> {
        let mut freed = 0;
        for draft in files_in(&self.0.join("unfinished"))? {
            if let Ok(lock) = File::open(&draft)
                && lock.try_lock().is_ok()
                && is_at(&lock, &draft)
            {
                freed += room_taken(&draft.join(DISK_FILE)).unwrap_or(0);
                fs::remove_dir_all(&draft)?;
            }
        }
        Ok(freed)
    }
}

fn read_name(path: &Path) -> Option<Name> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn room_taken(path: &Path) -> io::Result<u64> {
    Ok(fs::metadata(path)?.blocks() * 512)
}

/// An image from a private registry is private too.
fn make_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}

/// Makes the folder if need be, and waits for the lock on it.
fn lock_folder(path: &Path) -> io::Result<File> {
    loop {
        make_private_folder(path)?;
        let folder = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            folder => folder?,
        };
        folder.lock()?;
        // The last holder has renamed it or removed it, unless it was killed.
        if is_at(&folder, path) {
            return Ok(folder);
        }
    }
}

fn is_at(file: &File, path: &Path) -> bool {
    let inode = |metadata: fs::Metadata| metadata.ino();
    file.metadata().map(inode).ok() == fs::metadata(path).map(inode).ok()
}

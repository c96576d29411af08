//! Turns a snapshot into one tar archive, which can leave a pod through a pipe.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use tar::{Builder, Header};

use crate::snapshot::{
    FileLocation, FileStamp, INDEX_FILE, MEMORY_FILE, STATE_FILE, SnapshotIndex,
};

/// A snapshot with all its files open, including those that it only refers to, such as a base image.
/// The archive has those too, since they will not be where it is unpacked.
pub struct Export {
    files: Vec<(PathBuf, File)>,
    index: SnapshotIndex,
}

impl Export {
    /// Where to save a snapshot that is only for an export. It does not exist yet.
    pub fn scratch_folder() -> Result<PathBuf> {
        let variables = ["HUSK_SCRATCH_DIR", "TMPDIR"];
        let parent = variables.into_iter().find_map(std::env::var_os);
        let name = format!("husk-export-{}", UNIX_EPOCH.elapsed()?.as_nanos());
        Ok(PathBuf::from(parent.unwrap_or("/var/tmp".into())).join(name))
    }

    /// Opens the snapshot in `folder` and removes that, so that nothing is left however this
    /// process ends.
    pub fn take(folder: &Path) -> Result<Self> {
        let opened = Self::open(folder);
        fs::remove_dir_all(folder)?;
        opened
    }

    fn open(folder: &Path) -> Result<Self> {
        let open = |name: &Path| {
            File::open(folder.join(name)).with_context(|| format!("cannot open {}", name.display()))
        };
        let mut index = SnapshotIndex::read(folder)?;
        let mut files = Vec::new();
        for name in [STATE_FILE, MEMORY_FILE] {
            files.push((name.into(), open(name.as_ref())?));
        }
        for (number, entry) in index.files.iter_mut().enumerate() {
            let file = match &entry.location {
                FileLocation::Inside { file } => open(file)?,
                FileLocation::Outside { path, stamp } => {
                    let file = open(path)?;
                    ensure!(
                        FileStamp::of(&file)? == *stamp,
                        "{} has changed",
                        path.display()
                    );
                    file
                }
            };
            let name = PathBuf::from(format!("file-{number}"));
            entry.location = FileLocation::Inside { file: name.clone() };
            files.push((name, file));
        }
        Ok(Self { files, index })
    }

    /// Writes the archive, in which the files keep their holes.
    pub fn write(self, output: impl Write) -> Result<()> {
        let mut archive = Builder::new(output);
        for (name, mut file) in self.files {
            if file.metadata()?.is_file() {
                archive.append_file(name, &mut file)?;
            } else {
                // The metadata of a block device does not have its size.
                let size = file.seek(SeekFrom::End(0))?;
                file.rewind()?;
                archive.append_data(&mut header(size), name, file.take(size))?;
            }
        }
        // It comes last, so that an archive that was cut short is no snapshot.
        let index = serde_json::to_vec_pretty(&self.index)?;
        archive.append_data(&mut header(index.len() as u64), INDEX_FILE, &index[..])?;
        Ok(archive.into_inner()?.flush()?)
    }
}

fn header(size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
    header
}

//! A snapshot's folder while it is being written.
//!
//! The files have no names until the snapshot is whole, so the kernel frees them however the
//! process ends. Only for the last steps, or on a file system that lacks `O_TMPFILE`, are they in a
//! hidden folder. If a crash leaves that behind, the next save beside it removes it.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, RenameFlags};
use tempfile::TempDir;

const HIDDEN_PREFIX: &str = ".husk-snapshot-";

/// The files of a snapshot that is not yet in its place. Dropping it removes them.
pub struct Draft {
    target: PathBuf,
    parent: PathBuf,
    /// Each with the name that it is to have, and whether it has that already.
    files: Vec<(String, File, bool)>,
    next_number: usize,
    /// The open folder is locked, which tells other saves that it is in use.
    hidden: Option<(TempDir, File)>,
}

impl Draft {
    /// Begins a snapshot that is to take the place of the folder `target`, an absolute path.
    pub fn new(target: &Path) -> io::Result<Self> {
        let parent = target.parent().unwrap_or(target);
        fs::create_dir_all(parent)?;
        remove_abandoned(parent)?;
        Ok(Self {
            target: target.into(),
            parent: parent.into(),
            files: Vec::new(),
            next_number: 0,
            hidden: None,
        })
    }

    /// Adds an empty file.
    pub fn create(&mut self, name: &str) -> io::Result<File> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let (file, is_named) = match rustix::fs::open(&self.parent, flags, Mode::from(0o666)) {
            Ok(unnamed) => (File::from(unnamed), false),
            Err(_) => (File::create_new(self.hidden_folder()?.join(name))?, true),
        };
        self.files.push((name.into(), file.try_clone()?, is_named));
        Ok(file)
    }

    /// Adds an empty file under the next free name of `file-0`, `file-1` and so on.
    pub fn create_numbered(&mut self) -> io::Result<(String, File)> {
        let name = format!("file-{}", self.next_number);
        self.next_number += 1;
        self.create(&name).map(|file| (name, file))
    }

    /// Leaves a file out after all.
    pub fn remove(&mut self, name: &str) -> io::Result<()> {
        let removed = self.files.extract_if(.., |file| file.0 == name).next();
        match removed {
            Some((.., true)) => fs::remove_file(self.hidden_folder()?.join(name)),
            _ => Ok(()),
        }
    }

    /// Makes the files' contents durable.
    pub fn sync(&self) -> io::Result<()> {
        self.files
            .iter()
            .try_for_each(|(_, file, _)| file.sync_all())
    }

    /// Puts the folder in its place, in one step. Call `sync` first.
    pub fn commit(mut self) -> io::Result<()> {
        let folder = self.hidden_folder()?;
        for (name, file, _) in self.files.iter().filter(|(.., is_named)| !is_named) {
            let unnamed = format!("/proc/self/fd/{}", file.as_raw_fd());
            let follow = AtFlags::SYMLINK_FOLLOW;
            rustix::fs::linkat(CWD, unnamed, CWD, folder.join(name), follow)?;
        }
        // The files' link counts have changed.
        self.sync()?;
        File::open(&folder)?.sync_all()?;
        if self.target.exists() {
            // The old snapshot becomes the hidden folder, and is removed with it. Its clones keep
            // running, since they have its files open.
            rustix::fs::renameat_with(CWD, &folder, CWD, &self.target, RenameFlags::EXCHANGE)?;
        } else {
            fs::rename(&folder, &self.target)?;
        }
        File::open(&self.parent)?.sync_all()
    }

    fn hidden_folder(&mut self) -> io::Result<PathBuf> {
        if let Some((folder, _)) = &self.hidden {
            return Ok(folder.path().into());
        }
        let _parent_lock = lock_folder(&self.parent)?;
        // The guest's memory holds its secrets.
        let folder = tempfile::Builder::new()
            .prefix(HIDDEN_PREFIX)
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(&self.parent)?;
        let (path, lock) = (folder.path().to_owned(), lock_folder(folder.path())?);
        self.hidden = Some((folder, lock));
        Ok(path)
    }
}

/// Removes the hidden folders in `parent` that no save has locked.
fn remove_abandoned(parent: &Path) -> io::Result<()> {
    // Held so that no folder is seen between its making and its locking.
    let _parent_lock = lock_folder(parent)?;
    for entry in fs::read_dir(parent)? {
        let entry = entry?;
        let is_hidden = entry
            .file_name()
            .to_string_lossy()
            .starts_with(HIDDEN_PREFIX)
            && entry.file_type()?.is_dir();
        if is_hidden && File::open(entry.path()).is_ok_and(|folder| folder.try_lock().is_ok()) {
            // Another user's folder is not ours to remove, and no reason to fail.
            let _ = fs::remove_dir_all(entry.path());
        }
    }
    Ok(())
}

/// Where folders cannot be locked this does nothing, and `remove_abandoned` removes nothing.
fn lock_folder(path: &Path) -> io::Result<File> {
    let folder = File::open(path)?;
    let _ = folder.lock();
    Ok(folder)
}

#[test]
fn a_hidden_folder_is_removed_only_once_its_save_has_gone() {
    let parent = tempfile::tempdir().unwrap();
    let mut live = Draft::new(&parent.path().join("a")).unwrap();
    let in_use = live.hidden_folder().unwrap();
    let abandoned = parent.path().join(format!("{HIDDEN_PREFIX}crashed"));
    fs::create_dir(&abandoned).unwrap();
    fs::write(abandoned.join("memory"), "secrets").unwrap();
    Draft::new(&parent.path().join("b")).unwrap();
    assert_eq!([in_use.exists(), abandoned.exists()], [true, false]);
}

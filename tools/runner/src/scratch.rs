//! Files that last only as long as the VM, such as its ephemeral overlays.
//!
//! They have no name, so that they go however the VM ends. In a pod they do have one: the kubelet
//! measures ephemeral storage by walking folders, and would not see a guest fill the node's disk.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags};
use tempfile::NamedTempFile;

const PREFIX: &str = "husk-scratch-";

/// Makes scratch files. Those with a name are removed when the last clone is dropped.
#[derive(Clone)]
pub struct Scratch {
    /// The first that can be written is used.
    folders: Vec<PathBuf>,
    /// `None` outside a pod.
    named: Option<Arc<Mutex<Vec<NamedTempFile>>>>,
}

impl Scratch {
    /// `last_resort` takes the files where nothing else can be written.
    pub fn new(folder: Option<PathBuf>, fallback: &Path, in_pod: bool) -> Self {
        let usual = || std::env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from);
        let folders = folder.map_or_else(|| vec![usual(), fallback.into()], |given| vec![given]);
        if in_pod {
            folders.iter().for_each(|folder| remove_abandoned(folder));
        }
        Self {
            folders,
            named: in_pod.then(Arc::default),
        }
    }

    pub fn file(&self) -> Result<File> {
        let mut made = Err(ErrorKind::NotFound.into());
        for folder in &self.folders {
            made = made.or_else(|_| self.file_in(folder));
        }
        let folder = self.folders[0].display();
        made.with_context(|| {
            format!("cannot make a file in {folder}; name another folder with --scratch-dir")
        })
    }

    /// Removes the names of all the files, which a thread that never ends may keep from being
    /// dropped.
    pub fn remove_all(&self) {
        if let Some(named) = &self.named {
            named.lock().unwrap().clear();
        }
    }

    /// Removes the name of `file`, if it is a scratch file that has one.
    pub fn remove(&self, file: &File) {
        let inode = |file: &File| file.metadata().map(|found| (found.dev(), found.ino())).ok();
        if let (Some(named), Some(removed)) = (&self.named, inode(file)) {
            let mut named = named.lock().unwrap();
            named.retain(|other| inode(other.as_file()) != Some(removed));
        }
    }

    fn file_in(&self, folder: &Path) -> io::Result<File> {
        let Some(named) = &self.named else {
            return tempfile::tempfile_in(folder);
        };
        loop {
            // The lock says that the file is in use. The kernel drops it when this process ends.
            let locked = NamedTempFile::with_prefix_in(PREFIX, folder)?;
            locked.as_file().lock()?;
            match locked.reopen() {
                // Another `husk run` took it for abandoned before it was locked.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                file => {
                    named.lock().unwrap().push(locked);
                    return file;
                }
            }
        }
    }
}

/// A volume outlives a container that is killed, and holds its files when the container restarts.
fn remove_abandoned(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        if entry
            .file_name()
            .as_encoded_bytes()
            .starts_with(PREFIX.as_bytes())
            && let Ok(file) = rustix::fs::open(entry.path(), flags, Mode::empty()).map(File::from)
            && file.try_lock().is_ok()
        {
            // What cannot be removed is someone else's.
            let _ = fs::remove_file(entry.path());
        }
    }
}

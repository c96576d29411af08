//! The files that `husk run` opens with its own permissions, and lends to the VMM.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use client::Client;
use rustix::fs::{Mode, OFlags};

use crate::inventory::FileInfo;
use crate::scratch::Scratch;
use crate::snapshot::{self, FileStamp};

/// One open file, and the name under which it is lent.
struct PassedFd {
    /// What the VMM's configuration and its error messages call the file.
    name: String,
    file: File,
    /// What the VMM is lent in its place. A snapshot still refers to `file`.
    substitute: Option<File>,
}

/// The open files that are to be lent to the VMM, each under a name of its own.
///
/// The jailed VMM can open nothing itself. Its configuration holds these names in place of paths.
pub struct PassedFds {
    files: Vec<PassedFd>,
    /// Names that were lent earlier.
    taken: Vec<String>,
    scratch: Scratch,
}

impl PassedFds {
    pub fn new(scratch: Scratch) -> Self {
        Self {
            files: Vec::new(),
            taken: Vec::new(),
            scratch,
        }
    }

    /// For a VMM that has been lent files under these names already.
    pub fn avoiding(self, taken: Vec<String>) -> Self {
        Self { taken, ..self }
    }

    /// Adds a file, and gives the name by which the VMM will know it: `name`, made unique.
    pub fn add(&mut self, name: impl Into<String>, file: File) -> String {
        let mut name = name.into();
        while self.taken.contains(&name) || self.get(&name).is_some() {
            name += " (again)";
        }
        self.files.push(PassedFd {
            name: name.clone(),
            file,
            substitute: None,
        });
        name
    }

    /// Adds the file at `path`, opened for reading, and gives its name.
    pub fn open(&mut self, path: &Path) -> Result<String> {
        Ok(self.add(path.to_string_lossy(), open(path, OFlags::RDONLY)?))
    }

    /// Has the VMM read `substitute` in place of the file `name`.
    pub fn substitute(&mut self, name: &str, substitute: File) {
        if let Some(passed) = self.files.iter_mut().find(|passed| passed.name == name) {
            passed.substitute = Some(substitute);
        }
    }

    pub fn get(&self, name: &str) -> Option<&File> {
        Some(&self.files.iter().find(|passed| passed.name == name)?.file)
    }

    /// Opens every file a second time, for the inventory. File locks belong to an open file
    /// description, so the new ones do not keep the VMM's locks alive.
    pub fn reopen(&self) -> Result<Vec<(FileInfo, File)>> {
        let reopen = |PassedFd { name, file, .. }: &PassedFd| {
            let link = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
            let is_only_read = rustix::fs::fcntl_getfl(file)? & OFlags::RWMODE == OFlags::RDONLY;
            // A later snapshot may only refer to a file that will stay. The files of the snapshot
            // that a clone came from may be replaced at any time, so they get no origin.
            let path = link
                .canonicalize()
                .ok()
                .filter(|path| is_only_read && !snapshot::contains_file(path));
            let origin = path.zip(Some(FileStamp::of(file)?));
            Ok((
                FileInfo {
                    name: name.clone(),
                    origin,
                },
                File::open(link)?,
            ))
        };
        self.files.iter().map(reopen).collect()
    }

    /// Makes a file that lasts only as long as the VM. It is not added.
    pub fn scratch_file(&self) -> Result<File> {
        self.scratch.file()
    }

    /// Lends the files, and closes them here: the VMM's locks would last as long as any duplicate.
    pub fn lend_to_vmm(self, api: &Client) -> Result<()> {
        for passed in &self.files {
            let file = passed.substitute.as_ref().unwrap_or(&passed.file);
            api.lend(&passed.name, &[file.as_fd()])?;
        }
        Ok(())
    }
}

/// Opens a regular file or a block device.
pub fn open(path: &Path, access: OFlags) -> Result<File> {
    // Without NONBLOCK, a FIFO given by mistake would block until it had a writer.
    let opened = rustix::fs::open(
        path,
        access | OFlags::CLOEXEC | OFlags::NONBLOCK,
        Mode::empty(),
    );
    let purpose = if access == OFlags::RDWR {
        "write to"
    } else {
        "read"
    };
    let file = File::from(opened.with_context(|| format!("cannot {purpose} {}", path.display()))?);
    let kind = file.metadata()?.file_type();
    ensure!(
        kind.is_file() || kind.is_block_device(),
        "{} is neither a file nor a block device",
        path.display()
    );
    rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
    Ok(file)
}

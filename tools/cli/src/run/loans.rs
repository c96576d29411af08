//! The files that `husk run` opens with its own permissions, and lends to the VMM.

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags};

use crate::api::Api;
use crate::snapshot::inventory::Item;
use crate::snapshot::{self, Stamp};

struct Loan {
    /// What the VMM's configuration and its error messages call the file.
    name: String,
    file: File,
}

pub struct Loans {
    files: Vec<Loan>,
    scratch_folders: Vec<PathBuf>,
}

impl Loans {
    /// `last_resort` takes the scratch files where nothing else can be written, as in a pod.
    pub fn new(scratch_folder: Option<PathBuf>, last_resort: &Path) -> Self {
        let usual = || std::env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from);
        let scratch_folders =
            scratch_folder.map_or_else(|| vec![usual(), last_resort.into()], |given| vec![given]);
        Self {
            files: Vec::new(),
            scratch_folders,
        }
    }

    /// Gives the name by which the VMM will know the file.
    pub fn add(&mut self, name: impl Into<String>, file: File) -> String {
        let mut name = name.into();
        while self.files.iter().any(|loan| loan.name == name) {
            name += " (again)";
        }
        self.files.push(Loan {
            name: name.clone(),
            file,
        });
        name
    }

    pub fn open(&mut self, path: &Path) -> Result<String> {
        Ok(self.add(path.to_string_lossy(), open(path, OFlags::RDONLY)?))
    }

    pub fn get(&self, name: &str) -> Option<&File> {
        Some(&self.files.iter().find(|loan| loan.name == name)?.file)
    }

    /// Opens every file again, for snapshots. These descriptors share no lock with the VMM's.
    pub fn reopen(&self) -> Result<Vec<(Item, File)>> {
        let reopen = |Loan { name, file }: &Loan| {
            let link = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
            let is_only_read = rustix::fs::fcntl_getfl(file)? & OFlags::RWMODE == OFlags::RDONLY;
            // The snapshot that a clone came from may be replaced at any time.
            let path = link
                .canonicalize()
                .ok()
                .filter(|path| is_only_read && !snapshot::holds(path));
            let origin = path.zip(Some(Stamp::of(file)?));
            Ok((
                Item {
                    name: name.clone(),
                    origin,
                },
                File::open(link)?,
            ))
        };
        self.files.iter().map(reopen).collect()
    }

    /// A file without a name, so that it goes with the VM however that ends.
    pub fn scratch_file(&self) -> Result<File> {
        let mut made = Err(ErrorKind::NotFound.into());
        for folder in &self.scratch_folders {
            made = made.or_else(|_| tempfile::tempfile_in(folder));
        }
        let folder = self.scratch_folders[0].display();
        made.with_context(|| {
            format!("cannot make a file in {folder}; name another folder with --scratch-dir")
        })
    }

    /// Closes our copies too, since the VMM's locks last as long as any copy does.
    pub fn hand_over(self, api: &Api) -> Result<()> {
        self.files
            .iter()
            .try_for_each(|loan| api.lend(&loan.name, loan.file.as_fd()))
    }
}

/// Opens a regular file or a block device.
pub fn open(path: &Path, access: OFlags) -> Result<File> {
    // Opening a FIFO would wait.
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

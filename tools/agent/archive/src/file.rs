//! Opening and replacing single files.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::OFlags;
use rustix::io::Errno;
use tempfile::TempPath;

/// The payload of one frame of the agent's protocol.
const BUFFER_LEN: usize = 64 << 10;

/// Opens anything but a folder, without waiting for the other end of a FIFO, which may never come.
pub fn open_file(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let flags = OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = options.custom_flags(flags.bits() as i32).open(path)?;
    rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
    if file.metadata()?.is_dir() {
        return Err(Errno::ISDIR.into());
    }
    Ok(file)
}

/// Like [`io::copy`], with fewer and larger writes.
pub fn copy(source: impl Read, target: &mut impl Write) -> io::Result<u64> {
    io::copy(&mut BufReader::with_capacity(BUFFER_LEN, source), target)
}

/// Adds the path to an error.
pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{path:?}: {error}"))
}

/// A file that is written under a temporary name, and takes its place on [`commit`](Self::commit).
///
/// If it replaces a file, it gets that file's owner and permissions.
pub struct PendingFile {
    file: File,
    path: PathBuf,
    /// `None` for a file that can only be written in place.
    temporary: Option<TempPath>,
    is_replacement: bool,
}

impl PendingFile {
    /// Writes as `cp` would: through a link, and into a device.
    pub fn following_links(path: &Path, mode: u32) -> io::Result<Self> {
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let Ok(existing) = fs::metadata(&path) else {
            return Self::beside(&path, None, mode);
        };
        if existing.is_file() {
            match Self::beside(&path, Some(existing), mode).map_err(|error| (error.kind(), error)) {
                // The folders of /proc and /sys take no new files.
                Err((ErrorKind::NotFound | ErrorKind::PermissionDenied, _)) => {}
                pending => return pending.map_err(|(_, error)| error),
            }
        }
        Ok(Self {
            file: open_file(&path, File::options().write(true).truncate(true))?,
            path,
            temporary: None,
            is_replacement: true,
        })
    }

    /// Replaces whatever has the name, be it a link or a device.
    pub fn replacing_links(path: &Path, mode: u32) -> io::Result<Self> {
        let existing = fs::symlink_metadata(path).ok().filter(Metadata::is_file);
        Self::beside(path, existing, mode)
    }

    fn beside(path: &Path, existing: Option<Metadata>, mode: u32) -> io::Result<Self> {
        let create = |path: &Path| {
            File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(path)
        };
        let (file, temporary) = tempfile::Builder::new()
            .prefix(".husk-")
            .make_in(path.parent().unwrap_or(path), create)?
            .into_parts();
        // FAT has neither owners nor modes. If these calls fail, the file stays private.
        if let Some(old) = &existing {
            let _ = fchown(&file, Some(old.uid()), Some(old.gid()));
        }
        let mode = existing.as_ref().map_or(mode, Metadata::mode);
        let _ = file.set_permissions(Permissions::from_mode(mode & 0o7777));
        Ok(Self {
            file,
            path: path.into(),
            temporary: Some(temporary),
            is_replacement: existing.is_some(),
        })
    }

    /// Call it after the last write. A file that is written in place keeps the present time.
    pub fn set_modified(&self, time: SystemTime) {
        if self.temporary.is_some() {
            // The contents matter more than a time that the file system cannot store.
            let _ = self.file.set_modified(time);
        }
    }

    /// Makes the contents durable.
    pub fn sync(&self) -> io::Result<()> {
        match self.temporary {
            Some(_) => self.file.sync_all(),
            None => Ok(()),
        }
    }

    /// Gives the file its name.
    pub fn commit(mut self) -> io::Result<()> {
        // Otherwise a power cut could lose both the old contents and the new.
        if self.is_replacement {
            self.sync()?;
        }
        let Some(temporary) = self.temporary.take() else {
            return Ok(());
        };
        match temporary.persist(&self.path) {
            // The file is a mount point.
            Err(failure) if failure.error.kind() == ErrorKind::ResourceBusy => {
                fs::copy(&failure.path, &self.path).map(drop)
            }
            renamed => renamed.map_err(|failure| failure.error),
        }
    }
}

impl Write for PendingFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

//! Whole files as frames, without the cost of base64 and of a round trip for each piece.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use protocol::command::{Download, Empty, FileFacts, Upload};
use protocol::frame::{self, Frame};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::Stream;
use crate::connection::Connection;
use crate::error::{Context, Result};

const PERMISSION_BITS: u32 = 0o7777;

/// Does not wait for the other end of a FIFO, which may never come.
fn open(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let file = options
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)?;
    rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
    if file.metadata()?.is_dir() {
        Err(Errno::ISDIR.into())
    } else {
        Ok(file)
    }
}

pub fn download(Download { path }: Download) -> Result<(FileFacts, Stream)> {
    let action = format!("read {path:?}");
    let file = open(path.as_ref(), File::options().read(true)).cannot(&action)?;
    let mode = file.metadata().cannot(&action)?.mode() & PERMISSION_BITS;
    let stream: Stream = Box::new(move |_, connection| {
        loop {
            match frame::read_payload(&file).cannot(&action) {
                Ok(Some(bytes)) => connection.writer.send(Frame::Output(bytes))?,
                Ok(None) => return finish(connection, Ok(())),
                Err(error) => return finish(connection, Err(error)),
            }
        }
    });
    Ok((FileFacts { mode }, stream))
}

pub fn upload(Upload { path, mode }: Upload) -> Result<(Empty, Stream)> {
    let action = format!("write {path:?}");
    let mut target = Target::create(path.as_ref(), mode).cannot(&action)?;
    let stream: Stream = Box::new(move |_, connection| {
        let written = loop {
            match Frame::read_from(&mut connection.reader)? {
                Frame::Input(bytes) => match target.file.write_all(&bytes) {
                    Ok(()) => {}
                    Err(error) => break Err(error),
                },
                Frame::EndOfInput => break target.commit(),
                _ => return Err(ErrorKind::InvalidData.into()),
            }
        };
        drop(target);
        finish(connection, written.cannot(&action))
    });
    Ok((Empty {}, stream))
}

/// Sends the verdict, and lets the host close first so that it is sure to get it.
fn finish(connection: &mut Connection, outcome: Result<()>) -> io::Result<()> {
    let verdict = outcome.map_or_else(|error| Frame::Failed(error.to_string()), |()| Frame::Done);
    connection.writer.send(verdict)?;
    io::copy(&mut connection.reader, &mut io::sink()).map(drop)
}

/// A file being written: under a temporary name, wherever that can be done.
struct Target {
    file: File,
    path: PathBuf,
    temporary: Option<PathBuf>,
}

impl Target {
    fn create(path: &Path, mode: Option<u32>) -> io::Result<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let in_place = |path: PathBuf| {
            let file = open(&path, File::options().write(true).truncate(true))?;
            Ok(Self {
                file,
                path,
                temporary: None,
            })
        };
        let existing = fs::metadata(&path).ok();
        if existing
            .as_ref()
            .is_some_and(|existing| !existing.is_file())
        {
            return in_place(path);
        }
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        let temporary = path.with_file_name(format!(".husk-{}-{serial}", super::clock::now()));
        let file = match File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&temporary)
        {
            // The folders of /proc and /sys take no new files.
            Err(error)
                if existing.is_some()
                    && matches!(
                        error.kind(),
                        ErrorKind::NotFound | ErrorKind::PermissionDenied
                    ) =>
            {
                return in_place(path);
            }
            file => file?,
        };
        let target = Self {
            file,
            path,
            temporary: Some(temporary),
        };
        // FAT has neither owners nor modes. If these fail, the file stays private.
        let _ = existing
            .as_ref()
            .map(|old| fchown(&target.file, Some(old.uid()), Some(old.gid())));
        let mode = existing.map(|old| old.mode()).or(mode).unwrap_or(0o644);
        let _ = target
            .file
            .set_permissions(Permissions::from_mode(mode & PERMISSION_BITS));
        Ok(target)
    }

    fn commit(&mut self) -> io::Result<()> {
        let Some(temporary) = &self.temporary else {
            return Ok(());
        };
        self.file.sync_all()?;
        match fs::rename(temporary, &self.path) {
            // The file is a mount point.
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                fs::copy(temporary, &self.path).map(drop)
            }
            renamed => renamed,
        }
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        // After a rename there is nothing to remove.
        let _ = self.temporary.as_ref().map(fs::remove_file);
    }
}

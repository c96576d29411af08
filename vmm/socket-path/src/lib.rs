//! Unix sockets at paths of any length.
//!
//! A socket's address holds 107 bytes of path. A longer path is opened first, and then named by its
//! descriptor under `/proc/self/fd`. So that needs `/proc`, which a jail does not have.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

const MAX_LEN: usize = 107;

/// Listens at `path`, which must not exist.
pub fn bind(path: &Path) -> io::Result<UnixListener> {
    let short = ShortPath::through_folder(path, 0)?;
    if fits(short.as_path(), 0) {
        return UnixListener::bind(short.as_path());
    }
    // The name alone is too long, but a socket keeps working when it is renamed.
    if path.symlink_metadata().is_ok() {
        return Err(ErrorKind::AddrInUse.into());
    }
    let temporary = short
        .as_path()
        .with_file_name(format!(".husk-{}.sock", std::process::id()));
    let listener = UnixListener::bind(&temporary)?;
    fs::rename(&temporary, short.as_path()).inspect_err(|_| drop(fs::remove_file(&temporary)))?;
    Ok(listener)
}

/// Connects to the socket at `path`.
pub fn connect(path: &Path) -> io::Result<UnixStream> {
    UnixStream::connect(ShortPath::to_socket(path)?.as_path())
}

/// A path that stands for a longer one, for as long as this value lives.
pub struct ShortPath {
    path: PathBuf,
    _opened: Option<OwnedFd>,
}

impl ShortPath {
    /// For a socket that exists.
    pub fn to_socket(path: &Path) -> io::Result<Self> {
        if fits(path, 0) {
            return Ok(Self::unchanged(path));
        }
        Self::open(path)
    }

    /// For a socket that may not exist yet, and whose name may get `suffix_len` more bytes.
    /// Only the folder is shortened, so a very long name still does not fit.
    pub fn through_folder(path: &Path, suffix_len: usize) -> io::Result<Self> {
        match (path.parent(), path.file_name()) {
            (Some(folder), Some(name)) if !fits(path, suffix_len) => {
                let mut short = Self::open(&Path::new(".").join(folder))?;
                short.path.push(name);
                Ok(short)
            }
            _ => Ok(Self::unchanged(path)),
        }
    }

    /// `path` itself, for a caller that has no use for a shorter one.
    pub fn unchanged(path: &Path) -> Self {
        Self {
            path: path.into(),
            _opened: None,
        }
    }

    pub fn as_path(&self) -> &Path {
        &self.path
    }

    fn open(path: &Path) -> io::Result<Self> {
        let opened = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let path = PathBuf::from(format!("/proc/self/fd/{}", opened.as_raw_fd()));
        if !path.exists() {
            let message =
                format!("a socket's path can be over {MAX_LEN} bytes only where /proc is mounted");
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(Self {
            path,
            _opened: Some(opened),
        })
    }
}

fn fits(path: &Path, suffix_len: usize) -> bool {
    path.as_os_str().len() + suffix_len <= MAX_LEN
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_folder_and_a_long_name_both_work() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("f".repeat(200));
        fs::create_dir(&folder).unwrap();
        for path in [
            root.path().join("short"),
            folder.join("short"),
            folder.join("n".repeat(200)),
        ] {
            assert_eq!(connect(&path).unwrap_err().kind(), ErrorKind::NotFound);
            let listener = bind(&path).unwrap();
            assert_eq!(bind(&path).unwrap_err().kind(), ErrorKind::AddrInUse);
            connect(&path).unwrap();
            listener.accept().unwrap();
        }
        assert_eq!(fs::read_dir(folder).unwrap().count(), 2);
    }
}

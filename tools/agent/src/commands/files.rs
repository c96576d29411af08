//! The `guest-file-*` commands.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex};

use protocol::Base64;
use protocol::command::{Empty, FileData, FileOpen, FilePosition, FileRead};
use protocol::command::{FileSeek, FileWrite, FileWritten};

use crate::error::{Context, Error, Result};

const DEFAULT_READ: usize = 4 << 10;
const MAX_READ: usize = 48 << 20;
/// Leaves the agent descriptors for connections when a client leaks its handles.
const MAX_OPEN: usize = 512;

/// The files that `guest-file-open` has opened, by handle.
#[derive(Default)]
pub struct OpenFiles {
    open: Mutex<HashMap<i64, Arc<File>>>,
    last: AtomicI64,
}

impl OpenFiles {
    pub fn open(&self, FileOpen { path, mode }: FileOpen) -> Result<i64> {
        if self.open.lock().unwrap().len() >= MAX_OPEN {
            return Err(Error::new(format!("{MAX_OPEN} files are open already")));
        }
        let mode = mode.as_deref().unwrap_or("r");
        let mut options = OpenOptions::new();
        match mode.replacen('b', "", 1).as_str() {
            "r" => options.read(true),
            "r+" => options.read(true).write(true),
            "w" | "w+" => options
                .read(mode.contains('+'))
                .write(true)
                .create(true)
                .truncate(true),
            "a" | "a+" => options.read(mode.contains('+')).append(true).create(true),
            _ => return Err(Error::new(format!("{mode:?} is not a mode of fopen"))),
        };
        // A FIFO or a device must not hold the command up.
        options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
        let file = options.open(&path).context(format!("open {path:?}"))?;
        let handle = self.last.fetch_add(1, Ordering::Relaxed) + 1;
        self.open.lock().unwrap().insert(handle, Arc::new(file));
        Ok(handle)
    }

    fn get(&self, handle: i64) -> Result<Arc<File>> {
        let file = self.open.lock().unwrap().get(&handle).cloned();
        file.ok_or_else(|| Error::new(format!("no open file has the handle {handle}")))
    }

    pub fn close(&self, handle: i64) -> Result<Empty> {
        self.get(handle)?;
        self.open.lock().unwrap().remove(&handle);
        Ok(Empty {})
    }

    pub fn read(&self, FileRead { handle, count }: FileRead) -> Result<FileData> {
        let wanted = count.unwrap_or(DEFAULT_READ);
        if wanted > MAX_READ {
            return Err(Error::new(format!("a read takes at most {MAX_READ} bytes")));
        }
        let mut bytes = Vec::new();
        let eof = match (&*self.get(handle)?)
            .take(wanted as u64)
            .read_to_end(&mut bytes)
        {
            Err(error) if error.kind() == ErrorKind::WouldBlock => false,
            result => result.context("read the file")? < wanted,
        };
        Ok(FileData {
            count: bytes.len(),
            buf_b64: Base64(bytes),
            eof,
        })
    }

    pub fn write(
        &self,
        FileWrite {
            handle,
            buf_b64,
            count,
        }: FileWrite,
    ) -> Result<FileWritten> {
        let count = count.unwrap_or(buf_b64.0.len());
        let bytes = buf_b64
            .0
            .get(..count)
            .ok_or_else(|| Error::new("count is over the data's size"))?;
        (&*self.get(handle)?)
            .write_all(bytes)
            .context("write the file")?;
        Ok(FileWritten { count, eof: false })
    }

    pub fn seek(
        &self,
        FileSeek {
            handle,
            offset,
            whence,
        }: FileSeek,
    ) -> Result<FilePosition> {
        let target = match (whence.as_i64(), whence.as_str()) {
            // The kernel reads the offset as signed, and refuses a negative one.
            (Some(0), _) | (_, Some("set")) => SeekFrom::Start(offset as u64),
            (Some(1), _) | (_, Some("cur")) => SeekFrom::Current(offset),
            (Some(2), _) | (_, Some("end")) => SeekFrom::End(offset),
            _ => {
                return Err(Error::new(format!(
                    "whence is {whence}, not set, cur or end"
                )));
            }
        };
        let position = (&*self.get(handle)?)
            .seek(target)
            .context("seek in the file")?;
        Ok(FilePosition {
            position,
            eof: false,
        })
    }

    /// Writes are not buffered, so the kernel has them already.
    pub fn flush(&self, handle: i64) -> Result<Empty> {
        self.get(handle).map(|_| Empty {})
    }
}

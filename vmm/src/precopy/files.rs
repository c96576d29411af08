//! Copies of image files, which are brought up to date piece by piece.

use std::fs::File;
use std::io;

use devices::disk::{Disk, HostFile};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Result, ensure};

/// One step in making a copy the same as its original.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileChange {
    Length(u64),
    /// The bytes come with it.
    Write {
        offset: u64,
        len: u32,
    },
    Zero {
        offset: u64,
        len: u32,
    },
}

/// The files that are being filled, in the order in which they were added.
#[derive(Default)]
pub struct FileCopies(Vec<Copy>);

struct Copy {
    name: String,
    file: HostFile,
    len: u64,
    needs_sync: bool,
}

impl FileCopies {
    /// Adds a file, and empties it.
    pub fn add(&mut self, name: &str, file: File) -> Result<()> {
        ensure!(
            file.metadata()?.is_file(),
            "{name:?} cannot take a copy: it is not a regular file"
        );
        file.set_len(0).context(name)?;
        self.0.push(Copy {
            name: name.into(),
            file: HostFile::new(file, true, false)?,
            len: 0,
            needs_sync: true,
        });
        Ok(())
    }

    pub fn apply(&mut self, index: usize, change: FileChange, data: &mut [u8]) -> Result<()> {
        let copy = self
            .0
            .get_mut(index)
            .context("no such file is being copied")?;
        let applied = copy.apply(change, data);
        applied.context(format_args!("cannot write {:?}", copy.name))
    }

    /// Makes every change so far durable.
    pub fn sync(&mut self) -> Result<()> {
        for copy in self.0.iter_mut().filter(|copy| copy.needs_sync) {
            let flushed = copy.file.flush();
            flushed.context(format_args!("cannot write {:?}", copy.name))?;
            copy.needs_sync = false;
        }
        Ok(())
    }
}

impl Copy {
    fn apply(&mut self, change: FileChange, data: &mut [u8]) -> io::Result<()> {
        self.needs_sync = true;
        match change {
            FileChange::Length(len) => self.file.file().set_len(len).map(|()| self.len = len),
            FileChange::Write { offset, len } | FileChange::Zero { offset, len }
                if offset.saturating_add(len.into()) > self.len =>
            {
                Err(io::Error::other("a piece lies beyond its end"))
            }
            FileChange::Write { offset, .. } => self.file.write(offset, &data.into()),
            FileChange::Zero { offset, len } => self.file.write_zeroes(offset, len.into(), true),
        }
    }
}

//! Replaces files so that a crash or a full disk leaves the old ones whole.
//!
//! The old file is never written, which also spares a VM that has it mapped as its memory.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::SeekFrom;
use rustix::io::Errno;

use crate::error::{Context, Result, ensure};
use crate::host::{Access, Host};

pub struct Replacement {
    pub file: File,
    target: String,
    /// A lent descriptor has no name to replace, and is written in place.
    draft: Option<String>,
}

impl Replacement {
    /// The new file starts out empty, or with `keep` as a copy of the old.
    pub fn begin(host: &Host, target: &str, keep: bool) -> Result<Self> {
        if host.is_lent(target) {
            let file = host.open(target, Access::ReadWrite)?;
            if !keep {
                file.set_len(0)
                    .context(format_args!("cannot empty {target:?}"))?;
            }
            return Ok(Self {
                file,
                target: target.into(),
                draft: None,
            });
        }
        let old = match fs::metadata(target) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            found => Some(found.context(format_args!("cannot replace {target:?}"))?),
        };
        ensure!(
            old.as_ref().is_none_or(|old| old.is_file()),
            "{target:?} is not a regular file"
        );

        let draft = format!("{target}.partial");
        let _ = fs::remove_file(&draft);
        let file = File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&draft);
        let file = file.context(format_args!("cannot create {draft:?}"))?;
        let replacement = Self {
            file,
            target: target.into(),
            draft: Some(draft),
        };
        if let Some(old) = old {
            replacement.file.set_permissions(old.permissions())?;
            if keep {
                copy_sparse(
                    &host.open(target, Access::Read)?,
                    &replacement.file,
                    old.len(),
                )
                .context(format_args!("cannot copy {target:?}"))?;
            }
        }
        Ok(replacement)
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        self.draft
            .iter()
            .for_each(|draft| drop(fs::remove_file(draft)));
    }
}

/// All files are durable before the first takes its place.
pub fn commit(mut files: [Replacement; 2]) -> Result<()> {
    for Replacement { file, target, .. } in &files {
        file.sync_all()
            .context(format_args!("cannot write {target:?}"))?;
    }
    let mut folders = Vec::new();
    for Replacement { target, draft, .. } in &mut files {
        if let Some(name) = draft {
            fs::rename(name, &target).context(format_args!("cannot replace {target:?}"))?;
            *draft = None;
            folders.push(Path::new(".").join(target).with_file_name("."));
        }
    }
    folders
        .iter()
        .try_for_each(|folder| File::open(folder)?.sync_all())
        .context("cannot sync the snapshot's folder")
}

fn copy_sparse(from: &File, to: &File, len: u64) -> io::Result<()> {
    to.set_len(len)?;
    let (mut position, mut buffer) = (0, vec![0; 256 << 10]);
    loop {
        position = match rustix::fs::seek(from, SeekFrom::Data(position)) {
            Err(Errno::NXIO) => return Ok(()),
            found => found?,
        };
        let end = rustix::fs::seek(from, SeekFrom::Hole(position))?;
        while position < end {
            let (mut source, mut sink, left) = (position, position, (end - position) as usize);
            // This shares the blocks where the file system can.
            position += match rustix::fs::copy_file_range(
                from,
                Some(&mut source),
                to,
                Some(&mut sink),
                left,
            ) {
                Ok(copied @ 1..) => copied,
                _ => {
                    let chunk = &mut buffer[..left.min(256 << 10)];
                    from.read_exact_at(chunk, position)?;
                    to.write_all_at(chunk, position)?;
                    chunk.len()
                }
            } as u64;
        }
    }
}

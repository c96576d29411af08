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

fn draft_of(path: &str) -> String {
    format!("{path}.partial")
}

fn previous_of(path: &str) -> String {
    format!("{path}.previous")
}

pub struct Replacement {
    pub file: File,
    target: String,
    /// Otherwise the target itself is written.
    is_draft: bool,
}

impl Replacement {
    /// The new file starts out empty, or with `keep` as a copy of the old.
    pub fn begin(host: &Host, target: &str, keep: bool) -> Result<Self> {
        let old = match fs::metadata(target) {
            _ if host.is_lent(target) => Some(host.open(target, Access::ReadWrite)?.metadata()?),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            found => Some(found.context(format_args!("cannot replace {target:?}"))?),
        };
        ensure!(
            old.as_ref().is_none_or(|old| old.is_file()),
            "{target:?} is not a regular file"
        );
        // An empty file has nothing to lose, and may be a link or a mount that must stay one.
        let is_empty = old.as_ref().is_some_and(|old| old.len() == 0);
        if is_empty || host.is_lent(target) {
            ensure!(is_empty || keep, "the file lent as {target:?} is not empty");
            return Ok(Self {
                file: host.open(target, Access::ReadWrite)?,
                target: target.into(),
                is_draft: false,
            });
        }

        let draft = draft_of(target);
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
            is_draft: true,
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

    fn take_its_place(&self) -> io::Result<()> {
        if self.is_draft {
            fs::rename(draft_of(&self.target), &self.target)?;
            File::open(Path::new(".").join(&self.target).with_file_name("."))?.sync_all()?;
        }
        Ok(())
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        if self.is_draft {
            let _ = fs::remove_file(draft_of(&self.target));
        }
    }
}

/// Two files cannot be renamed at once. So the old memory stays, under another name, for as long as
/// the new state is still a draft.
pub fn commit(memory: Replacement, state: Replacement) -> Result<()> {
    for Replacement { file, target, .. } in [&memory, &state] {
        file.sync_all()
            .context(format_args!("cannot write {target:?}"))?;
    }
    if memory.is_draft && Path::new(&memory.target).exists() {
        fs::rename(&memory.target, previous_of(&memory.target))
            .context(format_args!("cannot replace {:?}", memory.target))?;
    }
    let replaced = memory
        .take_its_place()
        .and_then(|()| state.take_its_place());
    recover(&memory.target, &state.target)?;
    replaced.context("cannot put the snapshot's files in place")
}

/// The file that belongs with `state`: `memory`, unless a commit was cut short.
pub fn matching_memory(memory: &str, state: &str) -> String {
    let cut_short = [previous_of(memory), draft_of(state)]
        .iter()
        .all(|path| Path::new(path).exists());
    if cut_short {
        previous_of(memory)
    } else {
        memory.into()
    }
}

/// Undoes a commit that was cut short, or tidies up after one that was not.
pub fn recover(memory: &str, state: &str) -> Result<()> {
    let matching = matching_memory(memory, state);
    if matching != memory {
        fs::rename(&matching, memory).context(format_args!("cannot put {matching:?} back"))?;
    }
    let _ = fs::remove_file(previous_of(memory));
    Ok(())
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

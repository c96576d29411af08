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
use crate::host::{Access, HostResources};
use crate::progress::Progress;

/// The most that is copied between two chances to cancel.
const MAX_COPY_LEN: u64 = 64 << 20;

fn draft_of(path: &str) -> String {
    format!("{path}.partial")
}

fn previous_of(path: &str) -> String {
    format!("{path}.previous")
}

/// A file that is being written. Unless it is committed, dropping it gives its space back.
pub struct Replacement {
    pub file: File,
    pub target: String,
    /// Otherwise the target itself is written.
    is_draft: bool,
    /// The target is written in place, and held nothing before.
    truncate_on_drop: bool,
    /// The file whose contents a draft has to start with.
    old: Option<File>,
}

impl Replacement {
    /// The new file starts out empty, or with `keep` as the old, after `copy_old_contents`.
    pub fn begin(host: &HostResources, target: &str, keep: bool) -> Result<Self> {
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
                truncate_on_drop: is_empty,
                old: None,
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
        let mut replacement = Self {
            file,
            target: target.into(),
            is_draft: true,
            truncate_on_drop: false,
            old: None,
        };
        if let Some(old) = old {
            replacement.file.set_permissions(old.permissions())?;
            if keep {
                replacement.old = Some(host.open(target, Access::Read)?);
            }
        }
        Ok(replacement)
    }

    /// This is apart from `begin`, since it can take long.
    pub fn copy_old_contents(&self, progress: &Progress) -> Result<()> {
        let Some(old) = &self.old else {
            return Ok(());
        };
        copy_sparse(old, &self.file, progress)
            .context(format_args!("cannot copy {:?}", self.target))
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
        } else if self.truncate_on_drop {
            let _ = self.file.set_len(0);
        }
    }
}

/// Two files cannot be renamed at once. So the old memory stays, under another name, for as long as
/// the new state is still a draft.
pub fn commit(mut memory: Replacement, mut state: Replacement) -> Result<()> {
    for Replacement { file, target, .. } in [&memory, &state] {
        file.sync_all()
            .context(format_args!("cannot write {target:?}"))?;
    }
    (memory.truncate_on_drop, state.truncate_on_drop) = (false, false);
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

fn copy_sparse(from: &File, to: &File, progress: &Progress) -> io::Result<()> {
    to.set_len(from.metadata()?.len())?;
    let (mut position, mut buffer) = (0, vec![0; 256 << 10]);
    loop {
        position = match rustix::fs::seek(from, SeekFrom::Data(position)) {
            Err(Errno::NXIO) => return Ok(()),
            found => found?,
        };
        let end = rustix::fs::seek(from, SeekFrom::Hole(position))?;
        while position < end {
            progress.check_cancelled()?;
            let (mut source, mut sink) = (position, position);
            let left = (end - position).min(MAX_COPY_LEN) as usize;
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

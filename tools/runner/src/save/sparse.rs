//! Copies a disk without filling its holes.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use rustix::fs::{SeekFrom, ioctl_ficlone, seek};
use rustix::io::Errno;

const CHUNK_LEN: usize = 256 << 10;
/// A sync cannot be interrupted, so none is left more than this many bytes to write.
const SYNC_INTERVAL: u64 = 128 << 20;

/// Passes the progress of writing `target` on to `report`, and syncs it now and then.
pub fn syncing(
    target: &File,
    mut report: impl FnMut(u64, u64) -> Result<()>,
) -> impl FnMut(u64, u64) -> Result<()> {
    let mut synced = 0;
    move |done, total| {
        if done - synced >= SYNC_INTERVAL {
            target.sync_data()?;
            synced = done;
        }
        report(done, total)
    }
}

/// `report` is told how far the copy has got, and of how much. Its error ends the copy.
pub fn copy(
    source: &File,
    target: &File,
    mut report: impl FnMut(u64, u64) -> Result<()>,
) -> Result<()> {
    if ioctl_ficlone(target, source).is_ok() {
        return Ok(());
    }
    let size = seek(source, SeekFrom::End(0))?;
    target.set_len(size)?;
    let (mut buffer, zeroes, mut offset) = (vec![0; CHUNK_LEN], vec![0; CHUNK_LEN], 0);
    while offset < size {
        offset = match seek(source, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => break,
            // A block device cannot say where its data is.
            next => next.unwrap_or(offset),
        };
        let chunk = &mut buffer[..(size - offset).min(CHUNK_LEN as u64) as usize];
        source.read_exact_at(chunk, offset)?;
        if *chunk != zeroes[..chunk.len()] {
            target.write_all_at(chunk, offset)?;
        }
        offset += chunk.len() as u64;
        report(offset, size)?;
    }
    Ok(())
}

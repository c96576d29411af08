//! Copies a disk without filling its holes.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use rustix::fs::{SeekFrom, ioctl_ficlone, seek};
use rustix::io::Errno;

const PIECE: usize = 256 << 10;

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
    let (mut buffer, zeroes, mut offset) = (vec![0; PIECE], vec![0; PIECE], 0);
    while offset < size {
        offset = match seek(source, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => break,
            // A block device cannot say where its data is.
            next => next.unwrap_or(offset),
        };
        let piece = &mut buffer[..(size - offset).min(PIECE as u64) as usize];
        source.read_exact_at(piece, offset)?;
        if *piece != zeroes[..piece.len()] {
            target.write_all_at(piece, offset)?;
        }
        offset += piece.len() as u64;
        report(offset, size)?;
    }
    Ok(())
}

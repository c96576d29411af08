//! Guest memory that is in a file of its own, so that another process can map it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::SeekFrom;
use rustix::io::Errno;
use vm_memory::VolatileMemory;

use super::{Mapping, PAGE};

const CHUNK: usize = 256 << 10;

/// The file that holds a region, if it is shared.
pub fn file_of(mapping: &Mapping) -> Option<&File> {
    let is_shared = mapping.flags() & libc::MAP_SHARED != 0;
    Some(mapping.file_offset().filter(|_| is_shared)?.file())
}

/// The parts of the `len` bytes of `file` from `offset` that are not holes, counted from there and
/// in whole pages.
pub fn data_ranges(file: &File, offset: u64, len: usize) -> Vec<Range<usize>> {
    let seek = |to| rustix::fs::seek(file, to).map(|found| len.min((found - offset) as usize));
    let (mut ranges, mut position) = (Vec::new(), 0);
    while position < len {
        let start = match seek(SeekFrom::Data(offset + position as u64)) {
            Err(Errno::NXIO) => break,
            // A file that cannot say where its data is may have it anywhere.
            found => found.unwrap_or(position),
        };
        let end = seek(SeekFrom::Hole(offset + start as u64)).unwrap_or(len);
        position = end.max(start + 1).next_multiple_of(PAGE).min(len);
        ranges.extend((start < len).then_some(start / PAGE * PAGE..position));
    }
    ranges
}

/// Copies a region in from a snapshot. It cannot be mapped from there, as private memory is, since
/// the guest's writes must reach the other process and not the snapshot.
pub(super) fn fill(mapping: &Mapping, snapshot: &File, offset: u64) -> io::Result<()> {
    let (memory, mut buffer) = (mapping.as_volatile_slice(), vec![0; CHUNK]);
    for range in data_ranges(snapshot, offset, mapping.size()) {
        for start in range.clone().step_by(CHUNK) {
            let chunk = &mut buffer[..CHUNK.min(range.end - start)];
            snapshot.read_exact_at(chunk, offset + start as u64)?;
            // Pages that stay untouched take no memory.
            let pages = (start..).step_by(PAGE).zip(chunk.chunks(PAGE));
            for (at, page) in pages.filter(|(_, page)| *page != [0; PAGE]) {
                let target = memory.subslice(at, PAGE).map_err(io::Error::other)?;
                target.copy_from(page);
            }
        }
    }
    Ok(())
}

//! Writes guest memory to a sparse file, region after region.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use devices::dirty::RegionBitmap;
use vm_memory::{
    Bytes, GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap, MemoryRegionAddress,
};

use crate::memory::{Memory, PAGE, pages, shared};
use crate::progress::Progress;

const CHUNK: usize = 256 << 10;
/// A sync cannot be cancelled, so none is left more than this many bytes to write.
const SYNC_INTERVAL: usize = 128 << 20;

/// Gives the file its length. One that has another cannot be this VM's.
pub fn allocate(memory: &Memory, file: &File) -> io::Result<()> {
    let total = memory.ram.iter().map(|region| region.len()).sum();
    let found = file.metadata()?.len();
    if found != 0 && found != total {
        return Err(io::Error::other(format!(
            "it has {found} bytes, so a diff of {total} cannot merge with it"
        )));
    }
    file.set_len(total)
}

/// Splits guest addresses by region. Gives each part's region, its offsets there, and the region's
/// offset in the file.
pub fn locate(
    memory: &Memory,
    addresses: Range<u64>,
) -> impl Iterator<Item = (&GuestRegionMmap<Option<RegionBitmap>>, Range<usize>, u64)> {
    let mut next_offset = 0;
    memory.ram.iter().filter_map(move |region| {
        let (start, offset) = (region.start_addr().0, next_offset);
        next_offset += region.len();
        let within = |address: u64| address.saturating_sub(start).min(region.len()) as usize;
        let part = within(addresses.start)..within(addresses.end);
        (!part.is_empty()).then_some((region, part, offset))
    })
}

/// Writes the pages at `addresses`. In a full snapshot a hole means zeroes. In a diff it means
/// unchanged, so zeroes are written.
pub fn write(
    memory: &Memory,
    addresses: Vec<Range<u64>>,
    file: &File,
    diff: bool,
    progress: &Progress,
) -> io::Result<()> {
    allocate(memory, file)?;
    progress.add_total(addresses.iter().map(|range| range.end - range.start).sum());
    let (mut buffer, mut unsynced) = (vec![0; CHUNK], 0);
    for (region, part, region_offset) in addresses.into_iter().flat_map(|it| locate(memory, it)) {
        for range in chunks(part) {
            let chunk = &mut buffer[..range.len()];
            match shared::file_of(region) {
                // Reading a hole through the mapping would fill it with a page.
                Some(file) => file.read_exact_at(chunk, range.start as u64)?,
                None => region
                    .read_slice(chunk, MemoryRegionAddress(range.start as u64))
                    .map_err(io::Error::other)?,
            }
            let offset = region_offset + range.start as u64;
            match diff {
                true => file.write_all_at(chunk, offset)?,
                false => write_sparse(file, chunk, offset)?,
            }
            unsynced += chunk.len();
            if unsynced >= SYNC_INTERVAL {
                file.sync_data()?;
                unsynced = 0;
            }
            progress.advance(chunk.len() as u64)?;
        }
    }
    Ok(())
}

fn chunks(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range
        .step_by(CHUNK)
        .map(move |start| start..end.min(start + CHUNK))
}

/// Writes the pages of `bytes` that are not all zeroes.
fn write_sparse(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    let has_data = bytes.chunks(PAGE).map(|page| page != [0; PAGE]);
    pages::ranges_of(has_data)
        .into_iter()
        .try_for_each(|range| file.write_all_at(&bytes[range.clone()], offset + range.start as u64))
}

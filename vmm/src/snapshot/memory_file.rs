//! Writes guest memory to a sparse file, region after region.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use devices::GuestRam;
use vm_memory::bitmap::Bitmap;
use vm_memory::{Bytes, GuestMemoryBackend, GuestMemoryRegion, MemoryRegionAddress};

use crate::memory::{Mapping, PAGE};

const CHUNK: usize = 256 << 10;

/// In a full snapshot a hole means zeroes. In a diff it means unchanged, so zeroes are written.
pub fn write(
    ram: &GuestRam,
    file: &File,
    diff: bool,
    progress: &mut dyn FnMut(u64, u64),
) -> io::Result<()> {
    let total = ram.iter().map(|region| region.len()).sum();
    let found = file.metadata()?.len();
    if found != 0 && found != total {
        return Err(io::Error::other(format!(
            "it has {found} bytes, so a diff of {total} cannot merge with it"
        )));
    }
    file.set_len(total)?;

    let (mut buffer, mut position) = (vec![0; CHUNK], 0);
    for region in ram.iter() {
        for start in (0..region.len() as usize).step_by(CHUNK) {
            let chunk = &mut buffer[..CHUNK.min(region.len() as usize - start)];
            // Without tracking, any page may have changed.
            let dirty = |page| {
                Mapping::bitmap(region)
                    .as_ref()
                    .is_none_or(|bitmap| bitmap.dirty_at(start + page * PAGE))
            };
            let mut wanted: Vec<_> = (0..chunk.len() / PAGE)
                .map(|page| !diff || dirty(page))
                .collect();
            if wanted.contains(&true) {
                region
                    .read_slice(chunk, MemoryRegionAddress(start as u64))
                    .map_err(io::Error::other)?;
            }
            if !diff {
                wanted = chunk.chunks(PAGE).map(|page| page != [0; PAGE]).collect();
            }
            let mut offset = 0;
            for run in wanted.chunk_by(PartialEq::eq) {
                let len = run.len() * PAGE;
                if run[0] {
                    file.write_all_at(&chunk[offset..][..len], position + offset as u64)?;
                }
                offset += len;
            }
            position += chunk.len() as u64;
            progress(position, total);
        }
    }
    Ok(())
}

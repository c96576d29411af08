//! Finds the pages of guest memory that a full copy has to read.
//!
//! Reading a page that the guest never touched costs a page fault, and in a mapped file also a page
//! of memory. Ranges of `usize` here are in bytes from a region's start, in order, and of whole pages.

use std::io;
use std::ops::Range;

use devices::dirty::append;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::{Mapping, Memory, PAGE, SwapCheck, shared};
use crate::sys;

/// How much memory one call of `mincore` asks about.
const WINDOW: usize = 16 << 20;

impl Memory {
    /// The addresses of the pages that may hold anything but zeroes.
    pub fn pages_in_use(&self, swap: &SwapCheck) -> io::Result<Vec<Range<u64>>> {
        let mut addresses = Vec::new();
        for region in self.ram.iter() {
            let address = |offset| region.start_addr().0 + offset as u64;
            let ranges = in_use(region, self.external_ranges(region), swap)?;
            addresses.extend(ranges.iter().map(|it| address(it.start)..address(it.end)));
        }
        Ok(addresses)
    }
}

/// The pages that are in host memory, and the `external` ones, whose contents are in a file or with
/// a page fault handler.
fn in_use(
    mapping: &Mapping,
    external: &[Range<usize>],
    swap: &SwapCheck,
) -> io::Result<Vec<Range<usize>>> {
    // A page that only another process has touched is in the file, but not in this one's tables.
    if let Some(file) = shared::file_of(mapping) {
        return Ok(shared::data_ranges(file, 0, mapping.size()));
    }
    let swapped_before = swap.may_have_swapped();
    let (mut ranges, mut start) = (Vec::new(), 0);
    for range in external {
        add_resident(mapping, start..range.start, &mut ranges)?;
        append(&mut ranges, range.clone());
        start = range.end;
    }
    add_resident(mapping, start..mapping.size(), &mut ranges)?;
    // `mincore` reports a page in swap as it does one that was never touched. Only `pagemap`
    // tells them apart, and a process that is not dumpable cannot open its own.
    if swapped_before || swap.may_have_swapped() {
        return Ok(std::iter::once(0..mapping.size()).collect());
    }
    Ok(ranges)
}

/// Turns one flag for each page into the ranges of the pages whose flag is set.
pub fn ranges_of(flags: impl Iterator<Item = bool>) -> Vec<Range<usize>> {
    let mut ranges = Vec::new();
    for (page, _) in flags.enumerate().filter(|(_, is_set)| *is_set) {
        append(&mut ranges, page * PAGE..(page + 1) * PAGE);
    }
    ranges
}

fn add_resident(
    mapping: &Mapping,
    within: Range<usize>,
    ranges: &mut Vec<Range<usize>>,
) -> io::Result<()> {
    const NONE_RESIDENT: [u8; WINDOW / PAGE] = [0; WINDOW / PAGE];
    let mut buffer = NONE_RESIDENT;
    for start in within.clone().step_by(WINDOW) {
        let flags = &mut buffer[..WINDOW.min(within.end - start) / PAGE];
        sys::resident_pages(mapping, start, flags)?;
        if *flags != NONE_RESIDENT[..flags.len()] {
            for found in ranges_of(flags.iter().map(|flag| flag & 1 != 0)) {
                append(ranges, start + found.start..start + found.end);
            }
        }
    }
    Ok(())
}

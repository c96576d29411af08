//! Dirty page tracking: which pages of guest memory have been written since they were last copied.
//!
//! A page must be marked after it is written, never before. Whoever copies pages while the guest
//! runs would otherwise take the mark, copy the old contents, and miss the new.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use vm_memory::bitmap::{Bitmap, RefSlice, WithBitmapSlice};
use vm_memory::{GuestMemoryBackend, MmapRegion};

use crate::GuestRam;

const PAGE: u64 = 4096;
const PAGES_PER_WORD: u64 = u64::BITS as u64;

/// One bit for each page of the guest's physical addresses, which is the form that vhost logs in.
///
/// It is off at first. It then has no memory, and ignores marks.
#[derive(Debug)]
pub struct DirtyBitmap {
    pages: u64,
    is_on: AtomicBool,
    /// Never freed, since the host's kernel may hold their address.
    words: OnceLock<Box<[AtomicU64]>>,
}

impl DirtyBitmap {
    /// For the addresses below `end`.
    pub fn new(end: u64) -> Self {
        Self {
            pages: end.div_ceil(PAGE),
            is_on: AtomicBool::new(false),
            words: OnceLock::new(),
        }
    }

    /// The bitmap of `ram`, if it has one that is on.
    pub fn of(ram: &GuestRam) -> Option<&Self> {
        let region = MmapRegion::bitmap(ram.iter().next()?).as_ref()?;
        Some(&*region.bitmap).filter(|bitmap| bitmap.is_on())
    }

    pub fn is_on(&self) -> bool {
        self.is_on.load(Ordering::SeqCst)
    }

    pub fn set_on(&self, is_on: bool) {
        if is_on {
            let words = 0..self.pages.div_ceil(PAGES_PER_WORD);
            (self.words).get_or_init(|| words.map(|_| AtomicU64::new(0)).collect());
        }
        self.is_on.store(is_on, Ordering::SeqCst);
    }

    /// Marks every page that has any of these addresses.
    pub fn mark(&self, addresses: Range<u64>) {
        if !self.is_on() || addresses.is_empty() {
            return;
        }
        let mut page = addresses.start / PAGE;
        let end = addresses.end.div_ceil(PAGE).min(self.pages);
        while page < end {
            let bit = page % PAGES_PER_WORD;
            let count = (end - page).min(PAGES_PER_WORD - bit);
            let bits = u64::MAX >> (PAGES_PER_WORD - count) << bit;
            self.words()[(page / PAGES_PER_WORD) as usize].fetch_or(bits, Ordering::SeqCst);
            page += count;
        }
    }

    /// Adds the marks of a log of KVM's, whose first bit is for the page at `start`.
    pub fn merge(&self, start: u64, log: Vec<u64>) {
        for range in ranges_of(log.into_iter()) {
            self.mark(start + range.start..start + range.end);
        }
    }

    /// How many bytes the marked pages have.
    pub fn marked_bytes(&self) -> u64 {
        let count = |word: &AtomicU64| u64::from(word.load(Ordering::Relaxed).count_ones());
        self.words().iter().map(count).sum::<u64>() * PAGE
    }

    /// The marked addresses, in order. Each mark is read and cleared in one step, so that none
    /// that is set meanwhile can be lost.
    pub fn take(&self) -> Vec<Range<u64>> {
        let take = |word: &AtomicU64| match word.load(Ordering::SeqCst) {
            0 => 0,
            _ => word.swap(0, Ordering::SeqCst),
        };
        ranges_of(self.words().iter().map(take))
    }

    /// Where the bits are in the VMM's memory.
    pub(crate) fn host_address(&self) -> u64 {
        self.words().as_ptr() as u64
    }

    fn words(&self) -> &[AtomicU64] {
        self.words.get().map_or(&[], |words| words)
    }
}

/// The addresses of the pages whose bits are set.
fn ranges_of(words: impl Iterator<Item = u64>) -> Vec<Range<u64>> {
    let mut ranges = Vec::new();
    for (index, mut word) in (0..).zip(words) {
        while word != 0 {
            let bit = word.trailing_zeros();
            let count = (word >> bit).trailing_ones();
            word &= u64::MAX.checked_shl(bit + count).unwrap_or(0);
            let start = (index * PAGES_PER_WORD + u64::from(bit)) * PAGE;
            append(&mut ranges, start..start + u64::from(count) * PAGE);
        }
    }
    ranges
}

/// Adds `range` to the end of `ranges`, as part of the last one if they touch.
pub fn append<T: PartialEq>(ranges: &mut Vec<Range<T>>, range: Range<T>) {
    match ranges.last_mut() {
        Some(last) if last.end == range.start => last.end = range.end,
        _ => ranges.push(range),
    }
}

impl<'a> WithBitmapSlice<'a> for DirtyBitmap {
    type S = RefSlice<'a, Self>;
}

impl Bitmap for DirtyBitmap {
    fn mark_dirty(&self, offset: usize, len: usize) {
        self.mark(offset as u64..offset.saturating_add(len) as u64);
    }

    fn dirty_at(&self, offset: usize) -> bool {
        let page = offset as u64 / PAGE;
        let word = self.words().get((page / PAGES_PER_WORD) as usize);
        word.is_some_and(|word| word.load(Ordering::SeqCst) >> (page % PAGES_PER_WORD) & 1 != 0)
    }

    fn slice_at(&self, offset: usize) -> RefSlice<'_, Self> {
        RefSlice::new(self, offset)
    }
}

/// The part of a [`DirtyBitmap`] that is for one region of guest memory.
#[derive(Debug)]
pub struct RegionBitmap {
    pub bitmap: Arc<DirtyBitmap>,
    /// The region's guest address.
    pub start: usize,
}

impl<'a> WithBitmapSlice<'a> for RegionBitmap {
    type S = RefSlice<'a, DirtyBitmap>;
}

impl Bitmap for RegionBitmap {
    fn mark_dirty(&self, offset: usize, len: usize) {
        self.bitmap.mark_dirty(self.start + offset, len);
    }

    fn dirty_at(&self, offset: usize) -> bool {
        self.bitmap.dirty_at(self.start + offset)
    }

    fn slice_at(&self, offset: usize) -> RefSlice<'_, DirtyBitmap> {
        self.bitmap.slice_at(self.start + offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pages(ranges: Vec<Range<u64>>) -> Vec<(u64, u64)> {
        Vec::from_iter(ranges.iter().map(|it| (it.start / PAGE, it.end / PAGE)))
    }

    #[test]
    fn marks_count_only_while_it_is_on_and_are_taken_once() {
        let bitmap = DirtyBitmap::new(300 * PAGE);
        bitmap.mark(0..PAGE);
        bitmap.set_on(true);
        bitmap.mark(2 * PAGE - 1..2 * PAGE + 1);
        bitmap.mark(60 * PAGE..200 * PAGE);
        bitmap.mark(299 * PAGE..u64::MAX);
        bitmap.merge(201 * PAGE, vec![0b1101, 1]);
        assert_eq!(bitmap.marked_bytes(), 147 * PAGE);
        let expected = [
            (1, 3),
            (60, 200),
            (201, 202),
            (203, 205),
            (265, 266),
            (299, 300),
        ];
        assert_eq!(pages(bitmap.take()), expected);
        assert_eq!(bitmap.take(), []);
    }

    #[test]
    fn no_mark_is_lost_to_a_reader_that_takes_them_meanwhile() {
        const PAGES: u64 = 200_000;
        let bitmap = DirtyBitmap::new(PAGES * PAGE);
        bitmap.set_on(true);
        let take = || {
            bitmap
                .take()
                .iter()
                .map(|it| it.end - it.start)
                .sum::<u64>()
        };
        let mut taken = 0;
        std::thread::scope(|scope| {
            let mark = |page| bitmap.mark(page * PAGE..page * PAGE + 1);
            let writer = scope.spawn(move || (0..PAGES).for_each(mark));
            while !writer.is_finished() {
                taken += take();
            }
        });
        assert_eq!(taken + take(), PAGES * PAGE);
    }
}

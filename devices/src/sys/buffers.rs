//! Scattered memory that system calls read and write in place.

use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use libc::iovec;
use smallvec::SmallVec;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use crate::GuestRam;
use crate::dirty::DirtyBitmap;

/// The most segments that one system call takes.
const IOV_MAX: usize = 1024;

/// A list of memory segments, seen as one run of bytes.
///
/// Every segment is writable memory that outlives the value: either `ram` keeps it mapped, or it is
/// borrowed for `'a`. No reference into a segment is ever made, as the guest may change it at will.
///
/// Guest memory that was taken for writing is marked dirty when it is dropped. That is after the
/// last write, however long the I/O took, and no device can forget it.
#[derive(Default)]
pub struct Buffers<'a> {
    segments: SmallVec<[iovec; 2]>,
    len: usize,
    ram: Option<Arc<GuestRam>>,
    is_for_writing: bool,
    borrowed: PhantomData<&'a ()>,
}

// SAFETY: The segments are plain memory, tied to no thread.
unsafe impl Send for Buffers<'_> {}

impl<'a> From<&'a mut [u8]> for Buffers<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        let mut buffers = Self::default();
        buffers.push(bytes.as_mut_ptr(), bytes.len());
        buffers
    }
}

impl Drop for Buffers<'_> {
    fn drop(&mut self) {
        self.mark_dirty();
    }
}

impl<'a> Buffers<'a> {
    /// An empty list, for ranges of guest memory that will be written, or only read.
    pub fn in_guest(ram: Arc<GuestRam>, is_for_writing: bool) -> Self {
        let mut buffers = Self::default();
        (buffers.ram, buffers.is_for_writing) = (Some(ram), is_for_writing);
        buffers
    }

    /// Adds a range of guest memory, or returns `None` if it is not all RAM.
    pub fn push_guest(&mut self, start: GuestAddress, len: usize) -> Option<()> {
        let mut done = 0;
        // It may run from one region into the next.
        while done < len {
            let (region, offset) = self
                .ram
                .as_ref()?
                .to_region_addr(GuestAddress(start.0.checked_add(done as u64)?))?;
            let slice = region
                .get_slice(offset, (len - done).min((region.len() - offset.0) as usize))
                .ok()?;
            let (base, piece) = (slice.ptr_guard_mut().as_ptr(), slice.len());
            self.push(base, piece);
            done += piece;
        }
        Some(())
    }

    fn push(&mut self, base: *mut u8, len: usize) {
        if len != 0 {
            self.segments.push(iovec {
                iov_base: base.cast(),
                iov_len: len,
            });
            self.len += len;
        }
    }

    pub(crate) fn extend(&mut self, other: &'a Buffers<'_>) {
        self.segments.extend_from_slice(&other.segments);
        self.len += other.len;
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn segment_count(&self) -> usize {
        self.segments.len()
    }

    /// Where in guest memory each segment is.
    pub(crate) fn guest_ranges(&self) -> impl Iterator<Item = (GuestAddress, usize)> {
        self.pieces(0..self.len).filter_map(|(base, len)| {
            self.ram.as_ref()?.iter().find_map(|region| {
                let offset = base.addr().checked_sub(region.as_ptr().addr())?;
                (offset < region.size())
                    .then(|| (GuestAddress(region.start_addr().0 + offset as u64), len))
            })
        })
    }

    pub(super) fn iovecs(&self) -> &[iovec] {
        &self.segments[..self.segments.len().min(IOV_MAX)]
    }

    /// The pieces of the segments that `range` covers.
    fn pieces(&self, range: Range<usize>) -> impl Iterator<Item = (*mut u8, usize)> {
        let mut position = 0;
        self.segments.iter().filter_map(move |segment| {
            let start = position;
            position += segment.iov_len;
            let (from, to) = (range.start.max(start), range.end.min(position));
            let base = segment.iov_base.cast::<u8>();
            (from < to).then(|| (base.wrapping_add(from - start), to - from))
        })
    }

    fn cut<'b>(&self, range: Range<usize>) -> Buffers<'b> {
        let mut part = Buffers::default();
        self.pieces(range)
            .for_each(|(base, len)| part.push(base, len));
        part
    }

    /// A view of as much of `range` as there is.
    pub fn slice(&self, range: Range<usize>) -> Buffers<'_> {
        self.cut(range)
    }

    /// Keeps as much of `range` as there is.
    pub(crate) fn narrow(mut self, range: Range<usize>) -> Self {
        self.mark_dirty();
        let mut part = self.cut(range);
        (part.ram, part.is_for_writing) = (self.ram.take(), self.is_for_writing);
        part
    }

    /// As `slice`, but it can outlive `self`.
    fn share(&self, range: Range<usize>) -> Self {
        let mut part = self.cut(range);
        (part.ram, part.is_for_writing) = (self.ram.clone(), self.is_for_writing);
        part
    }

    /// Takes the last byte off, if there is one.
    pub(crate) fn split_last_byte(&mut self) -> Option<Self> {
        let rest = self.len.checked_sub(1)?;
        let last = self.share(rest..self.len);
        *self = std::mem::take(self).narrow(0..rest);
        Some(last)
    }

    /// Takes the first `len` bytes off, if there are that many.
    pub(crate) fn split_front(&mut self, len: usize) -> Option<Self> {
        let front = (len <= self.len).then(|| self.share(0..len))?;
        *self = std::mem::take(self).narrow(len..usize::MAX);
        Some(front)
    }

    fn mark_dirty(&self) {
        let ram = self.ram.as_deref().filter(|_| self.is_for_writing);
        if let Some(bitmap) = ram.and_then(DirtyBitmap::of) {
            for (GuestAddress(start), len) in self.guest_ranges() {
                bitmap.mark(start..start + len as u64);
            }
        }
    }

    /// Copies out from `offset`, and returns how many bytes there were.
    pub(crate) fn read(&self, offset: usize, target: &mut [u8]) -> usize {
        let mut done = 0;
        for (base, len) in self.pieces(offset..offset + target.len()) {
            // SAFETY: The piece is valid by the type's invariant, and the target was just sliced.
            unsafe { base.copy_to(target[done..done + len].as_mut_ptr(), len) };
            done += len;
        }
        done
    }

    /// Copies in at `offset`, and returns how many bytes fitted.
    pub(crate) fn write(&self, offset: usize, source: &[u8]) -> usize {
        let mut done = 0;
        for (base, len) in self.pieces(offset..offset + source.len()) {
            // SAFETY: The piece is valid by the type's invariant, and the source was just sliced.
            unsafe { base.copy_from(source[done..done + len].as_ptr(), len) };
            done += len;
        }
        done
    }

    pub(crate) fn read_value<T: zerocopy::FromBytes + zerocopy::IntoBytes>(
        &self,
        offset: usize,
    ) -> Option<T> {
        let mut value = T::new_zeroed();
        (self.read(offset, value.as_mut_bytes()) == size_of::<T>()).then_some(value)
    }

    /// A copy of the first `most` bytes.
    pub(crate) fn to_vec(&self, most: usize) -> Vec<u8> {
        let mut bytes = vec![0; self.len.min(most)];
        self.read(0, &mut bytes);
        bytes
    }

    pub fn zero(&self) {
        for (base, len) in self.pieces(0..self.len) {
            // SAFETY: The piece is valid by the type's invariant.
            unsafe { base.write_bytes(0, len) };
        }
    }

    pub(crate) fn is_aligned(&self, alignment: usize) -> bool {
        self.pieces(0..self.len)
            .all(|(base, len)| (base.addr() | len).is_multiple_of(alignment))
    }

    /// One read from a file at `offset`, or from a stream.
    pub fn fill_from(&self, file: impl AsFd, offset: Option<u64>, flags: i32) -> io::Result<usize> {
        self.transfer([libc::SYS_read, libc::SYS_preadv2], file, offset, flags)
    }

    /// One write to a file at `offset`, or to a stream.
    pub fn write_to(&self, file: impl AsFd, offset: Option<u64>) -> io::Result<usize> {
        self.transfer([libc::SYS_write, libc::SYS_pwritev2], file, offset, 0)
    }

    fn transfer(
        &self,
        [plain, vectored]: [libc::c_long; 2],
        file: impl AsFd,
        offset: Option<u64>,
        flags: i32,
    ) -> io::Result<usize> {
        let (fd, list) = (file.as_fd().as_raw_fd(), self.iovecs());
        // The plain calls are quicker, which tells when each moves one small packet.
        let (call, first, second) = match (list, offset, flags) {
            ([only], None, 0) => (plain, only.iov_base.cast_const(), only.iov_len),
            _ => (vectored, list.as_ptr().cast(), list.len()),
        };
        let offset = offset
            .map_or(Ok(-1), i64::try_from)
            .map_err(io::Error::other)?;
        loop {
            // SAFETY: The calls touch only the segments, which are valid by the type's invariant.
            let done = unsafe { libc::syscall(call, fd, first, second, offset, 0, flags) };
            match usize::try_from(done).map_err(|_| io::Error::last_os_error()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_are_marked_once_their_writer_is_done_with_them() {
        let bitmap = Arc::new(DirtyBitmap::new(16_384));
        let region = |start| {
            let bitmap = bitmap.clone();
            let part = crate::dirty::RegionBitmap { bitmap, start };
            let mapping = vm_memory::mmap::MmapRegionBuilder::new_with_bitmap(8192, Some(part))
                .with_mmap_flags(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            let address = GuestAddress(start as u64);
            vm_memory::GuestRegionMmap::new(mapping.build().unwrap(), address).unwrap()
        };
        let ram = Arc::new(GuestRam::from_regions(vec![region(0), region(8192)]).unwrap());
        let [mut read, mut written] = [false, true].map(|it| Buffers::in_guest(ram.clone(), it));
        read.push_guest(GuestAddress(0), 4).unwrap();
        written.push_guest(GuestAddress(8190), 4).unwrap();
        let last = written.split_last_byte().unwrap();
        // The request is in flight when tracking begins, and through one round of copying.
        bitmap.set_on(true);
        assert_eq!(bitmap.take(), []);
        drop((read, written));
        assert_eq!(bitmap.marked_bytes(), 8192);
        bitmap.take();
        drop(last);
        assert_eq!(bitmap.take().pop(), Some(8192..12_288));
    }

    #[test]
    fn copies_cross_segments_and_stop_at_the_end() {
        let (mut first, mut second) = ([0; 3], [0; 4]);
        let tail = Buffers::from(&mut second[..]);
        let mut both = Buffers::from(&mut first[..]);
        both.extend(&tail);
        assert_eq!(both.write(1, b"abcdefgh"), 6);
        assert_eq!(both.slice(2..5).to_vec(9), b"bcd");
        assert_eq!(both.read_value::<u32>(4), None);
        assert!(both.slice(9..12).is_empty());
        drop(both);
        drop(tail);
        assert_eq!((&first, &second), (b"\0ab", b"cdef"));
    }
}

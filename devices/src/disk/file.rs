//! A regular file or a block device, which is also a raw disk.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileTypeExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, RwLock};

use rustix::fs::{AtFlags, FallocateFlags, OFlags, StatxFlags};
use rustix::io::Errno;

use super::{Disk, WriteLog, check_growth, fill_with_zeroes};
use crate::Buffers;
use crate::flush::Flusher;

const BOUNCE_LEN: u64 = 256 << 10;

/// An open file or block device, with the alignment rules of direct I/O hidden from its callers.
pub struct HostFile {
    file: File,
    writable: bool,
    /// As it was last measured.
    size: AtomicU64,
    /// What direct I/O needs of offsets, lengths and addresses; 1 without it.
    alignment: u64,
    /// It is on a tmpfs, which has no disk to wait for.
    is_in_memory: bool,
    /// Whether a read can ask the file system not to wait, as far as is known.
    supports_nowait: AtomicBool,
    /// Held exclusively by a write that covers only part of a block, and so has to read the rest of
    /// the block and write it back.
    partial_block_lock: RwLock<()>,
    /// Linux reports a failed flush to only one of several callers, so flushes run one at a time.
    flusher: Mutex<Flusher>,
    pub write_log: WriteLog,
}

impl HostFile {
    /// With `direct`, it bypasses the page cache, and so does every duplicate of `file`.
    pub fn new(mut file: File, writable: bool, direct: bool) -> io::Result<Self> {
        let kind = file.metadata()?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(io::Error::other(
                "it is neither a regular file nor a block device",
            ));
        }
        let mut flags = rustix::fs::fcntl_getfl(&file)?;
        flags.set(OFlags::DIRECT, direct);
        rustix::fs::fcntl_setfl(&file, flags)
            .map_err(|_| io::Error::other("its file system has no direct I/O"))?;
        Ok(Self {
            writable,
            size: file.seek(SeekFrom::End(0))?.into(),
            alignment: if direct { direct_alignment(&file) } else { 1 },
            // A block device's node is on a tmpfs too.
            is_in_memory: kind.is_file() && rustix::fs::fstatfs(&file)?.f_type == libc::TMPFS_MAGIC,
            supports_nowait: (!direct).into(),
            file,
            partial_block_lock: RwLock::default(),
            flusher: Mutex::default(),
            write_log: WriteLog::default(),
        })
    }

    pub(super) fn into_raw_disk(self) -> io::Result<Self> {
        self.check_alignment(self.size())?;
        Ok(self)
    }

    /// Direct I/O could not write the last bytes of a disk that ends within a block.
    fn check_alignment(&self, size: u64) -> io::Result<()> {
        if self.writable && !size.is_multiple_of(self.alignment) {
            let need = format!(
                "direct I/O needs its size to be a multiple of {}",
                self.alignment
            );
            return Err(io::Error::new(io::ErrorKind::InvalidInput, need));
        }
        Ok(())
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn is_direct(&self) -> bool {
        self.alignment > 1
    }

    pub fn is_in_memory(&self) -> bool {
        self.is_in_memory
    }

    /// Whether the request can go to `file` as it is.
    pub fn accepts(&self, offset: u64, buffers: &Buffers<'_>) -> bool {
        !self.is_direct()
            || (offset.is_multiple_of(self.alignment)
                && buffers.is_aligned(self.alignment as usize))
    }

    /// Whether a sector shares its block with others, so that all writes must come through `write`.
    pub fn has_large_blocks(&self) -> bool {
        self.alignment > super::SECTOR
    }

    /// What lies past the end of the file reads as zeroes.
    fn read_fully(&self, offset: u64, target: &Buffers<'_>) -> io::Result<()> {
        let mut done = 0;
        while done < target.len() {
            let rest = target.slice(done..target.len());
            let read = rest.fill_from(&self.file, Some(offset + done as u64), 0)?;
            done += read;
            if read == 0 || !(done as u64).is_multiple_of(self.alignment) {
                target.slice(done..target.len()).zero();
                break;
            }
        }
        Ok(())
    }

    fn write_fully(&self, offset: u64, source: &Buffers<'_>) -> io::Result<()> {
        let mut done = 0;
        while done < source.len() {
            let (rest, position) = (source.slice(done..source.len()), offset + done as u64);
            let written = rest.write_to(&self.file, Some(position));
            // Even a write that failed may have changed some of the file.
            self.write_log.record(position, rest.len() as u64);
            match written? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => done += written,
            }
        }
        Ok(())
    }

    /// Covers a request with aligned spans of a bounce buffer. `step` gets the span's offset in the
    /// file, the span, the part of it that was asked for, and that part's offset in the request.
    fn bounce(
        &self,
        offset: u64,
        len: usize,
        step: impl Fn(u64, &mut [u8], Range<usize>, usize) -> io::Result<()>,
    ) -> io::Result<()> {
        let end = offset + len as u64;
        let (first, last) = (
            offset - offset % self.alignment,
            end.next_multiple_of(self.alignment),
        );
        let mut memory = vec![0; ((last - first).min(BOUNCE_LEN) + self.alignment) as usize];
        let skip = memory.as_ptr().align_offset(self.alignment as usize);
        (first..last)
            .step_by(BOUNCE_LEN as usize)
            .try_for_each(|start| {
                let span = &mut memory[skip..][..(last - start).min(BOUNCE_LEN) as usize];
                let (from, to) = (offset.max(start), end.min(start + BOUNCE_LEN));
                step(
                    start,
                    span,
                    (from - start) as usize..(to - start) as usize,
                    (from - offset) as usize,
                )
            })
    }

    /// Returns whether the file system or device could do it.
    fn fallocate(&self, mode: FallocateFlags, offset: u64, len: u64) -> io::Result<bool> {
        let _alone = self
            .has_large_blocks()
            .then(|| self.partial_block_lock.write());
        let done = rustix::fs::fallocate(&self.file, mode | FallocateFlags::KEEP_SIZE, offset, len);
        self.write_log.record(offset, len);
        match done {
            Ok(()) => Ok(true),
            Err(Errno::OPNOTSUPP | Errno::INVAL) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}

fn direct_alignment(file: &File) -> u64 {
    rustix::fs::statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN)
        .map(|stat| stat.stx_dio_offset_align.max(stat.stx_dio_mem_align).into())
        .ok()
        .filter(|alignment| *alignment >= super::SECTOR)
        // Right for every device, if slower than need be for some.
        .unwrap_or(4096)
}

impl Disk for HostFile {
    fn size(&self) -> u64 {
        self.size.load(Ordering::Acquire)
    }

    fn read(&self, offset: u64, target: &Buffers<'_>) -> io::Result<()> {
        if self.accepts(offset, target) {
            return self.read_fully(offset, target);
        }
        self.bounce(offset, target.len(), |start, span, wanted, position| {
            self.read_fully(start, &(&mut *span).into())?;
            target.write(position, &span[wanted]);
            Ok(())
        })
    }

    fn read_cached(&self, offset: u64, target: &Buffers<'_>) -> bool {
        if self.is_in_memory {
            return self.read(offset, target).is_ok();
        }
        if !self.supports_nowait.load(Ordering::Relaxed) {
            return false;
        }
        let read = target.fill_from(&self.file, Some(offset), libc::RWF_NOWAIT);
        if read
            .as_ref()
            .is_err_and(|error| error.kind() == io::ErrorKind::Unsupported)
        {
            self.supports_nowait.store(false, Ordering::Relaxed);
        }
        read.is_ok_and(|read| read == target.len())
    }

    fn write(&self, offset: u64, source: &Buffers<'_>) -> io::Result<()> {
        if self.accepts(offset, source) {
            let _shared = self.is_direct().then(|| self.partial_block_lock.read());
            return self.write_fully(offset, source);
        }
        let _alone = self.partial_block_lock.write();
        self.bounce(offset, source.len(), |start, span, wanted, position| {
            if wanted.len() < span.len() {
                self.read_fully(start, &(&mut *span).into())?;
            }
            source.read(position, &mut span[wanted]);
            self.write_fully(start, &span.into())
        })
    }

    fn flush(&self) -> io::Result<()> {
        crate::lock(&self.flusher).flush(&self.file)
    }

    fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        self.fallocate(FallocateFlags::PUNCH_HOLE, offset, len)
            .map(drop)
    }

    fn write_zeroes(&self, offset: u64, len: u64, may_free: bool) -> io::Result<()> {
        let mode = if may_free {
            FallocateFlags::PUNCH_HOLE
        } else {
            FallocateFlags::ZERO_RANGE
        };
        if self.fallocate(mode, offset, len)? {
            Ok(())
        } else {
            fill_with_zeroes(self, offset, len)
        }
    }

    fn grow(&self, size: Option<u64>) -> io::Result<u64> {
        // Of two callers at once, the one with the smaller size would cut the file short.
        let _alone = self.partial_block_lock.write();
        let (known, mut measured) = (self.size(), (&self.file).seek(SeekFrom::End(0))?);
        if measured < known {
            return Err(io::Error::other(format!(
                "it has shrunk from {known} bytes to {measured}"
            )));
        }
        if let Some(size) = size.filter(|size| !(known..=measured).contains(size)) {
            check_growth(known, size, self.writable)?;
            self.check_alignment(size)?;
            if !self.file.metadata()?.is_file() {
                let problem =
                    format!("it is a block device of {measured} bytes; grow the device first");
                return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
            }
            self.file.set_len(size)?;
            self.flush()?;
            measured = size;
        }
        self.check_alignment(measured)?;
        self.size.store(measured, Ordering::Release);
        Ok(measured)
    }

    fn files(&self) -> Vec<&HostFile> {
        vec![self]
    }

    fn as_raw(&self) -> Option<&HostFile> {
        Some(self)
    }
}

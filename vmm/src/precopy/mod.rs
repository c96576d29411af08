//! Copies a machine's memory and images while it runs, for a migration or a live snapshot.
//!
//! The first round copies all that is in use. Each later one copies what was written during the one
//! before, so the rounds get shorter. The last is made while the machine is paused.

mod files;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use devices::dirty::append;
use devices::disk::{Disk, WriteLog};

pub use files::{FileChange, FileCopies};

use crate::error::{Context, Result, ensure};
use crate::host::HostResources;
use crate::machine::{ImageFile, Machine};
use crate::memory::{DirtyPages, Memory, PAGE, SwapCheck, shared};
use crate::progress::Progress;

/// The most bytes that one call of a [`Sink`] covers.
pub const BATCH_LEN: u64 = 1 << 20;
/// Another round is not worth it for so few bytes.
const NEGLIGIBLE_LEN: u64 = 256 << 10;
/// A sync cannot be cancelled, so none is left more than this many bytes to write.
const SYNC_INTERVAL: u64 = 128 << 20;
/// The start of a file, which is copied last. An image whose copy was cut short then has no header
/// or partition table, and cannot be taken for a good one.
const HEAD: Range<u64> = 0..WriteLog::BLOCK;

/// Refuses a VM with a device whose writes to guest memory would be missed.
pub fn ensure_writes_are_logged(config: &spec::VmConfig) -> Result<()> {
    let sockets = config.drives.iter().filter(|drive| drive.socket.is_some());
    let mut served =
        (sockets.map(|drive| &drive.drive_id)).chain(config.filesystems.iter().map(|fs| &fs.fs_id));
    let id = served.next();
    ensure!(
        id.is_none(),
        Unsupported: "{} is served by another process, whose writes to guest memory are not \
         logged; detach it first",
        id.map_or("", String::as_str)
    );
    Ok(())
}

/// Where the copy goes.
pub trait Sink {
    /// Takes the contents of the guest addresses `data`, and zeroes for `zeroes`.
    fn pages(&mut self, memory: &Memory, data: &[Range<u64>], zeroes: &[Range<u64>]) -> Result<()>;

    /// Changes the copy of the file that was added as number `index`.
    fn file(&mut self, index: usize, change: FileChange, data: &mut [u8]) -> Result<()>;

    /// Returns once all so far has arrived, and what belongs on a disk is durable.
    fn sync(&mut self) -> Result<()>;
}

/// What a round has left to do.
pub struct Outlook {
    /// How long the machine would be paused if that were done now.
    pub downtime: Duration,
    /// Whether that is so little, or shrinks so slowly, that more rounds would gain nothing.
    pub has_levelled_off: bool,
}

/// A copy that is under way.
pub struct Precopy {
    memory: Arc<Memory>,
    swap: SwapCheck,
    pub dirty: DirtyPages,
    /// Each with the length that its copy has been given.
    files: Vec<(ImageFile, u64)>,
    /// Bytes that were not zeroes, in all and at the last sync.
    copied: u64,
    synced: u64,
}

/// Which round it is.
#[derive(Clone, Copy, PartialEq)]
enum Round {
    First,
    Later,
    Last,
}

impl Precopy {
    /// The machine must log its writes from now until `finish` has returned.
    pub fn new(machine: &Machine, host: &HostResources) -> Self {
        Self {
            memory: machine.memory.clone(),
            swap: SwapCheck::new(host),
            dirty: DirtyPages::new(machine.memory.clone()),
            files: Vec::new(),
            copied: 0,
            synced: 0,
        }
    }

    /// Has a file copied too.
    pub fn add(&mut self, image: &ImageFile) {
        image.file().write_log.set_on(true);
        self.files.push((image.clone(), 0));
    }

    /// Makes rounds until they have levelled off and `is_acceptable` says so, which it is asked
    /// after each.
    pub fn converge(
        &mut self,
        sink: &mut dyn Sink,
        progress: &Progress,
        mut is_acceptable: impl FnMut(&Outlook) -> bool,
    ) -> Result<()> {
        let (began, mut round, mut before) = (Instant::now(), Round::First, u64::MAX);
        loop {
            self.copy(round, sink, progress)?;
            // This also puts qcow2's waiting entries in its file, while the guest still runs.
            for (image, _) in self.files.iter().filter(|it| it.0.file().is_writable()) {
                image.disk.flush().context(&image.path)?;
            }
            self.sync(sink)?;
            let logged = self
                .files
                .iter()
                .map(|it| it.0.file().write_log.logged_bytes());
            let left = self.dirty.bytes()? + logged.sum::<u64>();
            let outlook = match left {
                ..=NEGLIGIBLE_LEN => Outlook {
                    downtime: Duration::ZERO,
                    has_levelled_off: true,
                },
                _ => Outlook {
                    downtime: (began.elapsed())
                        .mul_f64(left as f64 / self.copied.max(NEGLIGIBLE_LEN) as f64),
                    has_levelled_off: left > before / 8 * 7,
                },
            };
            if is_acceptable(&outlook) && outlook.has_levelled_off {
                return Ok(());
            }
            (round, before) = (Round::Later, left);
        }
    }

    /// Makes the last round. The machine is paused and flushed.
    pub fn finish(&mut self, sink: &mut dyn Sink, progress: &Progress) -> Result<()> {
        self.copy(Round::Last, sink, progress)
    }

    fn copy(&mut self, round: Round, sink: &mut dyn Sink, progress: &Progress) -> Result<()> {
        let pages = match round {
            // What was written up to here is in use, and is not worth copying twice.
            Round::First => self
                .dirty
                .take()
                .and_then(|_| Ok(self.memory.pages_in_use(&self.swap)?))?,
            Round::Later => self.dirty.take_counted(),
            Round::Last => self.dirty.take()?,
        };
        let mut pieces = Vec::new();
        for (index, (image, copy_len)) in self.files.iter_mut().enumerate() {
            let (len, ranges) = changed_ranges(image, round)?;
            if std::mem::replace(copy_len, len) != len {
                sink.file(index, FileChange::Length(len), &mut [])?;
            }
            pieces.extend(ranges.into_iter().map(|range| (index, range)));
        }
        let ranges = pages.iter().chain(pieces.iter().map(|(_, range)| range));
        progress.add_total(ranges.map(|range| range.end - range.start).sum());
        // Memory changes faster than disks do, so it goes last.
        let mut buffer = Vec::new();
        for (index, range) in pieces {
            self.copy_piece(index, range, &mut buffer, sink, progress)?;
        }
        self.copy_pages(pages, round, sink, progress)
    }

    fn copy_piece(
        &mut self,
        index: usize,
        range: Range<u64>,
        buffer: &mut Vec<u8>,
        sink: &mut dyn Sink,
        progress: &Progress,
    ) -> Result<()> {
        const CHUNK_LEN: u64 = 4 * WriteLog::BLOCK;
        for offset in range.clone().step_by(CHUNK_LEN as usize) {
            let (image, len) = (
                &self.files[index].0,
                CHUNK_LEN.min(range.end - offset) as u32,
            );
            buffer.resize(len as usize, 0);
            let read = image.file().read(offset, &buffer.as_mut_slice().into());
            read.context(format_args!("cannot read {:?}", image.path))?;
            if buffer
                .chunks(PAGE)
                .all(|page| *page == [0; PAGE][..page.len()])
            {
                sink.file(index, FileChange::Zero { offset, len }, &mut [])?;
            } else {
                sink.file(index, FileChange::Write { offset, len }, buffer)?;
                self.count(len.into(), sink)?;
            }
            progress.advance(len.into())?;
        }
        Ok(())
    }

    fn copy_pages(
        &mut self,
        ranges: Vec<Range<u64>>,
        round: Round,
        sink: &mut dyn Sink,
        progress: &Progress,
    ) -> Result<()> {
        const PAGE_LEN: u64 = PAGE as u64;
        let mut pages = ranges
            .into_iter()
            .flat_map(|it| it.step_by(PAGE))
            .peekable();
        while pages.peek().is_some() {
            let (mut data, mut zeroes, mut seen, mut copied) = (Vec::new(), Vec::new(), 0, 0);
            for page in pages.by_ref().take(BATCH_LEN as usize / PAGE) {
                seen += PAGE_LEN;
                if !self.memory.is_zero_page(page) {
                    append(&mut data, page..page + PAGE_LEN);
                    copied += PAGE_LEN;
                } else if round != Round::First {
                    append(&mut zeroes, page..page + PAGE_LEN);
                }
            }
            sink.pages(&self.memory, &data, &zeroes)?;
            self.count(copied, sink)?;
            progress.advance(seen)?;
        }
        Ok(())
    }

    fn count(&mut self, copied: u64, sink: &mut dyn Sink) -> Result<()> {
        self.copied += copied;
        match self.copied - self.synced {
            SYNC_INTERVAL.. => self.sync(sink),
            _ => Ok(()),
        }
    }

    fn sync(&mut self, sink: &mut dyn Sink) -> Result<()> {
        self.synced = self.copied;
        sink.sync()
    }
}

impl Drop for Precopy {
    fn drop(&mut self) {
        for (image, _) in &self.files {
            image.file().write_log.set_on(false);
        }
    }
}

/// The length of a file, and what this round is to copy of it.
fn changed_ranges(image: &ImageFile, round: Round) -> Result<(u64, Vec<Range<u64>>)> {
    // The length is read second, so that it covers every write in the log.
    let mut ranges = image.file().write_log.take();
    let len = image.len()?;
    if round == Round::First {
        let data = shared::data_ranges(image.file().file(), 0, len as usize);
        ranges = Vec::from_iter(data.iter().map(|it| it.start as u64..it.end as u64));
    }
    for range in &mut ranges {
        range.start = range.start.max(HEAD.end);
    }
    ranges.extend((round == Round::Last).then_some(HEAD));
    ranges.retain_mut(|range| {
        range.end = range.end.min(len);
        !range.is_empty()
    });
    Ok((len, ranges))
}

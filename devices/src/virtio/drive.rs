//! What virtio-blk and virtio-scsi have in common: the way of a request from its queue to the disk
//! and back, under a rate limit, and what a host error means to the guest.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use event_manager::EventSet;
use spec::{CacheType, DiskFormat, IoEngine, OnDiskError};

use super::poller::Poller;
use super::{DeviceContext, DeviceError, VirtioDevice, Virtqueue};
use crate::disk::engine::{Engine, Operation, Outcome, Request};
use crate::disk::{Disk, Image};
use crate::event::MachineEvent;
use crate::lock;
use crate::rate::Limiter;

/// With requests in flight and none finished for this long, the drive counts as stuck.
const STUCK_AFTER: Duration = Duration::from_secs(30);

/// After this much data, the worker looks at its other duties.
const ROUND_BYTES: usize = 4 << 20;
/// For a larger read, the system call is too small a part of the work to be worth sharing.
const BATCHED_LEN: usize = 32 << 10;

/// What can be done to a drive that the VMM serves from an image, whatever its bus.
pub trait ImageDrive: VirtioDevice {
    fn set_rate_limit(&self, limit: Option<spec::RateLimiter>);

    /// Makes the disk `size` bytes long, or with `None` measures it again, and tells the guest.
    fn grow(&self, size: Option<u64>) -> io::Result<()>;

    /// Swaps the image. The device must be stopped, and flushed before `image` was opened.
    fn replace(&mut self, image: Image) -> io::Result<()>;
}

/// Whether the guest is told that the drive has a cache, which it must flush.
pub(super) fn has_cache(config: &spec::Drive) -> bool {
    // qcow2 holds table entries back, so it cannot pass for a disk without a cache.
    config.cache_type == CacheType::Writeback || config.format == DiskFormat::Qcow2
}

/// Where and how the guest is told that its request is done.
pub(super) trait Reply: Sized + Send + 'static {
    fn complete(
        request: Request<Self>,
        succeeded: bool,
        queue: &mut Virtqueue,
    ) -> Result<(), DeviceError>;
}

/// Serves one request queue of a drive.
pub(super) struct DriveQueue<T> {
    context: Arc<DeviceContext>,
    drive_id: String,
    pause_on_error: bool,
    use_ring: bool,
    engine: Engine<T>,
    limiter: Arc<Mutex<Limiter>>,
    retry_at: Option<Instant>,
    /// Requests that the host failed, to be tried again when the VM resumes.
    failed: Vec<Request<T>>,
    /// Those requests were meant for an image that is gone, so they fail instead.
    failed_are_stale: bool,
    last_progress: Instant,
}

impl<T: Reply> DriveQueue<T> {
    pub fn new(
        context: Arc<DeviceContext>,
        config: &spec::Drive,
        disk: Arc<dyn Disk>,
        limiter: Arc<Mutex<Limiter>>,
    ) -> io::Result<Self> {
        Ok(Self {
            context,
            drive_id: config.drive_id.clone(),
            pause_on_error: config.on_error == OnDiskError::Pause,
            use_ring: uses_ring(config),
            engine: Engine::new(disk)?,
            limiter,
            retry_at: None,
            failed: Vec::new(),
            failed_are_stale: false,
            last_progress: Instant::now(),
        })
    }

    /// Runs once, before the worker is confined.
    pub fn prepare(&mut self, poller: &mut Poller) -> io::Result<()> {
        if self.use_ring {
            self.engine.add_ring();
        }
        self.watch(poller)
    }

    fn watch(&self, poller: &mut Poller) -> io::Result<()> {
        let mut sources = self.engine.completion_sources();
        sources.try_for_each(|source| poller.watch(source, Poller::WAKE, EventSet::IN))
    }

    pub fn disk_size(&self) -> u64 {
        self.engine.disk.size()
    }

    /// Goes on with another image. The queue is stopped.
    pub fn set_engine(&mut self, engine: Engine<T>, poller: &mut Poller) -> io::Result<()> {
        // Requests that wait for a retry were checked against the old size.
        if engine.disk.size() < self.disk_size() {
            self.give_up_on_failed();
        }
        for source in self.engine.completion_sources() {
            poller.unwatch(source);
        }
        self.engine = engine;
        self.watch(poller)
    }

    /// The requests that wait for a retry will be answered with an error.
    pub fn give_up_on_failed(&mut self) {
        self.failed_are_stale = true;
    }

    pub fn forget_failed(&mut self) {
        self.failed.clear();
    }

    /// Whether every request that was taken has been answered.
    pub fn is_idle(&self) -> bool {
        self.engine.in_flight() == 0 && self.failed.is_empty()
    }

    /// Requests that wait for a retry are in no queue any more, so a snapshot would lose them.
    pub fn check_savable(&self) -> io::Result<()> {
        if self.failed.is_empty() {
            return Ok(());
        }
        Err(io::Error::other(
            "requests wait for a disk error to be mended; resume first",
        ))
    }

    pub fn start(&mut self, queue: &mut Virtqueue) -> Result<(), DeviceError> {
        self.last_progress = Instant::now();
        let are_stale = std::mem::take(&mut self.failed_are_stale);
        let mut failed = std::mem::take(&mut self.failed).into_iter();
        failed.try_for_each(|request| match are_stale {
            true => T::complete(request, false, queue),
            false => self.submit(request, queue),
        })
    }

    /// Starts the requests that `take` finds, and answers those that have finished.
    ///
    /// `take` is given the disk's size. It answers by itself whatever does not need the disk.
    pub fn process(
        &mut self,
        queue: &mut Virtqueue,
        mut take: impl FnMut(&mut Virtqueue, u64) -> Result<Option<Request<T>>, DeviceError>,
    ) -> Result<(), DeviceError> {
        let mut progressed = self.engine.in_flight() == 0;
        let mut taken = 0;
        while let Some(request) = self.next_request(queue, &mut take)? {
            taken += request.data.len();
            self.submit(request, queue)?;
            if taken >= ROUND_BYTES {
                queue.end_round();
                break;
            }
        }
        self.engine.kick()?;
        while let Some(outcome) = self.engine.pop(false) {
            progressed = true;
            self.finish(outcome, queue)?;
        }
        if progressed && self.engine.in_flight() > 0 {
            self.last_progress = Instant::now();
        }
        Ok(())
    }

    pub fn stop(&mut self, queue: &mut Virtqueue) -> Result<(), DeviceError> {
        // Whatever goes wrong, nothing may be left in flight.
        let mut result = Ok(());
        while let Some(outcome) = self.engine.pop(true) {
            result = result.and(self.finish(outcome, queue));
        }
        result
    }

    /// When the rate limit admits the next request.
    pub fn deadline(&self) -> Option<Instant> {
        self.retry_at
    }

    pub fn health_error(&self) -> Option<String> {
        let waited = self.last_progress.elapsed();
        if !self.failed.is_empty() {
            Some("the host's disk failed a request, and the VM is paused".into())
        } else if self.engine.in_flight() > 0 && waited > STUCK_AFTER {
            Some(format!(
                "the host's disk has finished no request for {} s",
                waited.as_secs()
            ))
        } else {
            None
        }
    }

    fn next_request(
        &mut self,
        queue: &mut Virtqueue,
        take: impl FnOnce(&mut Virtqueue, u64) -> Result<Option<Request<T>>, DeviceError>,
    ) -> Result<Option<Request<T>>, DeviceError> {
        let mut limiter = lock(&self.limiter);
        let admitted = limiter.admits();
        self.retry_at = limiter.deadline();
        if !admitted || !self.failed.is_empty() {
            return Ok(None);
        }
        let request = take(queue, self.engine.disk.size())?;
        Ok(request.inspect(|request| limiter.charge(request.data.len())))
    }

    fn submit(&mut self, request: Request<T>, queue: &mut Virtqueue) -> Result<(), DeviceError> {
        let more_follow = request.data.len() <= BATCHED_LEN && queue.has_more()?;
        self.engine
            .submit(request, more_follow)
            .map_or(Ok(()), |outcome| self.finish(outcome, queue))
    }

    fn finish(
        &mut self,
        (request, result): Outcome<T>,
        queue: &mut Virtqueue,
    ) -> Result<(), DeviceError> {
        let Err(error) = result else {
            count(&request, queue);
            return T::complete(request, true, queue);
        };
        // Trying again mends neither a corrupt image nor a flush that has already lost data.
        let retryable =
            error.raw_os_error().is_some() || error.kind() == io::ErrorKind::StorageFull;
        let pause = self.pause_on_error && retryable;
        if !pause || self.failed.is_empty() {
            self.context.events.report(MachineEvent::DiskError {
                drive_id: self.drive_id.clone(),
                error: error.to_string(),
                pause,
            });
        }
        if pause {
            self.failed.push(request);
            return Ok(());
        }
        T::complete(request, false, queue)
    }
}

/// Adds a request that has succeeded to its queue's totals.
fn count<T>(Request { info, data }: &Request<T>, queue: &Virtqueue) {
    let [reads, writes, flushes, discards] = &queue.counters.disk;
    let (counters, bytes) = match info.operation {
        Operation::Read(_) => (reads, data.len()),
        Operation::Write(_) => (writes, data.len()),
        Operation::WriteZeroes { len, .. } => (writes, len as usize),
        Operation::Flush => (flushes, 0),
        Operation::Discard { len, .. } => (discards, len as usize),
    };
    counters.count(bytes, info.started.elapsed());
}

pub(super) fn uses_ring(config: &spec::Drive) -> bool {
    config.io_engine != Some(IoEngine::Sync)
}

/// An engine for [`DriveQueue::set_engine`]. A confined worker cannot make one.
pub(super) fn new_engine<T: Reply>(image: &Image, use_ring: bool) -> io::Result<Engine<T>> {
    let mut engine = Engine::new(image.disk.clone())?;
    if use_ring {
        engine.add_ring();
    }
    Ok(engine)
}

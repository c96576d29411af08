//! Serves one queue of a drive, and decides what a host error means to the guest.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use virtio_bindings::virtio_blk::*;

use super::engine::Engine;
use super::pool::Outcome;
use super::request::{Operation, Request};
use crate::lock;
use crate::platform::{Report, Role};
use crate::rate::Limiter;
use crate::virtio::poller::Poller;
use crate::virtio::worker::Backend;
use crate::virtio::{Fault, Link, Virtqueue, has_feature};

/// With requests in flight and none finished for this long, the drive counts as stuck.
const STUCK_AFTER: Duration = Duration::from_secs(30);

/// After this much data, the worker looks at its other duties.
const ROUND_BYTES: usize = 4 << 20;
/// For a larger read, the system call is too small a part of the work to be worth sharing.
const BATCHED_LEN: usize = 32 << 10;

#[derive(Clone)]
pub struct Settings {
    pub drive_id: String,
    pub serial: String,
    pub read_only: bool,
    pub has_cache: bool,
    pub pause_on_error: bool,
    pub use_ring: bool,
}

pub struct BlockQueue {
    link: Arc<Link>,
    settings: Settings,
    engine: Engine,
    limiter: Arc<Mutex<Limiter>>,
    retry_at: Option<Instant>,
    write_through: bool,
    /// Requests that the host failed, to be tried again when the VM resumes.
    failed: Vec<Request>,
    last_progress: Instant,
}

impl BlockQueue {
    pub fn new(
        link: Arc<Link>,
        settings: Settings,
        engine: Engine,
        limiter: Arc<Mutex<Limiter>>,
    ) -> Self {
        let (failed, last_progress) = (Vec::new(), Instant::now());
        Self {
            link,
            settings,
            engine,
            limiter,
            retry_at: None,
            write_through: false,
            failed,
            last_progress,
        }
    }

    pub fn set_engine(&mut self, engine: Engine, poller: &mut Poller) -> io::Result<()> {
        // Requests that wait for a retry were checked against the old size.
        if engine.disk.size() < self.engine.disk.size() {
            self.failed.iter_mut().for_each(|request| {
                request.ticket.operation = Operation::Refuse(VIRTIO_BLK_S_IOERR)
            });
        }
        self.engine.unwatch(poller);
        self.engine = engine;
        self.engine.watch(poller)
    }

    pub fn has_failed(&self) -> bool {
        !self.failed.is_empty()
    }

    pub fn forget_failed(&mut self) {
        self.failed.clear();
    }

    fn submit(&mut self, request: Request, queue: &mut Virtqueue) -> Result<(), Fault> {
        match request.ticket.operation {
            Operation::Refuse(status) => request.complete(status, queue),
            Operation::Identify => {
                let data = request.data.narrow(0..VIRTIO_BLK_ID_BYTES as usize);
                data.zero();
                data.write(0, self.settings.serial.as_bytes());
                Request { data, ..request }.complete(VIRTIO_BLK_S_OK, queue)
            }
            _ => {
                let more_follow = request.data.len() <= BATCHED_LEN && queue.has_more()?;
                self.engine
                    .submit(request, more_follow)
                    .map_or(Ok(()), |outcome| self.finish(outcome, queue))
            }
        }
    }

    fn finish(&mut self, (request, result): Outcome, queue: &mut Virtqueue) -> Result<(), Fault> {
        let Err(error) = result else {
            return request.complete(VIRTIO_BLK_S_OK, queue);
        };
        // Trying again mends neither a corrupt image nor a flush that has already lost data.
        let mendable = error.raw_os_error().is_some() || error.kind() == io::ErrorKind::StorageFull;
        let pause = self.settings.pause_on_error && mendable;
        if !(pause && self.has_failed()) {
            let (drive_id, error) = (self.settings.drive_id.clone(), error.to_string());
            self.link.platform.report(Report::DiskError {
                drive_id,
                error,
                pause,
            });
        }
        if pause {
            self.failed.push(request);
            return Ok(());
        }
        request.complete(VIRTIO_BLK_S_IOERR, queue)
    }

    fn next_request(&mut self, queue: &mut Virtqueue) -> Result<Option<Request>, Fault> {
        let mut limiter = lock(&self.limiter);
        let admitted = limiter.admits();
        self.retry_at = limiter.deadline();
        if !admitted || self.has_failed() {
            return Ok(None);
        }
        let Some(chain) = queue.pop()? else {
            return Ok(None);
        };
        let mut request = Request::parse(chain, self.engine.disk.size(), self.settings.read_only)?;
        request.ticket.write_through = self.write_through;
        limiter.charge(request.data.len());
        Ok(Some(request))
    }
}

impl Backend for BlockQueue {
    const ROLE: Role = Role::Disk;

    fn prepare(&mut self, poller: &mut Poller) -> io::Result<()> {
        if self.settings.use_ring {
            self.engine.add_ring();
        }
        self.engine.watch(poller)
    }

    fn start(&mut self, features: u64, queues: &mut [Virtqueue]) -> Result<(), Fault> {
        self.write_through = self.settings.has_cache && !has_feature(features, VIRTIO_BLK_F_FLUSH);
        self.last_progress = Instant::now();
        std::mem::take(&mut self.failed)
            .into_iter()
            .try_for_each(|request| self.submit(request, &mut queues[0]))
    }

    fn process(&mut self, queues: &mut [Virtqueue], _: &mut Poller) -> Result<(), Fault> {
        let queue = &mut queues[0];
        let mut progressed = self.engine.in_flight() == 0;
        let mut taken = 0;
        while let Some(request) = self.next_request(queue)? {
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

    fn stop(&mut self, queues: &mut [Virtqueue]) -> Result<(), Fault> {
        // Whatever goes wrong, nothing may be left in flight.
        let mut result = Ok(());
        while let Some(outcome) = self.engine.pop(true) {
            result = result.and(self.finish(outcome, &mut queues[0]));
        }
        result
    }

    fn deadline(&self) -> Option<Instant> {
        self.retry_at
    }

    fn trouble(&self) -> Option<String> {
        let waited = self.last_progress.elapsed();
        if self.has_failed() {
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
}

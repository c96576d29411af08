//! Picks the quickest way to carry out a request without holding up the others.
//!
//! A buffered write to a raw disk, or a read that caches can answer, is done on the spot. Small
//! reads of a raw disk that come together, and its other reads and writes, go to io_uring, many in
//! one system call. Everything else, and whatever those two fail at, goes to threads.

mod pool;
mod request;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use pool::Pool;
pub use request::{Operation, Outcome, Request, RequestInfo};

use super::Disk;
use crate::sys::{Direction, Ring};

/// Carries out the requests of one queue on a disk. Each carries a `T` for its device.
pub struct Engine<T> {
    pub disk: Arc<dyn Disk>,
    ring: Option<Ring<RequestInfo<T>>>,
    pool: Pool<T>,
}

impl<T: Send + 'static> Engine<T> {
    pub fn new(disk: Arc<dyn Disk>) -> io::Result<Self> {
        Ok(Self {
            pool: Pool::new(disk.clone())?,
            disk,
            ring: None,
        })
    }

    /// A confined worker cannot do this.
    pub fn add_ring(&mut self) {
        // On a tmpfs, io_uring would only hand each request to a thread of the kernel's.
        let Some(raw) = self.disk.as_raw().filter(|raw| !raw.is_in_memory()) else {
            return;
        };
        self.ring = Ring::new(raw.file())
            .inspect_err(|error| {
                log::info!("io_uring is not available, so threads do its work: {error}")
            })
            .ok();
    }

    /// What becomes readable when `pop` has something.
    pub fn completion_sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let ring = self.ring.as_ref().map(Ring::as_fd);
        ring.into_iter().chain([self.pool.notifier.as_fd()])
    }

    pub fn in_flight(&self) -> usize {
        self.pool.in_flight + self.ring.as_ref().map_or(0, Ring::in_flight)
    }

    /// Returns the outcome if it is known at once. Otherwise `pop` has it, after `kick`.
    pub fn submit(&mut self, request: Request<T>, more_follow: bool) -> Option<Outcome<T>> {
        let Request { info, data } = &request;
        if let Operation::Read(offset) = info.operation
            && !(more_follow && self.ring.is_some())
            && self.disk.read_cached(offset, data)
        {
            return Some((request, Ok(())));
        }
        let plain = match (self.disk.as_raw(), info.operation) {
            (Some(raw), Operation::Read(offset)) => Some((raw, Direction::Read, offset)),
            (Some(raw), Operation::Write(offset))
                if !info.write_through && !raw.has_large_blocks() =>
            {
                Some((raw, Direction::Write, offset))
            }
            _ => None,
        };
        if let Some((raw, direction, offset)) = plain.filter(|(raw, _, at)| raw.accepts(*at, data))
        {
            if matches!(direction, Direction::Write) && !raw.is_direct() {
                let result = raw.write(offset, data);
                return Some((request, result));
            }
            if let Some(ring) = self.ring.as_mut().filter(|ring| ring.has_room()) {
                ring.push(direction, offset, request.data, request.info);
                return None;
            }
        }
        self.pool.submit(request);
        None
    }

    /// Hands the ring's new requests to the kernel, all in one call.
    pub fn kick(&mut self) -> io::Result<()> {
        self.ring.iter_mut().try_for_each(Ring::submit)
    }

    /// A finished request. With `wait`, it is `None` only when nothing is in flight.
    pub fn pop(&mut self, wait: bool) -> Option<Outcome<T>> {
        while let Some(ring) = self.ring.as_mut().filter(|ring| ring.in_flight() > 0) {
            match ring.pop() {
                Some((data, info, moved)) if moved == Some(data.len()) => {
                    if let (Operation::Write(offset), Some(raw)) =
                        (info.operation, self.disk.as_raw())
                    {
                        raw.write_log.record(offset, data.len() as u64);
                    }
                    return Some((Request { info, data }, Ok(())));
                }
                // A thread finishes a short transfer, or finds the error.
                Some((data, info, _)) => self.pool.submit(Request { info, data }),
                None if wait => ring.wait(),
                None => break,
            }
        }
        self.pool.pop(wait)
    }
}

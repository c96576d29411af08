//! Picks the quickest way to carry out a request without holding up the others.
//!
//! A buffered write, or a lone read that the page cache can answer, is done on the spot. Other reads
//! and writes of a raw disk go to io_uring, many in one system call. Everything else, and whatever
//! those two fail at, goes to threads.

use std::io;
use std::sync::Arc;

use event_manager::EventSet;

use super::pool::{Outcome, Pool};
use super::request::{Operation, Request, Ticket};
use crate::disk::Disk;
use crate::sys::{Direction, Ring};
use crate::virtio::poller::Poller;

pub struct Engine {
    pub disk: Arc<dyn Disk>,
    ring: Option<Ring<Ticket>>,
    pool: Pool,
    supports_nowait: bool,
}

impl Engine {
    pub fn new(disk: Arc<dyn Disk>) -> io::Result<Self> {
        Ok(Self {
            pool: Pool::new(disk.clone())?,
            disk,
            ring: None,
            supports_nowait: true,
        })
    }

    /// A confined worker cannot do this.
    pub fn add_ring(&mut self) {
        let Some(raw) = self.disk.as_raw() else {
            return;
        };
        self.ring = Ring::new(raw.file())
            .inspect_err(|error| {
                log::info!("io_uring is not available, so threads do its work: {error}")
            })
            .ok();
    }

    pub fn watch(&self, poller: &mut Poller) -> io::Result<()> {
        self.ring
            .iter()
            .try_for_each(|ring| poller.watch(ring, Poller::WAKE, EventSet::IN))?;
        poller.watch(&self.pool.bell, Poller::WAKE, EventSet::IN)
    }

    pub fn unwatch(&self, poller: &mut Poller) {
        self.ring.iter().for_each(|ring| poller.unwatch(ring));
        poller.unwatch(&self.pool.bell);
    }

    pub fn in_flight(&self) -> usize {
        self.pool.in_flight + self.ring.as_ref().map_or(0, Ring::in_flight)
    }

    /// Returns the outcome if it is known at once. Otherwise `pop` has it, after `kick`.
    pub fn submit(&mut self, request: Request, more_follow: bool) -> Option<Outcome> {
        let Request { ticket, data } = &request;
        let plain = match (self.disk.as_raw(), ticket.operation) {
            (Some(raw), Operation::Read(offset)) => Some((raw, Direction::Read, offset)),
            (Some(raw), Operation::Write(offset))
                if !ticket.write_through && !raw.has_large_blocks() =>
            {
                Some((raw, Direction::Write, offset))
            }
            _ => None,
        };
        if let Some((raw, direction, offset)) = plain.filter(|(raw, _, at)| raw.accepts(*at, data))
        {
            match direction {
                _ if raw.is_direct() => {}
                Direction::Write => {
                    let result = raw.write(offset, data);
                    return Some((request, result));
                }
                Direction::Read
                    if self.supports_nowait && !(more_follow && self.ring.is_some()) =>
                {
                    match data.fill_from(raw.file(), Some(offset), libc::RWF_NOWAIT) {
                        Ok(read) if read == data.len() => return Some((request, Ok(()))),
                        Ok(_) => {}
                        Err(error) => {
                            self.supports_nowait = error.kind() != io::ErrorKind::Unsupported
                        }
                    }
                }
                Direction::Read => {}
            }
            if let Some(ring) = self.ring.as_mut().filter(|ring| ring.has_room()) {
                ring.push(direction, offset, request.data, request.ticket);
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
    pub fn pop(&mut self, wait: bool) -> Option<Outcome> {
        while let Some(ring) = self.ring.as_mut().filter(|ring| ring.in_flight() > 0) {
            match ring.pop() {
                Some((data, ticket, moved)) if moved == Some(data.len()) => {
                    return Some((Request { ticket, data }, Ok(())));
                }
                // A thread finishes a short transfer, or finds the error.
                Some((data, ticket, _)) => self.pool.submit(Request { ticket, data }),
                None if wait => ring.wait(),
                None => break,
            }
        }
        self.pool.pop(wait)
    }
}

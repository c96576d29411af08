//! What long work shares with those who watch it: how far it has got, and whether it should stop.

use std::io;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use devices::lock;

/// The shortest time between two calls of the listener.
const REPORT_INTERVAL: Duration = Duration::from_millis(250);

/// The progress of one piece of work, in bytes. Any thread can read it, or cancel the work.
pub struct Progress {
    /// Why the work is to stop.
    cancelled: OnceLock<&'static str>,
    counts: Mutex<Counts>,
    listener: Box<dyn Fn(u64, u64) + Send + Sync>,
}

struct Counts {
    done: u64,
    total: u64,
    reported: Instant,
}

impl Progress {
    /// `listener` is told a few times a second how many bytes are done, and of how many.
    pub fn new(listener: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self {
            cancelled: OnceLock::new(),
            counts: Mutex::new(Counts {
                done: 0,
                total: 0,
                reported: Instant::now(),
            }),
            listener: Box::new(listener),
        }
    }

    /// Adds to the work that is to be done.
    pub fn add_total(&self, bytes: u64) {
        lock(&self.counts).total += bytes;
    }

    /// Counts work as done. It fails once the work has been cancelled, which is how the work stops.
    pub fn advance(&self, bytes: u64) -> io::Result<()> {
        let mut counts = lock(&self.counts);
        counts.done += bytes;
        if counts.reported.elapsed() >= REPORT_INTERVAL {
            counts.reported = Instant::now();
            (self.listener)(counts.done, counts.total);
        }
        self.check_cancelled()
    }

    /// Fails once the work has been cancelled.
    pub fn check_cancelled(&self) -> io::Result<()> {
        (self.cancelled.get()).map_or(Ok(()), |reason| Err(io::Error::other(*reason)))
    }

    /// The first reason given stands.
    pub fn cancel(&self, reason: &'static str) {
        self.cancelled.get_or_init(|| reason);
    }

    /// How many bytes are done, and of how many.
    pub fn bytes(&self) -> (u64, u64) {
        let counts = lock(&self.counts);
        (counts.done, counts.total)
    }
}

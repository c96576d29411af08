//! The VM's recent events, for any number of readers.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::{SystemTime, UNIX_EPOCH};

use devices::irq::EventNotifier;
use devices::lock;
use spec::{Event, EventKind};

/// A reader that falls further behind than this misses the oldest.
const HISTORY: usize = 256;

/// The events that a VM has emitted lately.
#[derive(Default)]
pub struct EventLog(Mutex<Log>);

#[derive(Default)]
struct Log {
    recent: VecDeque<Event>,
    forgotten: usize,
    readers: Vec<Weak<EventNotifier>>,
}

impl EventLog {
    pub fn emit(&self, kind: EventKind) {
        let now = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        let mut log = lock(&self.0);
        if log.recent.len() == HISTORY {
            log.recent.pop_front();
            log.forgotten += 1;
        }
        log.recent.push_back(Event {
            time_ms: now.as_millis() as u64,
            kind,
        });
        log.readers
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|notifier| notifier.signal());
    }

    pub fn subscribe(self: &Arc<Self>) -> io::Result<Subscription> {
        let notifier = Arc::new(EventNotifier::new()?);
        let mut log = lock(&self.0);
        log.readers.retain(|reader| reader.strong_count() > 0);
        log.readers.push(Arc::downgrade(&notifier));
        Ok(Subscription {
            log: self.clone(),
            notifier,
            seen: 0,
        })
    }
}

/// One reader's place in the [`EventLog`]. Its descriptor is readable when there is more to `take`.
pub struct Subscription {
    log: Arc<EventLog>,
    notifier: Arc<EventNotifier>,
    seen: usize,
}

impl Subscription {
    /// The events since the last call; at first, the recent history.
    pub fn take(&mut self) -> Vec<Event> {
        self.notifier.clear();
        let log = lock(&self.log.0);
        let skip = self.seen.saturating_sub(log.forgotten);
        self.seen = log.forgotten + log.recent.len();
        log.recent.range(skip..).cloned().collect()
    }
}

impl AsFd for Subscription {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notifier.as_fd()
    }
}

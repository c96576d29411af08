//! The table of open connections, which keeps slow or idle clients from locking others out.

use std::collections::BTreeMap;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use vmm::lock;

use super::response::HttpError;

/// A connection beyond this many evicts the one that has been idle the longest.
const MAX_CONNECTIONS: usize = 128;
/// The most event streams and agent sessions. These are never evicted.
const MAX_STREAMS: usize = 96;

/// What a connection is doing.
#[derive(Clone, Copy, PartialEq)]
pub enum ConnectionState {
    /// The server is waiting for the client to send something.
    Idle,
    /// A route is serving a request.
    Busy,
    /// A route has hijacked the connection.
    Streaming,
}

struct Entry {
    stream: Arc<UnixStream>,
    state: ConnectionState,
    since: Instant,
}

/// The server's open connections, by number.
#[derive(Default)]
pub struct ConnectionTable {
    entries: Mutex<BTreeMap<u64, Entry>>,
    changed: Condvar,
}

impl ConnectionTable {
    /// Adds a connection. Returns `None` if the table is full and no connection is idle.
    pub fn insert(self: &Arc<Self>, number: u64, stream: Arc<UnixStream>) -> Option<Registration> {
        let mut entries = lock(&self.entries);
        if entries.len() >= MAX_CONNECTIONS && !evict_oldest_idle(&mut entries) {
            return None;
        }
        let entry = Entry {
            stream: stream.clone(),
            state: ConnectionState::Idle,
            since: Instant::now(),
        };
        entries.insert(number, entry);
        Some(Registration {
            table: self.clone(),
            number,
            stream,
        })
    }

    /// Closes the connection that has been idle the longest, if any is idle.
    pub fn evict_one(&self) {
        evict_oldest_idle(&mut lock(&self.entries));
    }

    /// Waits until every connection is idle, or until the timeout.
    pub fn wait_until_idle(&self, timeout: Duration) {
        let is_busy = |entries: &mut BTreeMap<u64, Entry>| {
            entries
                .values()
                .any(|entry| entry.state != ConnectionState::Idle)
        };
        drop(
            self.changed
                .wait_timeout_while(lock(&self.entries), timeout, is_busy),
        );
    }
}

/// Returns whether there was one.
fn evict_oldest_idle(entries: &mut BTreeMap<u64, Entry>) -> bool {
    let idle = entries
        .iter()
        .filter(|(_, entry)| entry.state == ConnectionState::Idle);
    let oldest = idle
        .min_by_key(|(_, entry)| entry.since)
        .map(|(number, _)| *number);
    let Some(entry) = oldest.and_then(|number| entries.remove(&number)) else {
        return false;
    };
    // This wakes the connection's thread, which then ends.
    let _ = entry.stream.shutdown(Shutdown::Both);
    true
}

/// A connection's entry in the table, which is removed when this is dropped.
pub struct Registration {
    table: Arc<ConnectionTable>,
    number: u64,
    stream: Arc<UnixStream>,
}

impl Registration {
    pub fn stream(&self) -> &UnixStream {
        &self.stream
    }

    /// Fails if the connection has been evicted, or if there is no room for another stream.
    pub fn set_state(&self, state: ConnectionState) -> Result<(), HttpError> {
        let mut entries = lock(&self.table.entries);
        let alike = entries.values().filter(|entry| entry.state == state);
        if state == ConnectionState::Streaming && alike.count() >= MAX_STREAMS {
            return Err(HttpError::new(
                503,
                format_args!("{MAX_STREAMS} streams are open already"),
            ));
        }
        let entry = entries
            .get_mut(&self.number)
            .ok_or_else(|| HttpError::new(503, "the connection was idle for too long"))?;
        (entry.state, entry.since) = (state, Instant::now());
        self.table.changed.notify_all();
        Ok(())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&self.table.entries).remove(&self.number);
        self.table.changed.notify_all();
    }
}

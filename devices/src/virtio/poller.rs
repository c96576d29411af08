//! A worker's view of its descriptors.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use event_manager::{
    EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberId, SubscriberOps,
};

#[derive(Default)]
struct Ready(Vec<(u32, EventSet)>);

impl MutEventSubscriber for Ready {
    fn init(&mut self, _: &mut EventOps) {}

    fn process(&mut self, events: Events, _: &mut EventOps) {
        self.0.push((events.data(), events.event_set()));
    }
}

/// A worker's epoll set.
///
/// Everything is edge-triggered: a backend notes readiness, and keeps it until a call would block.
/// So an eventfd never needs reading, and a source that cannot be served now costs nothing.
pub(super) struct Poller {
    manager: EventManager<Ready>,
    id: SubscriberId,
}

impl Poller {
    /// The token of a descriptor that only wakes the worker, and brings no `host_event`.
    pub const WAKE: u32 = u32::MAX;
    pub const STREAM: EventSet = EventSet::IN
        .union(EventSet::OUT)
        .union(EventSet::READ_HANG_UP);

    pub fn new() -> io::Result<Self> {
        let mut manager = EventManager::new_with_capacity(32).map_err(io::Error::other)?;
        let id = manager.add_subscriber(Ready::default());
        Ok(Self { manager, id })
    }

    pub fn watch(&mut self, source: impl AsFd, token: u32, events: EventSet) -> io::Result<()> {
        let events = Events::with_data(&source.as_fd(), token, events | EventSet::EDGE_TRIGGERED);
        self.manager
            .event_ops(self.id)
            .and_then(|mut ops| ops.add(events))
            .map_err(io::Error::other)
    }

    /// Must come before the descriptor is closed. It need not be watched.
    pub fn unwatch(&mut self, source: impl AsFd) {
        if let Ok(mut ops) = self.manager.event_ops(self.id) {
            let _ = ops.remove(Events::empty(&source.as_fd()));
        }
    }

    /// Adds what happened to `ready`.
    pub fn wait(&mut self, timeout: Option<Duration>, ready: &mut Vec<(u32, EventSet)>) {
        let milliseconds =
            |timeout: Duration| timeout.as_micros().div_ceil(1000).min(1 << 30) as i32;
        self.manager
            .run_with_timeout(timeout.map_or(-1, milliseconds))
            .and_then(|_| self.manager.subscriber_mut(self.id))
            .map(|subscriber| ready.append(&mut subscriber.0))
            .expect("epoll_wait fails only when misused");
    }
}

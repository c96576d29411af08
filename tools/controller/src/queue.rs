//! The VMs that need to be looked at.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::object::Key;

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// A queue that has each key at most once, and never gives one to two workers at a time.
#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    has_work: Notify,
}

#[derive(Default)]
struct State {
    ready: VecDeque<Key>,
    /// Those in `ready`, and those that go there when their worker is done.
    wanted: HashSet<Key>,
    active: HashSet<Key>,
    timers: HashMap<Key, Instant>,
    last_retry: HashMap<Key, Duration>,
}

impl Queue {
    pub fn add(&self, key: Key) {
        let mut state = self.state.lock().unwrap();
        if state.wanted.insert(key.clone()) && !state.active.contains(&key) {
            state.ready.push_back(key);
            self.has_work.notify_one();
        }
    }

    /// A key has one timer, the earliest. Whoever needs a later one asks again then.
    pub fn add_after(&'static self, key: Key, delay: Duration) {
        let due = Instant::now() + delay;
        let timers = &mut self.state.lock().unwrap().timers;
        if timers.get(&key).is_some_and(|earlier| *earlier <= due) {
            return;
        }
        timers.insert(key.clone(), due);
        tokio::spawn(async move {
            sleep_until(due).await;
            let mut state = self.state.lock().unwrap();
            if state.timers.get(&key) == Some(&due) {
                state.timers.remove(&key);
                drop(state);
                self.add(key);
            }
        });
    }

    /// The next key, which is the caller's until [`Self::finish`].
    pub async fn take(&self) -> Key {
        loop {
            let added = self.has_work.notified();
            {
                let mut state = self.state.lock().unwrap();
                if let Some(key) = state.ready.pop_front() {
                    state.wanted.remove(&key);
                    state.active.insert(key.clone());
                    return key;
                }
            }
            added.await;
        }
    }

    /// After a failure the key comes back, later each time.
    pub fn finish(&'static self, key: Key, has_failed: bool) {
        let mut state = self.state.lock().unwrap();
        state.active.remove(&key);
        if state.wanted.contains(&key) {
            state.ready.push_back(key.clone());
            self.has_work.notify_one();
        }
        let last = state.last_retry.remove(&key);
        if has_failed {
            let delay = last.map_or(FIRST_RETRY, |last| LONGEST_RETRY.min(2 * last));
            state.last_retry.insert(key.clone(), delay);
            drop(state);
            self.add_after(key, delay);
        }
    }
}

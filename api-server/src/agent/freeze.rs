//! Freezes the guest's file systems, and thaws them again if the client does not.
//!
//! The deadline is kept here because the client, such as a backup's hook, may die at any moment.

use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use protocol::api::FaultKind;
use protocol::command::{Freeze, Thaw};

use super::client::Agent;
use super::error::Result;

const THAW_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// For an agent that does not answer. Time in which the VM is paused does not count.
const MAX_THAW_ATTEMPTS: u32 = 10;

/// What the VMM has last done to the guest's file systems.
#[derive(Default)]
pub struct Freezer {
    /// It stays locked during a freeze or a thaw, so that they happen in the order recorded.
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Thawed,
    Frozen {
        thaw_at: Option<Instant>,
    },
}

impl Agent {
    /// Gives the number of file systems that were frozen.
    pub fn freeze(
        self: &Arc<Self>,
        thaw_after: Option<Duration>,
        deadline: Instant,
    ) -> Result<u32> {
        let mut state = self.freezer.state.lock().unwrap();
        let result = self.call(&Freeze {}, deadline);
        // A freeze that has not been answered in time may still take effect.
        let may_be_frozen = match &result {
            Ok(_) => true,
            Err(_) => *state == State::Thawed && Instant::now() >= deadline,
        };
        if may_be_frozen {
            let thaw_at = thaw_after.map(|time| Instant::now() + time);
            *state = State::Frozen { thaw_at };
            self.freezer.changed.notify_all();
            if let Some(time) = thaw_at {
                self.in_background(move |agent| agent.thaw_at(time));
            }
        }
        result
    }

    /// Gives the number of file systems that were thawed.
    pub fn thaw(&self, deadline: Instant) -> Result<u32> {
        let mut state = self.freezer.state.lock().unwrap();
        let count = self.call(&Thaw {}, deadline)?;
        *state = State::Thawed;
        self.freezer.changed.notify_all();
        Ok(count)
    }

    /// Whether the guest was frozen through this VMM, and has not been thawed since.
    pub fn is_frozen(&self) -> bool {
        *self.freezer.state.lock().unwrap() != State::Thawed
    }

    /// Thaws the guest at `time`, unless it has been thawed, or frozen anew, by then.
    fn thaw_at(&self, time: Instant) {
        let Freezer { state, changed } = &self.freezer;
        let ours = State::Frozen {
            thaw_at: Some(time),
        };
        let (mut delay, mut attempts) = (time.saturating_duration_since(Instant::now()), 0);
        loop {
            let (mut state, _) = changed
                .wait_timeout_while(state.lock().unwrap(), delay, |state| *state == ours)
                .unwrap();
            if *state != ours {
                return;
            }
            delay = RETRY_INTERVAL;
            if self.is_guest_unavailable() {
                continue;
            }
            attempts += 1;
            match self.call(&Thaw {}, Instant::now() + THAW_TIMEOUT) {
                Ok(_) => {
                    *state = State::Thawed;
                    return log::warn!("thawed the guest's file systems at their deadline");
                }
                Err(error)
                    if error.kind == FaultKind::Unreachable && attempts < MAX_THAW_ATTEMPTS => {}
                Err(error) => return log::error!("cannot thaw the guest's file systems: {error}"),
            }
        }
    }
}

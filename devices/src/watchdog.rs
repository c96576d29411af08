//! The watchdog timer of Intel's 6300ESB, which Linux drives with `i6300esb`.
//!
//! It counts down in two stages, and the guest reloads it to show that it is alive. The interrupt
//! that the chip can raise between the stages is left out, since no driver uses it.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::bus::{read_bytes, value_of};
use crate::device::Device;
use crate::event::{EventSink, MachineEvent};
use crate::lock;
use crate::pci::{Bar, BarKind, ConfigSpace, Identity, PciFunction};
use crate::state::{State, Versioned};
use crate::thread::{Thread, ThreadRole};

// In configuration space.
const CONFIG: usize = 0x60;
const CONFIG_FAST_CLOCK: u64 = 1 << 2;
const CONFIG_NO_OUTPUT: u64 = 1 << 5;
const CONTROL: usize = 0x68;
const CONTROL_LOCKED: u64 = 1 << 0;
const CONTROL_ENABLED: u64 = 1 << 1;

// In the BAR.
const FIRST_PRELOAD: u64 = 0x00;
const SECOND_PRELOAD: u64 = 0x04;
const RELOAD: u64 = 0x0c;
const RELOAD_TIMER: u64 = 1 << 8;
/// Reads as set after a time-out, and is cleared by writing it.
const RELOAD_TIMED_OUT: u64 = 1 << 9;
/// Writing these to `RELOAD` lets one other write through, so that a stray one does no harm.
const UNLOCK_SEQUENCE: [u64; 2] = [0x80, 0x86];

const MAX_PRELOAD: u32 = 0xf_ffff;
const PCI_CLOCK_PERIOD: Duration = Duration::from_nanos(30);

/// The saved state of a [`Watchdog`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WatchdogState {
    config_space: Vec<u8>,
    preloads: [u32; 2],
    /// How much of `UNLOCK_SEQUENCE` has been written.
    unlock_step: usize,
    timed_out: bool,
    /// What the guest had left when the countdown was last set or paused, if it is counting.
    remaining: Option<Duration>,
}

impl Versioned for WatchdogState {}

struct Chip {
    space: ConfigSpace,
    state: WatchdogState,
    /// When `remaining` was true. It is `None` while the VM is paused, which the guest cannot help.
    counting_since: Option<Instant>,
}

impl Chip {
    fn has(&self, register: usize, bit: u64) -> bool {
        self.space.get(register, 1) & bit != 0
    }

    fn deadline(&self) -> Option<Instant> {
        self.counting_since?.checked_add(self.state.remaining?)
    }

    /// Starts both stages afresh, or stops them if the timer is not enabled.
    fn reload(&mut self) {
        let clocks_per_tick = if self.has(CONFIG, CONFIG_FAST_CLOCK) {
            1 << 5
        } else {
            1 << 15
        };
        let ticks: u32 = self
            .state
            .preloads
            .iter()
            .map(|ticks| ticks & MAX_PRELOAD)
            .sum();
        let timeout = PCI_CLOCK_PERIOD * clocks_per_tick * ticks;
        self.state.remaining = self.has(CONTROL, CONTROL_ENABLED).then_some(timeout);
        self.counting_since = self.counting_since.map(|_| Instant::now());
    }

    /// Returns whether the time has run out, and the guest wants that acted on.
    fn expire(&mut self) -> bool {
        if self
            .deadline()
            .is_none_or(|deadline| deadline > Instant::now())
        {
            return false;
        }
        (self.state.remaining, self.state.timed_out) = (None, true);
        !self.has(CONFIG, CONFIG_NO_OUTPUT)
    }

    fn write_config(&mut self, offset: usize, data: &[u8]) {
        let control = self.space.get(CONTROL, 1);
        self.space.write(offset, data);
        // A driver that was told never to stop the timer locks it until the next reset.
        if control & CONTROL_LOCKED != 0 {
            self.space.set(CONTROL, &[control as u8]);
        } else if (control ^ self.space.get(CONTROL, 1)) & CONTROL_ENABLED != 0 {
            self.reload();
        }
    }

    fn write_register(&mut self, offset: u64, value: u64) {
        let step = std::mem::take(&mut self.state.unlock_step);
        match (offset, UNLOCK_SEQUENCE.get(step)) {
            (RELOAD, Some(expected)) if value == *expected => self.state.unlock_step = step + 1,
            (RELOAD, _) if value == UNLOCK_SEQUENCE[0] => self.state.unlock_step = 1,
            (FIRST_PRELOAD, None) => self.state.preloads[0] = value as u32,
            (SECOND_PRELOAD, None) => self.state.preloads[1] = value as u32,
            (RELOAD, None) => {
                self.state.timed_out &= value & RELOAD_TIMED_OUT == 0;
                if value & RELOAD_TIMER != 0 {
                    self.reload();
                }
            }
            _ => {}
        }
    }
}

/// What the timer's thread is woken for.
enum Wakeup {
    DeadlineChanged,
    HealthCheck(Sender<Result<(), String>>),
    Exit,
}

/// A PCI device that reports a guest which has stopped reloading it.
pub struct Watchdog {
    chip: Arc<Mutex<Chip>>,
    timer: Sender<Wakeup>,
}

impl Watchdog {
    /// Also returns the thread that waits for the time to run out.
    pub fn new(
        bar_address: Option<u64>,
        events: Arc<dyn EventSink>,
        saved: Option<WatchdogState>,
    ) -> (Self, Thread) {
        let mut space = ConfigSpace::new(&Identity {
            vendor: 0x8086,
            device: 0x25ab,
            revision: 0,
            class: 0x08_8000,
            subsystem: None,
        });
        space.add_bar(0, BarKind::Memory32, 0x10);
        space.allow(CONFIG, &[0x27]);
        space.allow(CONTROL, &[0x07]);
        if let Some(address) = bar_address {
            space.assign_bar(0, address);
        }
        let state = saved.unwrap_or(WatchdogState {
            config_space: Vec::new(),
            preloads: [MAX_PRELOAD; 2],
            unlock_step: 0,
            timed_out: false,
            remaining: None,
        });
        space.write(0, &state.config_space);
        let chip = Arc::new(Mutex::new(Chip {
            space,
            state,
            counting_since: None,
        }));

        let (timer, wakeups) = mpsc::channel();
        let (probed, timed) = (timer.clone(), chip.clone());
        let thread = Thread {
            name: "watchdog".into(),
            role: ThreadRole::Device,
            probe: Arc::new(move || {
                let (reply, answer) = mpsc::channel();
                let _ = probed.send(Wakeup::HealthCheck(reply));
                answer
            }),
            body: Box::new(move |confine| {
                confine();
                run_timer(&timed, &wakeups, &*events);
            }),
        };
        (Self { chip, timer }, thread)
    }

    /// Changes the chip. The thread is woken only if it would otherwise sleep too long, so a guest
    /// that reloads in a loop fills no queue.
    fn update(&self, change: impl FnOnce(&mut Chip)) {
        let mut chip = lock(&self.chip);
        let before = chip.deadline();
        change(&mut chip);
        if chip
            .deadline()
            .is_some_and(|after| before.is_none_or(|before| after < before))
        {
            let _ = self.timer.send(Wakeup::DeadlineChanged);
        }
    }
}

fn run_timer(chip: &Mutex<Chip>, wakeups: &mpsc::Receiver<Wakeup>, events: &dyn EventSink) {
    loop {
        let deadline = lock(chip).deadline();
        let wait = deadline.map_or(Duration::MAX, |at| {
            at.saturating_duration_since(Instant::now())
        });
        match wakeups.recv_timeout(wait) {
            Ok(Wakeup::HealthCheck(reply)) => drop(reply.send(Ok(()))),
            Ok(Wakeup::Exit) | Err(RecvTimeoutError::Disconnected) => return,
            Ok(Wakeup::DeadlineChanged) | Err(RecvTimeoutError::Timeout) => {}
        }
        if lock(chip).expire() {
            events.report(MachineEvent::WatchdogExpired);
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = self.timer.send(Wakeup::Exit);
    }
}

impl PciFunction for Watchdog {
    fn read_config(&self, offset: usize, data: &mut [u8]) {
        lock(&self.chip).space.read(offset, data);
    }

    fn write_config(&self, offset: usize, data: &[u8]) {
        self.update(|chip| chip.write_config(offset, data));
    }

    fn bars(&self) -> Vec<Bar> {
        lock(&self.chip).space.bars()
    }

    fn read_bar(&self, _: usize, offset: u64, data: &mut [u8]) {
        if offset == RELOAD && lock(&self.chip).state.timed_out {
            read_bytes(&RELOAD_TIMED_OUT.to_le_bytes(), 0, data);
        }
    }

    fn write_bar(&self, _: usize, offset: u64, data: &[u8]) {
        self.update(|chip| chip.write_register(offset, value_of(data)));
    }
}

impl Device for Watchdog {
    fn pause(&self) {
        let chip = &mut *lock(&self.chip);
        if let Some(since) = chip.counting_since.take() {
            chip.state.remaining = chip
                .state
                .remaining
                .map(|left| left.saturating_sub(since.elapsed()));
        }
    }

    fn resume(&self) {
        self.update(|chip| chip.counting_since = chip.counting_since.or(Some(Instant::now())));
    }

    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        let chip = lock(&self.chip);
        let config_space = chip.space.save();
        state.put(
            id,
            &WatchdogState {
                config_space,
                ..chip.state.clone()
            },
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::IgnoreEvents;

    fn unlocked_write(watchdog: &Watchdog, offset: u64, value: u32) {
        for word in UNLOCK_SEQUENCE {
            watchdog.write_bar(0, RELOAD, &[word as u8, 0]);
        }
        watchdog.write_bar(0, offset, &value.to_le_bytes());
    }

    #[test]
    fn only_unlocked_writes_set_the_time_and_a_locked_timer_cannot_be_stopped() {
        let (watchdog, _thread) = Watchdog::new(None, Arc::new(IgnoreEvents), None);
        let remaining = || lock(&watchdog.chip).state.remaining;
        for preload in [FIRST_PRELOAD, SECOND_PRELOAD] {
            unlocked_write(&watchdog, preload, 500);
            watchdog.write_bar(0, preload, &[1, 0, 0, 0]);
        }
        assert_eq!(remaining(), None);
        watchdog.write_config(CONTROL, &[(CONTROL_ENABLED | CONTROL_LOCKED) as u8]);
        watchdog.write_config(CONTROL, &[0]);
        assert_eq!(remaining(), Some(Duration::from_micros(983_040)));
        // It has never been resumed, so no time counts against the guest.
        assert_eq!(lock(&watchdog.chip).deadline(), None);
    }
}

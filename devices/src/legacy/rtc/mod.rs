//! An MC146818 real-time clock and its CMOS memory.
//!
//! The clock is the host's, in UTC, plus whatever offset the guest has set. Nothing ticks: the
//! interrupt flags are worked out from the time that has passed whenever someone looks, and a timer
//! runs only while the guest waits for an interrupt.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::time::{Duration, UNIX_EPOCH};

use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use serde::{Deserialize, Serialize};
use time::{Date, Month, UtcDateTime};

use crate::bus::BusDevice;
use crate::device::Device;
use crate::irq::EventNotifier;
use crate::lock;
use crate::state::{State, Versioned};

const SECONDS: usize = 0x00;
const MINUTES: usize = 0x02;
const HOURS: usize = 0x04;
const WEEKDAY: usize = 0x06;
const DAY: usize = 0x07;
const MONTH: usize = 0x08;
const YEAR: usize = 0x09;
const CENTURY: usize = Rtc::CENTURY as usize;
const REGISTER_A: usize = 0x0a;
const REGISTER_B: usize = 0x0b;
const REGISTER_C: usize = 0x0c;
const REGISTER_D: usize = 0x0d;
/// Where SeaBIOS looks for the number of processors, less one.
const EXTRA_CPUS: usize = 0x5f;
/// Where OVMF looks for the end of the memory below 4 GiB, in steps of 64 KiB from 16 MiB.
const LOW_MEMORY: usize = 0x34;
const CMOS_LEN: usize = 128;

const A_UPDATING: u8 = 0x80;
const A_DIVIDER_RESET: u8 = 0x60;
const A_RATE: u8 = 0x0f;
const B_SET: u8 = 0x80;
const B_BINARY: u8 = 0x04;
const B_24_HOURS: u8 = 0x02;
const C_INTERRUPT: u8 = 0x80;
const D_TIME_VALID: u8 = 0x80;

// Each cause of an interrupt has this bit as its flag in register C, and as its enable in B.
const PERIODIC: u8 = 0x40;
const ALARM: u8 = 0x20;
const UPDATE_ENDED: u8 = 0x10;
const CAUSES: u8 = PERIODIC | ALARM | UPDATE_ENDED;

/// A field of the alarm that has both these bits set matches any time.
const ALARM_ANY: u8 = 0xc0;

/// Times are in nanoseconds since 1970.
type Nanos = i128;
const SECOND: Nanos = 1_000_000_000;
const DAY_SECONDS: Nanos = 86_400;
/// For this long before each second, the chip warns that the time is about to change.
const UPDATE_WARNING: Nanos = 244_000;

fn host_time() -> Nanos {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as Nanos
}

/// The saved state of an [`Rtc`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RtcState {
    index: u8,
    cmos: Vec<u8>,
    /// How far the guest has set the clock ahead of the host's.
    #[serde(default)]
    offset_seconds: i64,
}

impl Versioned for RtcState {}

impl RtcState {
    pub fn new(cpus: u8, offset_seconds: i64) -> Self {
        let mut cmos = vec![0; CMOS_LEN];
        // A 32,768 Hz crystal, and 1,024 periodic interrupts a second.
        cmos[REGISTER_A] = 0x26;
        cmos[REGISTER_B] = B_24_HOURS;
        cmos[EXTRA_CPUS] = cpus - 1;
        Self {
            index: 0,
            cmos,
            offset_seconds,
        }
    }

    pub fn with_low_memory(mut self, end: u64) -> Self {
        let steps = (end.saturating_sub(16 << 20) >> 16) as u16;
        self.cmos[LOW_MEMORY..][..2].copy_from_slice(&steps.to_le_bytes());
        self
    }

    /// The guest stops the clock while it sets it. The time registers are then plain memory.
    fn is_stopped(&self) -> bool {
        self.cmos[REGISTER_B] & B_SET != 0
            || self.cmos[REGISTER_A] & A_DIVIDER_RESET == A_DIVIDER_RESET
    }

    fn encode(&self, value: u8) -> u8 {
        match self.cmos[REGISTER_B] & B_BINARY {
            0 => value / 10 * 16 + value % 10,
            _ => value,
        }
    }

    fn decoded(&self, register: usize) -> u8 {
        let value = self.cmos[register];
        match self.cmos[REGISTER_B] & B_BINARY {
            0 => value / 16 * 10 + value % 16,
            _ => value,
        }
    }

    /// Brings the time registers up to date.
    fn latch_time(&mut self, host: Nanos) {
        let seconds = ((host / SECOND) as i64).saturating_add(self.offset_seconds);
        let now = UtcDateTime::from_unix_timestamp(seconds).unwrap_or(UtcDateTime::UNIX_EPOCH);
        let year = now.year().max(0);
        for (register, value) in [
            (SECONDS, now.second()),
            (MINUTES, now.minute()),
            (HOURS, now.hour()),
            (WEEKDAY, now.weekday().number_from_sunday()),
            (DAY, now.day()),
            (MONTH, now.month().into()),
            (YEAR, (year % 100) as u8),
            (CENTURY, (year / 100) as u8),
        ] {
            self.cmos[register] = self.encode(value);
        }
    }

    /// Runs the clock on from what the time registers hold, unless that is no date at all.
    fn set_time(&mut self, host: Nanos) {
        let field = |register| i64::from(self.decoded(register));
        let year = (field(CENTURY) * 100 + field(YEAR)) as i32;
        let first_of_month = Month::try_from(self.decoded(MONTH))
            .and_then(|month| Date::from_calendar_date(year, month, 1));
        if let Ok(date) = first_of_month {
            let within = (((field(DAY) - 1) * 24 + field(HOURS)) * 60 + field(MINUTES)) * 60;
            let seconds = date.midnight().as_utc().unix_timestamp() + within + field(SECONDS);
            self.offset_seconds = seconds - (host / SECOND) as i64;
        }
    }

    /// The first moment after `after`, in the host's time, at which `cause` sets its flag.
    fn next(&self, cause: u8, after: Nanos) -> Option<Nanos> {
        let next_second = after / SECOND + 1;
        match cause {
            PERIODIC => {
                let hertz = match self.cmos[REGISTER_A] & A_RATE {
                    0 => return None,
                    rate @ (1 | 2) => 512 >> rate,
                    rate => 65_536 >> rate,
                };
                Some(((after * hertz / SECOND + 1) * SECOND + hertz - 1) / hertz)
            }
            _ if self.is_stopped() => None,
            ALARM => self
                .seconds_to_alarm(next_second + Nanos::from(self.offset_seconds))
                .map(|wait| (next_second + wait) * SECOND),
            _ => Some(next_second * SECOND),
        }
    }

    /// How long after the second `from` the alarm's hour, minute and second first all match.
    fn seconds_to_alarm(&self, from: Nanos) -> Option<Nanos> {
        // Each field of the alarm follows the register that it is compared with.
        let fields = [
            (HOURS + 1, 3600, 24),
            (MINUTES + 1, 60, 60),
            (SECONDS + 1, 1, 60),
        ];
        let (from, mut wait) = (from.rem_euclid(DAY_SECONDS), 0);
        loop {
            let mismatch = fields.into_iter().find(|&(register, unit, count)| {
                self.cmos[register] & ALARM_ANY != ALARM_ANY
                    && (from + wait) / unit % count != self.decoded(register).into()
            });
            match mismatch {
                Some((register, _, count)) if Nanos::from(self.decoded(register)) >= count => {
                    return None;
                }
                Some((_, unit, _)) => wait += unit - (from + wait) % unit,
                None => return Some(wait),
            }
        }
    }
}

struct Chip {
    state: RtcState,
    /// Register C has the flags of all that happened up to this time of the host's.
    flags_time: Nanos,
    /// When the timer is set to expire.
    deadline: Option<Nanos>,
}

impl Chip {
    /// Sets the flags that are due. Returns whether that begins an interrupt.
    fn catch_up(&mut self, host: Nanos) -> bool {
        let since = std::mem::replace(&mut self.flags_time, host);
        for cause in [PERIODIC, ALARM, UPDATE_ENDED] {
            // No alarm can be due within one second, which spares the search on nearly every call.
            let may_be_due = cause != ALARM || since / SECOND != host / SECOND;
            if may_be_due && self.state.next(cause, since).is_some_and(|at| at <= host) {
                self.state.cmos[REGISTER_C] |= cause;
            }
        }
        let cmos = &mut self.state.cmos;
        let was_interrupting = cmos[REGISTER_C] & C_INTERRUPT != 0;
        cmos[REGISTER_C] &= CAUSES;
        let is_interrupting = cmos[REGISTER_C] & cmos[REGISTER_B] != 0;
        cmos[REGISTER_C] |= if is_interrupting { C_INTERRUPT } else { 0 };
        is_interrupting && !was_interrupting
    }

    /// The next interrupt waits until the guest has read the flags of the last, so a guest that
    /// asks for 8,192 a second and ignores them costs nothing.
    fn next_interrupt(&self) -> Option<Nanos> {
        let cmos = &self.state.cmos;
        [PERIODIC, ALARM, UPDATE_ENDED]
            .into_iter()
            .filter(|cause| cmos[REGISTER_B] & cause != 0 && cmos[REGISTER_C] & C_INTERRUPT == 0)
            .filter_map(|cause| self.state.next(cause, self.flags_time))
            .min()
    }

    /// The top bit of the index masks NMIs, and is no part of it.
    fn selected(&self) -> usize {
        usize::from(self.state.index) % CMOS_LEN
    }

    fn read(&mut self) -> u8 {
        let (register, host, state) = (self.selected(), self.flags_time, &mut self.state);
        if !state.is_stopped() {
            state.latch_time(host);
        }
        let is_updating = !state.is_stopped() && host % SECOND >= SECOND - UPDATE_WARNING;
        match register {
            REGISTER_A if is_updating => state.cmos[REGISTER_A] | A_UPDATING,
            REGISTER_A => state.cmos[REGISTER_A] & !A_UPDATING,
            REGISTER_B => state.cmos[REGISTER_B] | B_24_HOURS,
            REGISTER_C => std::mem::take(&mut state.cmos[REGISTER_C]),
            REGISTER_D => D_TIME_VALID,
            _ => state.cmos[register],
        }
    }

    fn write(&mut self, value: u8) {
        let (register, host, state) = (self.selected(), self.flags_time, &mut self.state);
        let was_stopped = state.is_stopped();
        if !was_stopped {
            state.latch_time(host);
        }
        if register != REGISTER_C {
            state.cmos[register] = value;
        }
        let is_time = matches!(register, SECONDS | MINUTES | HOURS | DAY..=YEAR | CENTURY);
        if (was_stopped || is_time) && !state.is_stopped() {
            state.set_time(host);
        }
    }
}

/// The guest's real-time clock, with its periodic, alarm and update interrupts.
///
/// It has no thread. Whoever owns it must call [`Rtc::tick`] when its descriptor is readable.
pub struct Rtc {
    chip: Mutex<Chip>,
    irq: EventNotifier,
    timer: OwnedFd,
}

impl Rtc {
    /// The CMOS register that holds the century.
    pub const CENTURY: u8 = 0x32;

    pub fn new(irq: EventNotifier, mut state: RtcState) -> io::Result<Self> {
        state.cmos.resize(CMOS_LEN, 0);
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Ok(Self {
            chip: Mutex::new(Chip {
                state,
                flags_time: host_time(),
                deadline: None,
            }),
            irq,
            timer: rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?,
        })
    }

    /// How far the guest has set the clock ahead of the host's. That outlasts a reboot.
    pub fn offset_seconds(&self) -> i64 {
        lock(&self.chip).state.offset_seconds
    }

    /// Raises the interrupt if one is due, and sets the timer for the next.
    pub fn tick(&self) {
        let _ = rustix::io::read(&self.timer, &mut [0; 8]);
        self.access(|chip| chip.deadline = None);
    }

    fn access(&self, job: impl FnOnce(&mut Chip)) {
        let (mut chip, host) = (lock(&self.chip), host_time());
        let was_due = chip.catch_up(host);
        job(&mut chip);
        // Enabling a cause whose flag is set already interrupts at once.
        if chip.catch_up(host) || was_due {
            self.irq.signal();
        }
        let deadline = chip.next_interrupt();
        if std::mem::replace(&mut chip.deadline, deadline) != deadline {
            self.set_timer(deadline.map_or(0, |deadline| deadline - host));
        }
    }

    /// A wait of zero stops the timer.
    fn set_timer(&self, wait: Nanos) {
        let setting = Itimerspec {
            it_interval: Timespec::default(),
            it_value: Duration::from_nanos(wait as u64)
                .try_into()
                .unwrap_or_default(),
        };
        rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)
            .expect("timerfd_settime fails only when misused");
    }
}

impl AsFd for Rtc {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}

impl BusDevice for Rtc {
    fn read(&self, offset: u64, data: &mut [u8]) {
        if let (1, [byte]) = (offset, data) {
            self.access(|chip| *byte = chip.read());
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        match (offset, data) {
            (0, &[index]) => lock(&self.chip).state.index = index,
            (1, &[value]) => self.access(|chip| chip.write(value)),
            _ => {}
        }
    }
}

impl Device for Rtc {
    fn pause(&self) {
        if lock(&self.chip).deadline.take().is_some() {
            self.set_timer(0);
        }
    }

    /// An interrupt that was on its way at a snapshot is lost, and no other would follow it.
    fn resume(&self) {
        self.access(|chip| chip.state.cmos[REGISTER_C] &= !C_INTERRUPT);
    }

    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        state.put(id, &lock(&self.chip).state);
        Ok(())
    }
}

#[cfg(test)]
mod tests;

//! An MC146818 clock and its CMOS memory. It shows the host's time in UTC, and never interrupts.

use std::sync::Mutex;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::bus::BusDevice;
use crate::lock;

const REGISTER_A: usize = 0x0a;
const REGISTER_B: usize = 0x0b;
const REGISTER_C: usize = 0x0c;
const REGISTER_D: usize = 0x0d;
/// Where SeaBIOS looks for the number of processors, less one.
const EXTRA_CPUS: usize = 0x5f;

const A_UPDATING: u8 = 0x80;
const B_24_HOURS: u8 = 0x02;
const B_BINARY: u8 = 0x04;
const D_TIME_VALID: u8 = 0x80;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RtcState {
    index: u8,
    cmos: Vec<u8>,
}

pub struct Rtc(Mutex<RtcState>);

impl Rtc {
    pub const CENTURY: u8 = 0x32;

    pub fn new(cpus: u8, saved: Option<RtcState>) -> Self {
        let mut state = saved.unwrap_or_else(|| {
            let mut cmos = vec![0; 128];
            cmos[REGISTER_A] = 0x26;
            cmos[REGISTER_B] = B_24_HOURS;
            cmos[EXTRA_CPUS] = cpus - 1;
            RtcState { index: 0, cmos }
        });
        state.cmos.resize(128, 0);
        Self(Mutex::new(state))
    }

    pub fn save(&self) -> RtcState {
        lock(&self.0).clone()
    }
}

impl RtcState {
    /// The top bit of the index masks NMIs, and is no part of it.
    fn selected(&self) -> usize {
        usize::from(self.index & 0x7f)
    }

    fn register(&self, unix_time: u64) -> u8 {
        let (days, second) = (unix_time / 86_400, unix_time % 86_400);
        let (year, month, day) = date(days);
        let value = match self.selected() {
            0x00 => second % 60,
            0x02 => second / 60 % 60,
            0x04 => second / 3600,
            0x06 => (days + 4) % 7 + 1,
            0x07 => day,
            0x08 => month,
            0x09 => year % 100,
            index if index == usize::from(Rtc::CENTURY) => year / 100,
            REGISTER_A => return self.cmos[REGISTER_A] & !A_UPDATING,
            REGISTER_B => return self.cmos[REGISTER_B] | B_24_HOURS,
            REGISTER_C => return 0,
            REGISTER_D => return D_TIME_VALID,
            index => return self.cmos[index],
        } as u8;
        if self.cmos[REGISTER_B] & B_BINARY == 0 {
            value / 10 * 16 + value % 10
        } else {
            value
        }
    }
}

/// The year, month and day that is `days` after 1 January 1970.
fn date(mut days: u64) -> (u64, u64, u64) {
    let (mut year, mut month) = (1970u64, 1);
    loop {
        let leap =
            year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let length = match month {
            2 => 28 + u64::from(leap),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        };
        if days < length {
            return (year, month, days + 1);
        }
        days -= length;
        (year, month) = (year + month / 12, month % 12 + 1);
    }
}

impl BusDevice for Rtc {
    fn read(&self, offset: u64, data: &mut [u8]) {
        if let (1, [byte]) = (offset, data) {
            let now = SystemTime::now()
                .duration_since(UNIX_EPOCH)
                .unwrap_or_default();
            *byte = lock(&self.0).register(now.as_secs());
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        let mut state = lock(&self.0);
        let selected = state.selected();
        match (offset, data) {
            (0, &[index]) => state.index = index,
            (1, &[value]) => state.cmos[selected] = value,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leap_day_reads_in_bcd() {
        // Thursday 29 February 2024, 23:59:58.
        let read = |index| {
            RtcState {
                index,
                cmos: vec![0; 128],
            }
            .register(1_709_251_198)
        };
        let registers = [Rtc::CENTURY, 9, 8, 7, 6, 4, 2, 0].map(read);
        assert_eq!(registers, [0x20, 0x24, 0x02, 0x29, 0x05, 0x23, 0x59, 0x58]);
    }
}

//! The guest's wall clock.

use std::fs::{self, File};

use protocol::command::Empty;
use rustix::time::{ClockId, Timespec, clock_gettime, clock_settime};
use serde_json::{Value, json};

use crate::error::{Context, Error, Result};
use crate::sys;

const SECOND: i64 = 1_000_000_000;

/// Nanoseconds since 1970.
pub fn now() -> i64 {
    let time = clock_gettime(ClockId::Realtime);
    time.tv_sec
        .saturating_mul(SECOND)
        .saturating_add(time.tv_nsec)
}

pub fn set(time: Option<i64>) -> Result<Empty> {
    let nanoseconds = time.map_or_else(read_rtc, Ok)?;
    let (tv_sec, tv_nsec) = (nanoseconds / SECOND, nanoseconds % SECOND);
    clock_settime(ClockId::Realtime, Timespec { tv_sec, tv_nsec }).context("set the time")?;
    // Many guests have no RTC driver, and the time that programs see is right without it.
    if let (Some(_), Ok(rtc)) = (time, File::open("/dev/rtc0")) {
        let _ = sys::set_rtc(&rtc, tv_sec);
    }
    Ok(Empty {})
}

fn read_rtc() -> Result<i64> {
    let text = fs::read_to_string("/sys/class/rtc/rtc0/since_epoch").context("read the RTC")?;
    let seconds: i64 = text
        .trim()
        .parse()
        .map_err(|_| Error::new("the RTC holds no time"))?;
    Ok(seconds.saturating_mul(SECOND))
}

pub fn zone() -> Result<Value> {
    let zone = sys::time_zone(now() / SECOND);
    let (zone, offset) = zone.ok_or_else(|| Error::new("the time zone is unknown"))?;
    Ok(json!({ "zone": zone, "offset": offset }))
}

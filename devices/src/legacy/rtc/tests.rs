//! The chip, on a clock that the test moves.

use super::*;

/// Thursday 29 February 2024, 23:59:58.
const LEAP_DAY: Nanos = 1_709_251_198 * SECOND;
const DATE_AND_TIME: [usize; 8] = [CENTURY, YEAR, MONTH, DAY, WEEKDAY, HOURS, MINUTES, SECONDS];

fn chip() -> Chip {
    Chip {
        state: RtcState::new(1, 0),
        flags_time: LEAP_DAY,
        deadline: None,
    }
}

fn get(chip: &mut Chip, register: usize) -> u8 {
    chip.state.index = register as u8;
    chip.read()
}

fn set(chip: &mut Chip, register: usize, value: u8) {
    chip.state.index = register as u8;
    chip.write(value);
}

#[test]
fn a_leap_day_reads_in_bcd() {
    let read = DATE_AND_TIME.map(|register| get(&mut chip(), register));
    assert_eq!(read, [0x20, 0x24, 0x02, 0x29, 0x05, 0x23, 0x59, 0x58]);
}

#[test]
fn the_clock_runs_on_from_the_time_that_the_guest_set() {
    let mut chip = chip();
    set(&mut chip, REGISTER_B, B_SET | B_24_HOURS);
    let new_years_eve = [0x19, 0x99, 0x12, 0x31, 0x06, 0x23, 0x59, 0x59];
    for (register, value) in DATE_AND_TIME.into_iter().zip(new_years_eve) {
        set(&mut chip, register, value);
    }
    set(&mut chip, REGISTER_B, B_24_HOURS);
    chip.catch_up(LEAP_DAY + 2 * SECOND);
    let read = DATE_AND_TIME.map(|register| get(&mut chip, register));
    assert_eq!(read, [0x20, 0x00, 0x01, 0x01, 0x07, 0x00, 0x00, 0x01]);
}

#[test]
fn each_cause_interrupts_on_time_and_once_until_its_flag_is_read() {
    let waits = [
        (PERIODIC, 976_563),
        (UPDATE_ENDED, SECOND),
        (ALARM, 3667 * SECOND),
    ];
    for (cause, wait) in waits {
        let mut chip = chip();
        for (field, value) in [(HOURS, 0x01), (MINUTES, 0x01), (SECONDS, 0x05)] {
            set(&mut chip, field + 1, value);
        }
        assert_eq!(chip.next_interrupt(), None);
        set(&mut chip, REGISTER_B, cause | B_24_HOURS);
        assert_eq!(chip.next_interrupt(), Some(LEAP_DAY + wait));
        assert!(!chip.catch_up(LEAP_DAY + wait - 1));
        assert!(chip.catch_up(LEAP_DAY + wait));
        assert_eq!(chip.next_interrupt(), None);

        let flags = C_INTERRUPT | cause;
        assert_eq!(get(&mut chip, REGISTER_C) & flags, flags);
        assert!(chip.next_interrupt() > Some(LEAP_DAY + wait));
    }
}

#[test]
fn an_alarm_matches_any_value_of_an_open_field_and_never_an_impossible_one() {
    for (second, wait) in [(0x30, Some(32 * SECOND)), (0x75, None)] {
        let mut chip = chip();
        for (field, value) in [(HOURS, 0xff), (MINUTES, ALARM_ANY), (SECONDS, second)] {
            set(&mut chip, field + 1, value);
        }
        set(&mut chip, REGISTER_B, ALARM | B_24_HOURS);
        assert_eq!(chip.next_interrupt(), wait.map(|wait| LEAP_DAY + wait));
    }
}

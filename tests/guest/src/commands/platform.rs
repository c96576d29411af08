//! The machine around the virtio devices.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::arch::x86_64::__cpuid_count;

use super::{Arguments, Outcome};
use crate::machine::{Machine, Place};
use crate::serial::{self, println};
use crate::sys::{self, peek, poke};

const RTC_INDEX: u16 = 0x70;
const RTC_DATA: u16 = 0x71;
const PVPANIC: u16 = 0x505;

/// `devices` lists the virtio devices.
pub fn devices(machine: &Machine, _: &mut Arguments) -> Outcome {
    let describe = |(kind, place)| {
        format!(
            "{}/{kind:?}",
            if matches!(place, Place::Pci(_)) {
                "pci"
            } else {
                "mmio"
            }
        )
    };
    Ok(machine
        .devices()
        .into_iter()
        .map(describe)
        .collect::<Vec<_>>()
        .join(" "))
}

/// `memory` lists the RAM above the first MiB, after checking that each range's last word holds a value.
pub fn memory(machine: &Machine, _: &mut Arguments) -> Outcome {
    let ranges: Vec<_> = machine.ram().filter(|range| range.end > 1 << 20).collect();
    let final_qwords = || ranges.iter().map(|range| range.end.min(sys::MAPPED) - 8);
    final_qwords().for_each(|address| poke(address, address));
    final_qwords().for_each(|address| assert_eq!(peek::<u64>(address), address));
    Ok(ranges
        .iter()
        .map(|range| format!("{:x}-{:x}", range.start, range.end))
        .collect::<Vec<_>>()
        .join(" "))
}

/// `cpuid:LEAF:SUBLEAF` prints the four registers.
pub fn cpuid(_: &Machine, arguments: &mut Arguments) -> Outcome {
    let leaf = __cpuid_count(arguments.number() as u32, arguments.number() as u32);
    Ok(format!(
        "{:x} {:x} {:x} {:x}",
        leaf.eax, leaf.ebx, leaf.ecx, leaf.edx
    ))
}

/// `date` prints the real-time clock's year, month and day.
pub fn date(_: &Machine, _: &mut Arguments) -> Outcome {
    let [century, year, month, day] = [0x32, 9, 8, 7].map(|register| {
        sys::port_write(RTC_INDEX, register);
        sys::port_read(RTC_DATA)
    });
    // Binary-coded decimal reads right in hexadecimal.
    Ok(format!("{century:02x}{year:02x}-{month:02x}-{day:02x}"))
}

/// `serial-flood:KIB` prints that many numbered lines of 1 KiB.
pub fn flood(_: &Machine, arguments: &mut Arguments) -> Outcome {
    (0..arguments.number()).for_each(|line| println!("{line:01023}"));
    Ok("ok".into())
}

/// `shell` runs commands from the serial port, one a line, until an empty line.
pub fn shell(machine: &Machine, _: &mut Arguments) -> Outcome {
    loop {
        let line: String = core::iter::repeat_with(serial::read_byte)
            .take_while(|&byte| byte != b'\n')
            .map(char::from)
            .collect();
        if line.is_empty() {
            return Ok("ok".into());
        }
        super::run(machine, &line);
    }
}

/// `pvpanic` reports a kernel panic.
pub fn pvpanic(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    sys::port_write(PVPANIC, 1);
    spin(machine, arguments)
}

/// `spin` never ends.
pub fn spin(_: &Machine, _: &mut Arguments) -> Outcome {
    loop {
        core::hint::spin_loop();
    }
}

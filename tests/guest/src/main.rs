//! A bare-metal guest that starts in milliseconds on any KVM, and does what its command line says.
//!
//! Each word `do=NAME:ARGUMENT:...` runs one of [`commands::ALL`], which prints `NAME: RESULT` on
//! the serial port. After the last, the guest prints `guest: done` and resets the machine.
#![no_std]
#![no_main]
#![deny(unsafe_code)]

extern crate alloc;

mod commands;
mod machine;
mod ring;
mod serial;
mod sys;

use crate::machine::Machine;
use crate::serial::println;

extern "C" fn main(start_info: u64) -> ! {
    println!("guest: ready");
    let machine = Machine::new(start_info);
    for command in machine
        .command_line
        .split_whitespace()
        .filter_map(|word| word.strip_prefix("do="))
    {
        commands::run(&machine, command);
    }
    println!("guest: done");
    reset()
}

/// Pulls the reset line, through the keyboard controller.
fn reset() -> ! {
    sys::port_write(0x64, 0xfe);
    loop {
        core::hint::spin_loop();
    }
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    println!("guest: {info}");
    reset()
}

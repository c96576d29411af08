//! What the guest can be told to do. To add a command, write its function and list it in [`ALL`].

mod bench;
mod block;
mod churn;
mod console;
mod hostile;
mod journal;
mod net;
mod platform;
mod rng;
mod vsock;

use alloc::string::String;
use core::str::Split;

use crate::machine::Machine;
use crate::serial::println;

/// The text that follows `NAME: ` on the serial port, or a driver's error.
type Outcome = virtio_drivers::Result<String>;
type Command = fn(&Machine, &mut Arguments) -> Outcome;

pub const ALL: &[(&str, Command)] = &[
    ("block-info", block::info),
    ("block-write", block::write),
    ("block-sum", block::sum),
    ("churn", churn::churn),
    ("rewrite", churn::rewrite),
    ("journal", journal::journal),
    ("console-echo", console::echo),
    ("console-flood", console::flood),
    ("net-echo", net::echo),
    ("rng", rng::draw),
    ("vsock-listen", vsock::listen),
    ("vsock-call", vsock::call),
    ("devices", platform::devices),
    ("memory", platform::memory),
    ("cpuid", platform::cpuid),
    ("date", platform::date),
    ("serial-flood", platform::flood),
    ("shell", platform::shell),
    ("pvpanic", platform::pvpanic),
    ("spin", platform::spin),
    ("bench-block", bench::block),
    ("bench-scsi", bench::scsi),
    ("bench-send", bench::send),
    ("bench-receive", bench::receive),
    ("bench-ping", bench::ping),
    ("bench-echo", bench::echo),
    ("bench-vsock", bench::vsock),
    ("abuse", hostile::abuse),
    ("noise", hostile::noise),
    ("move-bars", hostile::move_bars),
    ("vsock-flood", hostile::vsock_flood),
];

/// Runs `NAME:ARGUMENT:...`.
pub fn run(machine: &Machine, command: &str) {
    let mut words = command.split(':');
    let name = words.next().unwrap_or_default();
    let (_, function) = ALL
        .iter()
        .find(|(known, _)| *known == name)
        .unwrap_or_else(|| panic!("there is no command {name}"));
    match function(machine, &mut Arguments(words)) {
        Ok(result) => println!("{name}: {result}"),
        Err(error) => println!("{name}: failed with {error:?}"),
    }
}

/// The words after a command's name.
pub struct Arguments<'a>(Split<'a, char>);

impl<'a> Arguments<'a> {
    fn word(&mut self) -> &'a str {
        self.0.next().expect("another argument")
    }

    /// The next argument, in decimal or after `0x`.
    fn number(&mut self) -> usize {
        let word = self.word();
        word.strip_prefix("0x")
            .map_or(word.parse(), |digits| usize::from_str_radix(digits, 16))
            .expect("a number")
    }
}

//! virtio-console, through a driver that knows only the first port.

use alloc::vec::Vec;

use virtio_drivers::device::console::VirtIOConsole;
use virtio_drivers::transport::DeviceType;

use super::{Arguments, Outcome};
use crate::machine::Machine;
use crate::serial::println;
use crate::sys::Physical;

/// `console-echo:BYTES` reads that much, then sends it back.
pub fn echo(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    let mut console = VirtIOConsole::<Physical, _>::new(machine.open(DeviceType::Console, 0))?;
    println!("console-echo: listening");
    let (len, mut received) = (arguments.number(), Vec::new());
    while received.len() < len {
        received.extend(console.recv(true)?);
    }
    received
        .chunks(1000)
        .try_for_each(|chunk| console.send_bytes(chunk))
        .map(|()| "ok".into())
}

/// `console-flood:KIB` writes that much.
pub fn flood(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    let mut console = VirtIOConsole::<Physical, _>::new(machine.open(DeviceType::Console, 0))?;
    let data = [b'x'; 64 * 1024];
    let len = arguments.number() * 1024;
    (0..len)
        .step_by(data.len())
        .try_for_each(|sent| console.send_bytes(&data[..data.len().min(len - sent)]))
        .map(|()| "ok".into())
}

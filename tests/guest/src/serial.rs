//! The first serial port. Output does not wait for the port, which a VMM always has ready.

use core::fmt;

use crate::sys;

const DATA: u16 = 0x3f8;
const LINE_STATUS: u16 = DATA + 5;
const DATA_READY: u8 = 1;

/// The serial port, as something to print to.
pub struct Serial;

impl fmt::Write for Serial {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(|byte| sys::port_write(DATA, byte));
        Ok(())
    }
}

pub fn read_byte() -> u8 {
    while sys::port_read(LINE_STATUS) & DATA_READY == 0 {}
    sys::port_read(DATA)
}

macro_rules! println {
    ($($text:tt)*) => {{
        use core::fmt::Write;
        let _ = writeln!($crate::serial::Serial, $($text)*);
    }};
}
pub(crate) use println;

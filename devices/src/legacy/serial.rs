//! A 16550 UART.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use vm_superio::serial::SerialEvents;

use super::Terminal;
use crate::bus::BusDevice;
use crate::device::Device;
use crate::irq::EventNotifier;
use crate::lock;
use crate::state::{State, Versioned};

/// The offset of the interrupt identification register, and two of its causes.
const IIR: u64 = 2;
const IIR_NONE: u8 = 0x01;
const IIR_DATA_READY: u8 = 0x04;
const IER_DATA_READY: u8 = 0x01;

/// The saved state of a [`Serial`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct SerialState {
    registers: [u8; 9],
    received: Vec<u8>,
}

impl Versioned for SerialState {}

/// The guest's serial port, connected to a [`Terminal`].
pub struct Serial(Mutex<vm_superio::Serial<EventNotifier, TerminalWriter, TerminalWriter>>);

impl Serial {
    pub fn new(
        irq: EventNotifier,
        terminal: &Arc<Terminal>,
        saved: Option<SerialState>,
    ) -> io::Result<Self> {
        let state = saved.map(Into::into).unwrap_or_default();
        let writer = || TerminalWriter(terminal.clone());
        let uart = vm_superio::Serial::from_state(&state, irq, writer(), writer());
        Ok(Self(Mutex::new(uart.map_err(io::Error::other)?)))
    }

    /// Returns how many bytes the receive FIFO took.
    pub(super) fn receive(&self, bytes: &[u8]) -> usize {
        lock(&self.0).enqueue_raw_bytes(bytes).unwrap_or(0)
    }

    fn state(&self) -> SerialState {
        let uart = lock(&self.0).state();
        let registers = [
            uart.baud_divisor_low,
            uart.baud_divisor_high,
            uart.interrupt_enable,
            uart.interrupt_identification,
            uart.line_control,
            uart.line_status,
            uart.modem_control,
            uart.modem_status,
            uart.scratch,
        ];
        SerialState {
            registers,
            received: uart.in_buffer,
        }
    }
}

impl From<SerialState> for vm_superio::SerialState {
    fn from(
        SerialState {
            registers,
            received,
        }: SerialState,
    ) -> Self {
        Self {
            baud_divisor_low: registers[0],
            baud_divisor_high: registers[1],
            interrupt_enable: registers[2],
            interrupt_identification: registers[3],
            line_control: registers[4],
            line_status: registers[5],
            modem_control: registers[6],
            modem_status: registers[7],
            scratch: registers[8],
            in_buffer: received,
        }
    }
}

impl Device for Serial {
    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        state.put(id, &self.state());
        Ok(())
    }
}

impl BusDevice for Serial {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let [byte] = data else { return };
        let mut uart = lock(&self.0);
        *byte = uart.read(offset as u8);
        // A 16550 reports received data until its FIFO is empty, but vm-superio only until the
        // first byte is read. Linux stops after 256 bytes and asks here whether there are more.
        if offset == IIR && *byte & IIR_NONE != 0 {
            let state = uart.state();
            if !state.in_buffer.is_empty() && state.interrupt_enable & IER_DATA_READY != 0 {
                *byte = *byte & !IIR_NONE | IIR_DATA_READY;
            }
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        if let [byte] = data {
            // Neither the terminal nor the interrupt can fail.
            let _ = lock(&self.0).write(offset as u8, *byte);
        }
    }
}

struct TerminalWriter(Arc<Terminal>);

impl Write for TerminalWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.print(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl SerialEvents for TerminalWriter {
    fn buffer_read(&self) {}
    fn out_byte(&self) {}
    fn tx_lost_byte(&self) {}
    fn in_buffer_empty(&self) {
        self.0.offer_input();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn received_data_is_reported_until_the_last_byte_is_read() {
        let (terminal, _) = Terminal::new(None, tempfile::tempfile().unwrap(), None).unwrap();
        let serial = Serial::new(EventNotifier::new().unwrap(), &terminal, None).unwrap();
        let read = |offset| {
            let mut byte = [0];
            serial.read(offset, &mut byte);
            byte[0]
        };
        let cause = || read(IIR) & 0x0f;
        serial.receive(b"ab");
        assert_eq!(cause(), IIR_NONE, "the interrupt is not enabled");
        serial.write(1, &[IER_DATA_READY]);
        for byte in *b"ab" {
            assert_eq!([cause(), cause()], [IIR_DATA_READY; 2]);
            assert_eq!(read(0), byte);
        }
        assert_eq!(cause(), IIR_NONE);
    }
}

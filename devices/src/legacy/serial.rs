//! A 16550 UART.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use vm_superio::serial::SerialEvents;

use super::Terminal;
use crate::bus::BusDevice;
use crate::irq::Bell;
use crate::lock;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct SerialState {
    registers: [u8; 9],
    received: Vec<u8>,
}

pub struct Serial(Mutex<vm_superio::Serial<Bell, Wire, Wire>>);

impl Serial {
    pub fn new(
        irq: Bell,
        terminal: &Arc<Terminal>,
        saved: Option<SerialState>,
    ) -> io::Result<Self> {
        let state = saved.map(Into::into).unwrap_or_default();
        let wire = || Wire(terminal.clone());
        let uart = vm_superio::Serial::from_state(&state, irq, wire(), wire());
        Ok(Self(Mutex::new(uart.map_err(io::Error::other)?)))
    }

    /// Returns how many bytes the receive FIFO took.
    pub(super) fn receive(&self, bytes: &[u8]) -> usize {
        lock(&self.0).enqueue_raw_bytes(bytes).unwrap_or(0)
    }

    pub fn save(&self) -> SerialState {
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

impl BusDevice for Serial {
    fn read(&self, offset: u64, data: &mut [u8]) {
        if let [byte] = data {
            *byte = lock(&self.0).read(offset as u8);
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        if let [byte] = data {
            // Neither the wire nor the bell can fail.
            let _ = lock(&self.0).write(offset as u8, *byte);
        }
    }
}

struct Wire(Arc<Terminal>);

impl Write for Wire {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.print(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl SerialEvents for Wire {
    fn buffer_read(&self) {}
    fn out_byte(&self) {}
    fn tx_lost_byte(&self) {}
    fn in_buffer_empty(&self) {
        self.0.offer_input();
    }
}

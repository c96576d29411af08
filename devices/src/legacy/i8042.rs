//! A keyboard controller that can reset the machine, with a keyboard that can type Ctrl-Alt-Del.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::bus::BusDevice;
use crate::irq::Bell;
use crate::lock;
use crate::platform::{Platform, Report};

const DATA: u64 = 0;
const COMMAND: u64 = 4;

const STATUS_OUTPUT_FULL: u8 = 0x01;
const STATUS_UNLOCKED: u8 = 0x10;
const CONTROL_INTERRUPT: u8 = 0x01;
const CONTROL_TRANSLATE: u8 = 0x40;

const READ_CONTROL: u8 = 0x20;
const WRITE_CONTROL: u8 = 0x60;
const SELF_TEST: u8 = 0xaa;
const PORT_TEST: u8 = 0xab;
const READ_OUTPUT_PORT: u8 = 0xd0;
const WRITE_OUTPUT_PORT: u8 = 0xd1;
const LOOP_MOUSE: u8 = 0xd3;
const WRITE_MOUSE: u8 = 0xd4;
const RESET_MACHINE: u8 = 0xfe;

const KEYBOARD_IDENTIFY: u8 = 0xf2;
const KEYBOARD_RESET: u8 = 0xff;
const ACK: u8 = 0xfa;

const OUTPUT_LIMIT: usize = 32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct I8042State {
    control: u8,
    /// The command that the next data byte belongs to.
    awaiting_data: Option<u8>,
    output: VecDeque<u8>,
}

pub struct I8042 {
    state: Mutex<I8042State>,
    irq: Bell,
    platform: Arc<dyn Platform>,
}

impl I8042 {
    pub fn new(irq: Bell, platform: Arc<dyn Platform>, saved: Option<I8042State>) -> Self {
        let fresh = I8042State {
            control: CONTROL_INTERRUPT,
            awaiting_data: None,
            output: VecDeque::new(),
        };
        Self {
            state: Mutex::new(saved.unwrap_or(fresh)),
            irq,
            platform,
        }
    }

    /// Presses the three keys and lets them go.
    pub fn type_ctrl_alt_del(&self) {
        let mut state = lock(&self.state);
        let codes: &[u8] = if state.control & CONTROL_TRANSLATE == 0 {
            &[
                0x14, 0x11, 0xe0, 0x71, 0xe0, 0xf0, 0x71, 0xf0, 0x11, 0xf0, 0x14,
            ]
        } else {
            &[0x1d, 0x38, 0xe0, 0x53, 0xe0, 0xd3, 0xb8, 0x9d]
        };
        self.send(&mut state, codes);
    }

    pub fn save(&self) -> I8042State {
        lock(&self.state).clone()
    }

    fn send(&self, state: &mut I8042State, bytes: &[u8]) {
        if state.output.len() + bytes.len() <= OUTPUT_LIMIT {
            state.output.extend(bytes);
        }
        self.interrupt_if_full(state);
    }

    fn interrupt_if_full(&self, state: &I8042State) {
        if !state.output.is_empty() && state.control & CONTROL_INTERRUPT != 0 {
            self.irq.ring();
        }
    }

    fn command(&self, state: &mut I8042State, command: u8) {
        state.awaiting_data = None;
        match command {
            READ_CONTROL => state.output = [state.control].into(),
            SELF_TEST => state.output = [0x55].into(),
            PORT_TEST => state.output = [0].into(),
            // Out of reset, and address line 20 is on.
            READ_OUTPUT_PORT => state.output = [0x03].into(),
            WRITE_CONTROL | WRITE_OUTPUT_PORT | LOOP_MOUSE | WRITE_MOUSE => {
                state.awaiting_data = Some(command);
            }
            RESET_MACHINE => self.platform.report(Report::Reset),
            _ => {}
        }
    }

    fn data(&self, state: &mut I8042State, byte: u8) {
        match (state.awaiting_data.take(), byte) {
            (Some(WRITE_CONTROL), _) => state.control = byte,
            // A wrong echo tells the guest at once that there is no mouse port.
            (Some(LOOP_MOUSE), _) => state.output = [!byte].into(),
            (Some(_), _) => {}
            (None, KEYBOARD_IDENTIFY) => self.send(state, &[ACK, 0xab, 0x83]),
            (None, KEYBOARD_RESET) => self.send(state, &[ACK, 0xaa]),
            (None, _) => self.send(state, &[ACK]),
        }
    }
}

impl BusDevice for I8042 {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let mut state = lock(&self.state);
        match (offset, data) {
            (DATA, [byte]) => {
                *byte = state.output.pop_front().unwrap_or(0);
                self.interrupt_if_full(&state);
            }
            (COMMAND, [byte]) if state.output.is_empty() => *byte = STATUS_UNLOCKED,
            (COMMAND, [byte]) => *byte = STATUS_UNLOCKED | STATUS_OUTPUT_FULL,
            _ => {}
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        match (offset, data) {
            (DATA, &[byte]) => self.data(&mut lock(&self.state), byte),
            (COMMAND, &[byte]) => self.command(&mut lock(&self.state), byte),
            _ => {}
        }
    }
}

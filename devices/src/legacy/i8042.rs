//! A keyboard controller that can reset the machine, with a keyboard and no mouse.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::scancode::Key;
use crate::bus::BusDevice;
use crate::device::Device;
use crate::event::{EventSink, MachineEvent};
use crate::irq::EventNotifier;
use crate::lock;
use crate::state::{State, Versioned};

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

const KEYBOARD_ECHO: u8 = 0xee;
const KEYBOARD_IDENTIFY: u8 = 0xf2;
const KEYBOARD_RESET: u8 = 0xff;
const ACK: u8 = 0xfa;

/// A guest that is busy for a moment loses no keys.
const OUTPUT_LIMIT: usize = 256;
/// A real keyboard leaves gaps between its bytes. Linux and SeaBIOS take a controller for broken if
/// they find none in 16 reads, so the port looks empty for a moment after this many.
const BYTES_BETWEEN_GAPS: u8 = 8;

/// The saved state of an [`I8042`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct I8042State {
    control: u8,
    /// The command that the next data byte belongs to.
    awaiting_data: Option<u8>,
    output: VecDeque<u8>,
    #[serde(skip)]
    reads_since_gap: u8,
}

impl Versioned for I8042State {}

/// A PC's keyboard controller.
pub struct I8042 {
    state: Mutex<I8042State>,
    irq: EventNotifier,
    events: Arc<dyn EventSink>,
}

impl I8042 {
    pub fn new(irq: EventNotifier, events: Arc<dyn EventSink>, saved: Option<I8042State>) -> Self {
        let fresh = I8042State {
            control: CONTROL_INTERRUPT,
            awaiting_data: None,
            output: VecDeque::new(),
            reads_since_gap: 0,
        };
        Self {
            state: Mutex::new(saved.unwrap_or(fresh)),
            irq,
            events,
        }
    }

    /// Presses the three keys and lets them go.
    pub fn type_ctrl_alt_del(&self) {
        let keys = Key::CTRL_ALT_DEL.into_iter();
        keys.clone().for_each(|key| self.set_key(key, true));
        keys.rev().for_each(|key| self.set_key(key, false));
    }

    /// Presses a key, or lets it go.
    pub fn set_key(&self, key: Key, is_down: bool) {
        let mut state = lock(&self.state);
        let codes = key.scan_codes(is_down, state.control & CONTROL_TRANSLATE != 0);
        self.send(&mut state, &codes);
    }

    /// Reads until the port looks empty, as a driver does.
    #[cfg(test)]
    pub(crate) fn read_burst(&self) -> Vec<u8> {
        let read = |offset| {
            let mut byte = [0];
            self.read(offset, &mut byte);
            byte[0]
        };
        let next = || (read(COMMAND) & STATUS_OUTPUT_FULL != 0).then(|| read(DATA));
        std::iter::from_fn(next).collect()
    }

    fn send(&self, state: &mut I8042State, bytes: &[u8]) {
        if state.output.len() + bytes.len() <= OUTPUT_LIMIT {
            state.output.extend(bytes);
        }
        self.interrupt_if_full(state);
    }

    fn interrupt_if_full(&self, state: &I8042State) {
        if !state.output.is_empty() && state.control & CONTROL_INTERRUPT != 0 {
            self.irq.signal();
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
            RESET_MACHINE => self.events.report(MachineEvent::Reset),
            _ => {}
        }
    }

    fn data(&self, state: &mut I8042State, byte: u8) {
        match (state.awaiting_data.take(), byte) {
            (Some(WRITE_CONTROL), _) => {
                state.control = byte;
                self.interrupt_if_full(state);
            }
            // A wrong echo tells the guest at once that there is no mouse port.
            (Some(LOOP_MOUSE), _) => state.output = [!byte].into(),
            (Some(_), _) => {}
            (None, KEYBOARD_ECHO) => self.send(state, &[KEYBOARD_ECHO]),
            (None, KEYBOARD_IDENTIFY) => self.send(state, &[ACK, 0xab, 0x83]),
            (None, KEYBOARD_RESET) => {
                // Keys that were typed during the boot would be taken for the answer.
                state.output.clear();
                self.send(state, &[ACK, 0xaa]);
            }
            (None, _) => self.send(state, &[ACK]),
        }
    }
}

impl Device for I8042 {
    fn resume(&self) {
        self.interrupt_if_full(&lock(&self.state));
    }

    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        state.put(id, &*lock(&self.state));
        Ok(())
    }
}

impl BusDevice for I8042 {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let mut state = lock(&self.state);
        match (offset, data) {
            (DATA, [byte]) => {
                *byte = state.output.pop_front().unwrap_or(0);
                state.reads_since_gap = match state.output.is_empty() {
                    true => 0,
                    false => state.reads_since_gap.saturating_add(1),
                };
                self.interrupt_if_full(&state);
            }
            (COMMAND, [byte]) if state.output.is_empty() => *byte = STATUS_UNLOCKED,
            (COMMAND, [byte]) if state.reads_since_gap >= BYTES_BETWEEN_GAPS => {
                (*byte, state.reads_since_gap) = (STATUS_UNLOCKED, 0);
                // The guest may have looked because of an interrupt, and now needs another.
                self.interrupt_if_full(&state);
            }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::IgnoreEvents;

    fn controller() -> I8042 {
        I8042::new(EventNotifier::new().unwrap(), Arc::new(IgnoreEvents), None)
    }

    #[test]
    fn many_waiting_keys_come_with_gaps_and_none_is_lost() {
        let (controller, mut bursts) = (controller(), Vec::new());
        (0..50).for_each(|_| controller.set_key(Key(0x1e), true));
        while controller.irq.clear() {
            bursts.push(controller.read_burst());
        }
        assert!(bursts.iter().all(|burst| burst.len() < 16));
        assert_eq!(bursts.concat(), [0x1c; 50]);
    }

    #[test]
    fn a_waiting_key_interrupts_once_that_is_allowed_and_after_a_pause() {
        let controller = controller();
        let set_control = |byte| {
            controller.write(COMMAND, &[WRITE_CONTROL]);
            controller.write(DATA, &[byte]);
        };
        set_control(0);
        controller.set_key(Key(0x73), true);
        assert!(!controller.irq.clear());
        set_control(CONTROL_INTERRUPT);
        assert!(controller.irq.clear());
        controller.resume();
        assert!(controller.irq.clear());
        // This is the key for the slash on a Brazilian keyboard.
        assert_eq!(controller.read_burst(), [0x51]);
    }
}

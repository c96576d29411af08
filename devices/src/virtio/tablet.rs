//! virtio-input, as a tablet: a pointer that reports where it is, not how far it has moved. So the
//! guest's cursor stays under the one on the user's own screen.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex};

use event_manager::EventSet;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_INPUT;

use super::poller::Poller;
use super::worker::{Backend, Worker};
use super::{DeviceCapabilities, DeviceContext, DeviceError, VirtioDevice, Virtqueue};
use crate::irq::EventNotifier;
use crate::lock;
use crate::state::{State, Versioned};

// What the driver can select to read from the configuration space.
const NAME: u8 = 0x01;
const DEVICE_IDS: u8 = 0x03;
const EVENT_CODES: u8 = 0x11;
const AXIS_RANGE: u8 = 0x12;
const CONFIG_LEN: usize = 136;

// The kinds and codes of events, which are those of Linux's evdev.
const EV_SYN: u8 = 0;
const EV_KEY: u8 = 1;
const EV_REL: u8 = 2;
const EV_ABS: u8 = 3;
const AXES: [u16; 2] = [0, 1];
const REL_WHEEL: u16 = 8;
/// Left, middle and right.
const BUTTONS: [u16; 3] = [0x110, 0x112, 0x111];
/// The bits for the wheel in `PointerState::buttons`, and the way that each turns it.
const WHEEL: [(u8, i32); 2] = [(1 << 3, 1), (1 << 4, -1)];

/// The oldest states are dropped when the guest falls this far behind.
const BACKLOG: usize = 256;

/// Where the pointer is, and what is pressed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PointerState {
    /// Across and down, from 0 to [`Self::MAX`].
    pub position: [u16; 2],
    /// As in VNC, from the lowest bit: left, middle, right, wheel up and wheel down.
    pub buttons: u8,
}

impl PointerState {
    pub const MAX: u32 = 0x7fff;

    /// The guest ignores values that have not changed, so each report can have them all.
    fn events(self) -> impl Iterator<Item = [u8; 8]> {
        let is_set = move |bit: u8| self.buttons & bit != 0;
        let axes = AXES.into_iter().zip(self.position);
        let buttons = BUTTONS.into_iter().zip(0..);
        let turns = WHEEL.into_iter().filter(move |(bit, _)| is_set(*bit));
        (axes.map(|(axis, at)| (EV_ABS, axis, at.into())))
            .chain(buttons.map(move |(code, bit)| (EV_KEY, code, is_set(1 << bit).into())))
            .chain(turns.map(|(_, way)| (EV_REL, REL_WHEEL, way)))
            .chain([(EV_SYN, 0, 0)])
            .map(|(kind, code, value): (u8, u16, i32)| {
                (u64::from(kind) | u64::from(code) << 16 | (value as u64) << 32).to_le_bytes()
            })
    }
}

/// The way to move a [`Tablet`]'s pointer, from any thread.
#[derive(Clone)]
pub struct Pointer {
    states: Arc<Mutex<VecDeque<PointerState>>>,
    wakeup: EventNotifier,
}

impl Pointer {
    pub fn set(&self, state: PointerState) {
        let mut states = lock(&self.states);
        if states.len() == BACKLOG {
            states.pop_front();
        }
        states.push_back(state);
        self.wakeup.signal();
    }
}

/// The saved state of a [`Tablet`]: which part of its description the driver is reading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TabletState {
    selection: [u8; 2],
}

impl Versioned for TabletState {}

/// A pointing device with three buttons and a wheel.
pub struct Tablet {
    worker: Worker<TabletBackend>,
    pointer: Pointer,
    state: TabletState,
}

impl Tablet {
    pub fn new(context: Arc<DeviceContext>, saved: Option<TabletState>) -> io::Result<Self> {
        let pointer = Pointer {
            states: Arc::default(),
            wakeup: EventNotifier::new()?,
        };
        let backend = TabletBackend {
            pointer: pointer.clone(),
            unsent: VecDeque::new(),
        };
        Ok(Self {
            worker: Worker::spawn(&context, context.name.clone(), backend)?,
            pointer,
            state: saved.unwrap_or_default(),
        })
    }

    pub fn pointer(&self) -> Pointer {
        self.pointer.clone()
    }
}

fn bitmap(codes: &[u16]) -> Vec<u8> {
    let mut bytes = vec![0; codes.iter().max().map_or(0, |max| usize::from(max / 8 + 1))];
    for code in codes {
        bytes[usize::from(code / 8)] |= 1 << (code % 8);
    }
    bytes
}

impl VirtioDevice for Tablet {
    fn capabilities(&self) -> DeviceCapabilities {
        DeviceCapabilities::new(VIRTIO_ID_INPUT, 0, vec![256, 64])
    }

    fn config(&self) -> Vec<u8> {
        const BUS_VIRTUAL: u16 = 6;
        let answer = match self.state.selection {
            [NAME, 0] => b"Husk Tablet".into(),
            [DEVICE_IDS, 0] => [BUS_VIRTUAL, 0, 0, 1].map(u16::to_le_bytes).concat(),
            [EVENT_CODES, EV_KEY] => bitmap(&BUTTONS),
            [EVENT_CODES, EV_REL] => bitmap(&[REL_WHEEL]),
            [EVENT_CODES, EV_ABS] => bitmap(&AXES),
            [AXIS_RANGE, 0 | 1] => [0, PointerState::MAX, 0, 0, 0]
                .map(u32::to_le_bytes)
                .concat(),
            _ => Vec::new(),
        };
        let mut config = [
            &self.state.selection[..],
            &[answer.len() as u8],
            &[0; 5],
            &answer,
        ]
        .concat();
        config.resize(CONFIG_LEN, 0);
        config
    }

    fn write_config(&mut self, offset: u64, data: &[u8]) {
        let selection = self.state.selection.iter_mut().skip(offset as usize);
        selection.zip(data).for_each(|(byte, value)| *byte = *value);
    }

    fn start(&mut self, features: u64, queues: Vec<Virtqueue>) {
        // Clicks from before the driver was there would land on whatever it shows now.
        lock(&self.pointer.states).clear();
        self.worker.start(features, queues);
    }

    fn stop(&mut self) -> Vec<Virtqueue> {
        self.worker.stop()
    }

    fn reset(&mut self) {
        self.state = TabletState::default();
    }

    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        state.put(id, &self.state);
        Ok(())
    }
}

struct TabletBackend {
    pointer: Pointer,
    /// The rest of a report for which the driver had too few buffers.
    unsent: VecDeque<[u8; 8]>,
}

impl Backend for TabletBackend {
    fn prepare(&mut self, poller: &mut Poller) -> io::Result<()> {
        poller.watch(&self.pointer.wakeup, Poller::WAKE, EventSet::IN)
    }

    fn process(&mut self, queues: &mut [Virtqueue], _: &mut Poller) -> Result<(), DeviceError> {
        // The second queue is for a keyboard's lights.
        while let Some(chain) = queues[1].pop()? {
            queues[1].complete(chain.head, 0)?;
        }
        loop {
            if self.unsent.is_empty() {
                let next = lock(&self.pointer.states).pop_front();
                self.unsent
                    .extend(next.into_iter().flat_map(PointerState::events));
            }
            let Some(event) = self.unsent.front() else {
                return Ok(());
            };
            let Some(chain) = queues[0].pop()? else {
                return Ok(());
            };
            queues[0].complete(chain.head, chain.writable.write(0, event))?;
            self.unsent.pop_front();
        }
    }
}

//! The two ways in which a guest reaches configuration space.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use serde::{Deserialize, Serialize};

use super::PciRoot;
use crate::bus::{BusDevice, read_bytes, value_of};
use crate::device::Device;
use crate::event::{EventSink, MachineEvent};
use crate::state::{State, Versioned};

/// Configuration space as memory: a page for each function, and so 1 MiB for each bus.
pub struct Ecam(pub Arc<PciRoot>);

impl BusDevice for Ecam {
    fn read(&self, offset: u64, data: &mut [u8]) {
        self.0
            .read((offset >> 12) as u16, offset as usize & 0xfff, data);
    }

    fn write(&self, offset: u64, data: &[u8]) {
        self.0
            .write((offset >> 12) as u16, offset as usize & 0xfff, data);
    }
}

/// The saved state of [`ConfigPorts`].
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ConfigPortsState {
    address: u32,
}

impl Versioned for ConfigPortsState {}

/// Configuration space behind an address port and a data port, with the reset register between.
pub struct ConfigPorts {
    root: Arc<PciRoot>,
    address: AtomicU32,
    events: Arc<dyn EventSink>,
}

impl ConfigPorts {
    const RESET_CPU: u8 = 0x04;
    const ENABLE: u32 = 1 << 31;

    pub fn new(root: Arc<PciRoot>, events: Arc<dyn EventSink>, state: ConfigPortsState) -> Self {
        Self {
            root,
            address: state.address.into(),
            events,
        }
    }

    fn address(&self) -> u32 {
        self.address.load(Ordering::Relaxed)
    }

    /// The function and the offset that an access to `port` reaches.
    fn selected(&self, port: u64) -> Option<(u16, usize)> {
        let address = self.address();
        let offset = (address & 0xfc) as usize + port.checked_sub(4)? as usize;
        (address & Self::ENABLE != 0).then_some(((address >> 8) as u16, offset))
    }
}

impl BusDevice for ConfigPorts {
    fn read(&self, port: u64, data: &mut [u8]) {
        match self.selected(port) {
            Some((target, offset)) => self.root.read(target, offset, data),
            None if port == 0 => read_bytes(&self.address().to_le_bytes(), 0, data),
            None => {}
        }
    }

    fn write(&self, port: u64, data: &[u8]) {
        match (port, data, self.selected(port)) {
            (0, [_, _, _, _], _) => self.address.store(value_of(data) as u32, Ordering::Relaxed),
            (1, [value], _) if value & Self::RESET_CPU != 0 => {
                self.events.report(MachineEvent::Reset);
            }
            (_, _, Some((target, offset))) => self.root.write(target, offset, data),
            _ => {}
        }
    }
}

impl Device for ConfigPorts {
    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        let address = self.address();
        state.put(id, &ConfigPortsState { address });
        Ok(())
    }
}

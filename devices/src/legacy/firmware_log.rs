//! SeaBIOS's debug port, which is the only place where it says that it has given up.

use std::sync::{Arc, Mutex};

use crate::bus::BusDevice;
use crate::event::{EventSink, MachineEvent};
use crate::lock;

/// What the firmware must read back before it uses the port.
const PRESENT: u8 = 0xe9;
const LINE_LIMIT: usize = 200;

/// Passes the firmware's debug output to the VMM's log.
pub struct FirmwareLog {
    line: Mutex<Vec<u8>>,
    events: Arc<dyn EventSink>,
}

impl FirmwareLog {
    pub fn new(events: Arc<dyn EventSink>) -> Self {
        Self {
            line: Mutex::default(),
            events,
        }
    }
}

impl BusDevice for FirmwareLog {
    fn read(&self, _: u64, data: &mut [u8]) {
        data.fill(PRESENT);
    }

    fn write(&self, _: u64, data: &[u8]) {
        let mut line = lock(&self.line);
        match data {
            b"\n" => {
                log::debug!("firmware: {}", line.escape_ascii());
                if line.starts_with(b"No bootable device") {
                    self.events.report(MachineEvent::NothingToBoot);
                }
                line.clear();
            }
            &[byte] if line.len() < LINE_LIMIT => line.push(byte),
            _ => {}
        }
    }
}

//! QEMU's pvpanic device.

use std::sync::Arc;

use crate::bus::BusDevice;
use crate::event::{EventSink, MachineEvent};

const PANICKED: u8 = 1;

/// The port on which a guest kernel announces its panic.
pub struct PvPanic(pub Arc<dyn EventSink>);

impl BusDevice for PvPanic {
    fn read(&self, _: u64, data: &mut [u8]) {
        data.fill(PANICKED);
    }

    fn write(&self, _: u64, data: &[u8]) {
        if data.first().is_some_and(|events| events & PANICKED != 0) {
            self.0.report(MachineEvent::Panic);
        }
    }
}

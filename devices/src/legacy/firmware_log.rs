//! SeaBIOS's debug port, which is the only place where it says that it has given up.

use std::sync::{Arc, Mutex};

use crate::bus::BusDevice;
use crate::lock;
use crate::platform::{Platform, Report};

/// What the firmware must read back before it uses the port.
const PRESENT: u8 = 0xe9;
const LINE_LIMIT: usize = 200;

pub struct FirmwareLog {
    line: Mutex<Vec<u8>>,
    platform: Arc<dyn Platform>,
}

impl FirmwareLog {
    pub fn new(platform: Arc<dyn Platform>) -> Self {
        Self {
            line: Mutex::default(),
            platform,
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
                    self.platform.report(Report::NothingToBoot);
                }
                line.clear();
            }
            &[byte] if line.len() < LINE_LIMIT => line.push(byte),
            _ => {}
        }
    }
}

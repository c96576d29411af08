//! How the guest ends, and how it is asked to.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use serde::{Deserialize, Serialize};

use crate::bus::BusDevice;
use crate::irq::Bell;
use crate::platform::{Platform, Report};

/// A bit of the event register.
#[derive(Clone, Copy)]
pub enum AcpiEvent {
    PowerButton = 1,
    NewGeneration = 2,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct PowerState {
    events: u8,
}

/// The registers of hardware-reduced ACPI: sleep, reset, and a generic event device.
pub struct Power {
    events: AtomicU8,
    irq: Bell,
    platform: Arc<dyn Platform>,
}

impl Power {
    pub const SLEEP: u64 = 0;
    pub const RESET: u64 = 1;
    /// Reading it clears it.
    pub const EVENTS: u64 = 2;
    pub const LEN: u64 = 3;
    /// The sleep type of S5.
    pub const SOFT_OFF: u8 = 5;
    const SLEEP_ENABLE: u8 = 0x20;

    pub fn new(irq: Bell, platform: Arc<dyn Platform>, saved: Option<PowerState>) -> Self {
        Self {
            events: saved.map_or(0, |state| state.events).into(),
            irq,
            platform,
        }
    }

    pub fn raise(&self, event: AcpiEvent) {
        self.events.fetch_or(event as u8, Ordering::SeqCst);
        self.irq.ring();
    }

    pub fn save(&self) -> PowerState {
        PowerState {
            events: self.events.load(Ordering::SeqCst),
        }
    }
}

impl BusDevice for Power {
    fn read(&self, offset: u64, data: &mut [u8]) {
        if let (Self::EVENTS, [byte]) = (offset, data) {
            *byte = self.events.swap(0, Ordering::SeqCst);
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        match (offset, data) {
            (Self::SLEEP, &[value]) if value == Self::SOFT_OFF << 2 | Self::SLEEP_ENABLE => {
                self.platform.report(Report::PowerOff);
            }
            (Self::RESET, _) => self.platform.report(Report::Reset),
            _ => {}
        }
    }
}

/// The port on which a guest kernel announces its panic.
pub struct PvPanic(pub Arc<dyn Platform>);

const PANICKED: u8 = 1;

impl BusDevice for PvPanic {
    fn read(&self, _: u64, data: &mut [u8]) {
        data.fill(PANICKED);
    }

    fn write(&self, _: u64, data: &[u8]) {
        if data.first().is_some_and(|events| events & PANICKED != 0) {
            self.0.report(Report::Panic);
        }
    }
}

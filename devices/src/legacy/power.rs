//! How the guest ends, and how it is asked to.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU16, Ordering};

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
    pm1_enable: u16,
}

/// ACPI's registers: sleep, reset, a generic event device, and the least of the PM1 blocks.
pub struct Power {
    events: AtomicU8,
    /// No PM1 event ever happens, but the guest checks that what it enables stays enabled.
    pm1_enable: AtomicU16,
    irq: Bell,
    platform: Arc<dyn Platform>,
}

impl Power {
    pub const SLEEP: u64 = 0;
    pub const RESET: u64 = 1;
    /// Reading it clears it.
    pub const EVENTS: u64 = 2;
    /// Two bytes of status, then two of enable bits.
    pub const PM1_EVENT: u64 = 4;
    const PM1_ENABLE: u64 = 6;
    /// Its high byte is laid out as the sleep register is.
    pub const PM1_CONTROL: u64 = 8;
    pub const LEN: u64 = 10;
    /// The sleep type of S5.
    pub const SOFT_OFF: u8 = 5;
    const SLEEP_ENABLE: u8 = 0x20;
    const SCI_ENABLED: u16 = 1;

    pub fn new(irq: Bell, platform: Arc<dyn Platform>, saved: Option<PowerState>) -> Self {
        Self {
            events: saved.as_ref().map_or(0, |state| state.events).into(),
            pm1_enable: saved.map_or(0, |state| state.pm1_enable).into(),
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
            pm1_enable: self.pm1_enable.load(Ordering::SeqCst),
        }
    }
}

impl BusDevice for Power {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let value = match offset {
            Self::EVENTS => self.events.swap(0, Ordering::SeqCst).into(),
            Self::PM1_ENABLE => self.pm1_enable.load(Ordering::SeqCst),
            Self::PM1_CONTROL => Self::SCI_ENABLED,
            _ => 0,
        };
        data.fill(0);
        data.iter_mut()
            .zip(value.to_le_bytes())
            .for_each(|(byte, read)| *byte = read);
    }

    fn write(&self, offset: u64, data: &[u8]) {
        match (offset, data) {
            (Self::PM1_ENABLE, &[low, high]) => self
                .pm1_enable
                .store(u16::from_le_bytes([low, high]), Ordering::SeqCst),
            (Self::SLEEP, &[value]) | (Self::PM1_CONTROL, &[_, value])
                if value == Self::SOFT_OFF << 2 | Self::SLEEP_ENABLE =>
            {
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

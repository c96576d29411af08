//! How the guest powers off and resets, and how the host gets its attention.

use std::io;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::bus::BusDevice;
use crate::device::Device;
use crate::event::{EventSink, MachineEvent};
use crate::irq::LevelIrq;
use crate::lock;
use crate::state::{State, Versioned};

/// A bit of the event register, which the guest's ACPI code reads when it is interrupted.
#[derive(Clone, Copy)]
pub enum AcpiEvent {
    PowerButton = 1,
    NewGeneration = 2,
    Hotplug = 4,
}

/// The two ways in which ACPI lets hardware interrupt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum AcpiModel {
    /// Through a Generic Event Device. It starts quickest, but older guests have no driver for it.
    #[default]
    HardwareReduced,
    /// Through the System Control Interrupt, as on any PC: the power button is a fixed event, and
    /// all others are general-purpose event 0.
    Full,
}

/// The saved state of [`Power`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PowerState {
    model: AcpiModel,
    events: u8,
    pm1_status: u16,
    pm1_enable: u16,
    gpe_enable: u8,
}

impl Versioned for PowerState {}

impl PowerState {
    pub fn new(model: AcpiModel) -> Self {
        Self {
            model,
            ..Self::default()
        }
    }

    /// The event is level-triggered, so it goes on until the event register is read.
    fn gpe_status(&self) -> u8 {
        (self.events != 0).into()
    }

    fn wants_interrupt(&self) -> bool {
        match self.model {
            AcpiModel::HardwareReduced => self.events != 0,
            AcpiModel::Full => {
                self.pm1_status & self.pm1_enable != 0 || self.gpe_status() & self.gpe_enable != 0
            }
        }
    }
}

/// ACPI's power management registers, for both models.
///
/// Its interrupt is level-triggered, so an event that comes while the guest boots waits for it.
pub struct Power {
    registers: Mutex<(PowerState, LevelIrq)>,
    events: Arc<dyn EventSink>,
}

impl Power {
    pub const SLEEP: u64 = 0;
    pub const RESET: u64 = 1;
    /// The [`AcpiEvent`]s. Reading it clears it.
    pub const EVENTS: u64 = 2;
    /// Two bytes of status, then two of enable bits.
    pub const PM1_EVENT: u64 = 4;
    const PM1_STATUS_HIGH: u64 = 5;
    const PM1_ENABLE_LOW: u64 = 6;
    const PM1_ENABLE_HIGH: u64 = 7;
    pub const PM1_CONTROL: u64 = 8;
    /// It is laid out as the sleep register is.
    const PM1_CONTROL_HIGH: u64 = 9;
    /// One byte of status, then one of enable bits.
    pub const GPE: u64 = 10;
    const GPE_ENABLE: u64 = 11;
    pub const LEN: u64 = 12;

    /// The sleep type of S5.
    pub const SOFT_OFF: u8 = 5;
    const SLEEP_ENABLE: u8 = 0x20;
    const SCI_ENABLED: u8 = 1;
    const PM1_POWER_BUTTON: u16 = 1 << 8;

    pub fn new(irq: LevelIrq, events: Arc<dyn EventSink>, state: PowerState) -> Self {
        Self {
            registers: Mutex::new((state, irq)),
            events,
        }
    }

    pub fn raise(&self, event: AcpiEvent) {
        // Guests from snapshots of version 1 take the pin for edge-triggered, so it must fall first.
        lock(&self.registers).1.set(false);
        self.update(|state| match (state.model, event) {
            (AcpiModel::Full, AcpiEvent::PowerButton) => state.pm1_status |= Self::PM1_POWER_BUTTON,
            _ => state.events |= event as u8,
        });
    }

    /// Changes the registers, and has the interrupt follow them.
    fn update(&self, change: impl FnOnce(&mut PowerState)) {
        let (state, irq) = &mut *lock(&self.registers);
        change(state);
        irq.set(state.wants_interrupt());
    }

    fn read_byte(state: &mut PowerState, offset: u64) -> u8 {
        match offset {
            Self::EVENTS => std::mem::take(&mut state.events),
            Self::PM1_STATUS_HIGH => (state.pm1_status >> 8) as u8,
            Self::PM1_ENABLE_LOW => state.pm1_enable as u8,
            Self::PM1_ENABLE_HIGH => (state.pm1_enable >> 8) as u8,
            Self::PM1_CONTROL => Self::SCI_ENABLED,
            Self::GPE => state.gpe_status(),
            Self::GPE_ENABLE => state.gpe_enable,
            _ => 0,
        }
    }

    fn write_byte(&self, state: &mut PowerState, offset: u64, value: u8) {
        let [enable_low, enable_high] = state.pm1_enable.to_le_bytes();
        match offset {
            Self::SLEEP | Self::PM1_CONTROL_HIGH
                if value == Self::SOFT_OFF << 2 | Self::SLEEP_ENABLE =>
            {
                self.events.report(MachineEvent::PowerOff);
            }
            Self::RESET => self.events.report(MachineEvent::Reset),
            // Writing a one clears a status bit.
            Self::PM1_STATUS_HIGH => state.pm1_status &= !(u16::from(value) << 8),
            Self::PM1_ENABLE_LOW => state.pm1_enable = u16::from_le_bytes([value, enable_high]),
            Self::PM1_ENABLE_HIGH => state.pm1_enable = u16::from_le_bytes([enable_low, value]),
            Self::GPE_ENABLE => state.gpe_enable = value,
            _ => {}
        }
    }
}

impl BusDevice for Power {
    fn read(&self, offset: u64, data: &mut [u8]) {
        self.update(|state| {
            for (offset, byte) in (offset..).zip(data) {
                *byte = Self::read_byte(state, offset);
            }
        });
    }

    fn write(&self, offset: u64, data: &[u8]) {
        self.update(|state| {
            for (offset, byte) in (offset..).zip(data) {
                self.write_byte(state, offset, *byte);
            }
        });
    }
}

impl Device for Power {
    fn resume(&self) {
        self.update(|_| ());
    }

    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        state.put(id, &lock(&self.registers).0);
        Ok(())
    }
}

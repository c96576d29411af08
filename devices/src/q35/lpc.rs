//! The ICH9's LPC bridge, with the power management ports that belong to it.
//!
//! OVMF looks for the serial port and the keyboard behind this bridge, times its delays by the
//! timer among those ports, and powers off through them.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::bus::{BusDevice, read_bytes, value_of};
use crate::device::Device;
use crate::event::{EventSink, MachineEvent};
use crate::pci::{ConfigSpace, Identity, PciAddress, PciFunction};
use crate::state::{State, Versioned};

// In configuration space.
const COMMAND: usize = 0x04;
const COMMAND_ALL_ON: u8 = 0x07;
const PMBASE: usize = 0x40;
const ACPI_CONTROL: usize = 0x44;
const ACPI_ENABLED: u8 = 0x80;

// Among the ports.
const PM1_CONTROL: u64 = 0x04;
const SLEEP_ENABLE: u64 = 1 << 13;
const TIMER: u64 = 0x08;
const TIMER_HZ: u128 = 3_579_545;
const TIMER_MASK: u32 = 0xff_ffff;
const SMI_ENABLE: u64 = 0x30;

/// The saved state of an [`LpcBridge`].
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LpcState {
    smi_enable: u32,
    timer: u32,
}

impl Versioned for LpcState {}

/// The bridge. Its configuration space is read-only, and set up already as OVMF would.
pub struct LpcBridge {
    space: ConfigSpace,
    smi_enable: AtomicU32,
    /// What the timer read, and when.
    timer: (u32, Instant),
    events: Arc<dyn EventSink>,
}

impl LpcBridge {
    pub const ADDRESS: PciAddress = PciAddress::on_root_bus(0x1f, 0);
    pub const PORTS: std::ops::Range<u64> = 0x600..0x680;

    pub fn new(events: Arc<dyn EventSink>, state: LpcState) -> Self {
        let mut space = ConfigSpace::new(&Identity {
            vendor: 0x8086,
            // Linux takes the other models to have a watchdog and GPIO pins, and claims their ports.
            device: 0x2910,
            revision: 2,
            class: 0x06_0100,
            subsystem: Some((0x1af4, 0x1100)),
        });
        space.set(COMMAND, &[COMMAND_ALL_ON]);
        space.set(PMBASE, &(Self::PORTS.start as u32 | 1).to_le_bytes());
        space.set(ACPI_CONTROL, &[ACPI_ENABLED]);
        Self {
            space,
            smi_enable: state.smi_enable.into(),
            timer: (state.timer, Instant::now()),
            events,
        }
    }

    fn timer(&self) -> u32 {
        let (start, since) = self.timer;
        let ticks = since.elapsed().as_nanos() * TIMER_HZ / 1_000_000_000;
        start.wrapping_add(ticks as u32) & TIMER_MASK
    }
}

impl PciFunction for LpcBridge {
    fn read_config(&self, offset: usize, data: &mut [u8]) {
        self.space.read(offset, data);
    }

    fn write_config(&self, _: usize, _: &[u8]) {}
}

impl BusDevice for LpcBridge {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let value = match offset {
            TIMER => self.timer(),
            SMI_ENABLE => self.smi_enable.load(Ordering::Relaxed),
            _ => 0,
        };
        read_bytes(&value.to_le_bytes(), 0, data);
    }

    fn write(&self, offset: u64, data: &[u8]) {
        let value = value_of(data);
        match offset {
            // The firmware is offered no sleep state but soft-off.
            PM1_CONTROL if value & SLEEP_ENABLE != 0 => self.events.report(MachineEvent::PowerOff),
            // OVMF checks that SMIs cannot be turned off again.
            SMI_ENABLE => drop(self.smi_enable.fetch_or(value as u32, Ordering::Relaxed)),
            _ => {}
        }
    }
}

impl Device for LpcBridge {
    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        let (smi_enable, timer) = (self.smi_enable.load(Ordering::Relaxed), self.timer());
        state.put(id, &LpcState { smi_enable, timer });
        Ok(())
    }
}

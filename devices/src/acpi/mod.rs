//! The registers behind the guest's ACPI tables: power management, events and hotplug.

mod hotplug;
mod power;

pub use hotplug::{HotplugController, HotplugState, HotplugTarget};
pub use power::{AcpiEvent, AcpiModel, Power, PowerState};

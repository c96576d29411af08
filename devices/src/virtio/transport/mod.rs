//! How the guest finds and sets up a device: one core, under two sets of registers.

mod core;
mod mmio;
mod pci;
mod pci_interrupt;

use std::any::Any;
use std::sync::{Arc, MutexGuard};

pub use self::core::{Core, CoreState};
pub use mmio::{MmioState, MmioTransport};
pub use pci::{PciResources, PciState, PciTransport};

use super::{DeviceContext, VirtioDevice};
use crate::GuestRam;
use crate::device::Device;
use crate::irq::IoEventRegistry;

/// A virtio device, with all that any transport needs to run it.
pub struct TransportInputs {
    pub device: Box<dyn VirtioDevice>,
    pub context: Arc<DeviceContext>,
    pub ram: Arc<GuestRam>,
    pub io_events: Arc<dyn IoEventRegistry>,
}

/// The id under which the transport of the device `id` is saved.
pub fn component_id(id: &str) -> String {
    format!("{id}/transport")
}

/// Locks the core of a device, if it is a virtio device.
pub fn core_of(device: &dyn Device) -> Option<MutexGuard<'_, Core>> {
    let device: &dyn Any = device;
    let on_pci = device.downcast_ref().map(PciTransport::core);
    on_pci.or_else(|| device.downcast_ref().map(MmioTransport::core))
}

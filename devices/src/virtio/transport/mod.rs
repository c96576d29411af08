//! How the guest finds and sets up a device: one core, under two sets of registers.

mod core;
mod mmio;
mod pci;

use std::sync::{Arc, MutexGuard};

use serde::{Deserialize, Serialize};

pub use self::core::{Core, CoreState};
pub use mmio::{MmioState, MmioTransport};
pub use pci::{PciState, PciTransport};

use super::{Link, VirtioDevice};
use crate::GuestRam;
use crate::irq::Doorbells;

/// A device, with all that any transport needs to run it.
pub struct Attachment {
    pub device: Box<dyn VirtioDevice>,
    pub link: Arc<Link>,
    pub ram: Arc<GuestRam>,
    pub doorbells: Arc<dyn Doorbells>,
}

/// The VMM's side of a transport.
pub trait Transport: Send + Sync {
    fn core(&self) -> MutexGuard<'_, Core>;
    /// The core must be paused.
    fn save(&self) -> TransportState;
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum TransportState {
    Mmio(MmioState),
    Pci(PciState),
}

//! PCI: a root bus, root ports with a bus behind each, and the functions on them.

mod address;
mod config;
mod mechanisms;
mod msix;
mod root;
mod root_port;

pub use address::PciAddress;
pub use config::{Bar, BarKind, ConfigSpace, Identity};
pub use mechanisms::{ConfigPorts, ConfigPortsState, Ecam};
pub use msix::{Msix, MsixState};
pub use root::{HostBridge, PciFunction, PciRoot, Windows};
pub use root_port::{RootPort, RootPortState};

#[cfg(test)]
mod tests;

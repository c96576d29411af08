//! One PCI bus, whose functions have one memory BAR each and interrupt by MSI-X.

mod config;
mod msix;
mod root;

pub(crate) use config::{ConfigSpace, Identity};
pub(crate) use msix::{Msix, MsixState};
pub use root::{ConfigPorts, Ecam, PciFunction, PciRoot};

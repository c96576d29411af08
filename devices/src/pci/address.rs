//! Where a function is plugged in.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The place of a function: on the root bus, or behind the root port that is at this place on it.
///
/// It has no bus number, because the guest chooses those and may change them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PciAddress {
    #[serde(default)]
    pub behind_root_port: bool,
    pub slot: u8,
    #[serde(default)]
    pub function: u8,
}

impl PciAddress {
    /// Slots on a bus.
    pub const SLOTS: u8 = 32;
    /// Functions in a slot.
    pub const FUNCTIONS: u8 = 8;

    pub const fn on_root_bus(slot: u8, function: u8) -> Self {
        Self {
            behind_root_port: false,
            slot,
            function,
        }
    }

    /// The one place behind the root port at this address.
    pub const fn downstream(self) -> Self {
        Self {
            behind_root_port: true,
            ..self
        }
    }

    /// The address of the root port that this is behind, or else this address itself.
    pub const fn upstream(self) -> Self {
        Self::on_root_bus(self.slot, self.function)
    }

    /// Slot and function in one byte, as configuration accesses have them.
    pub const fn devfn(self) -> u8 {
        self.slot << 3 | self.function
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let below = if self.behind_root_port { "/00.0" } else { "" };
        write!(out, "00:{:02x}.{}{below}", self.slot, self.function)
    }
}

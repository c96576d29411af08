//! The memory controller, which places configuration space and guards the memory of SMM.

use std::io;
use std::sync::{Mutex, Weak};

use serde::{Deserialize, Serialize};

use crate::bus::BusDevice;
use crate::device::Device;
use crate::pci::{Bar, BarKind, ConfigSpace, Ecam, Identity, PciFunction, PciRoot};
use crate::state::{State, Versioned};
use crate::{SetVisible, lock};

/// QEMU's addition to the chip: how many MiB TSEG has.
const TSEG_MIB: usize = 0x50;
const PCIEXBAR: usize = 0x60;
const PCIEXBAR_ENABLED: u64 = 1;
const ECAM_LEN: u64 = 256 << 20;
const SMRAM: usize = 0x9d;
const SMRAM_ENABLED: u8 = 0x08;
const SMRAM_LOCKED: u8 = 0x10;
const ESMRAMC: usize = 0x9e;
const ESMRAMC_HIDE_TSEG: u8 = 0x01;
const ESMRAMC_TSEG_SIZE: u8 = 0x06;
/// Always set, which tells OVMF that there is SMRAM.
const ESMRAMC_CACHEABLE: u8 = 0x38;
/// Where the firmware notes the start of TSEG, to read it back later.
const TSEG_BASE: usize = 0xac;

/// The top of the memory below 4 GiB, called TSEG, which firmware can keep for SMM.
pub struct Smram {
    pub len: u64,
    /// Shows it to processors that are not in SMM, or hides it.
    pub set_visible: SetVisible,
}

/// The saved state of a [`Q35HostBridge`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct HostBridgeState {
    config_space: Vec<u8>,
}

impl Versioned for HostBridgeState {}

/// The function in slot 0 of a machine that boots by UEFI.
pub struct Q35HostBridge {
    space: Mutex<ConfigSpace>,
    smram: Option<Smram>,
    /// Weak, because the root complex holds this.
    root: Weak<PciRoot>,
}

impl Q35HostBridge {
    pub fn new(root: Weak<PciRoot>, smram: Option<Smram>, saved: Option<HostBridgeState>) -> Self {
        let mut space = ConfigSpace::new(&Identity {
            vendor: 0x8086,
            device: 0x29c0,
            revision: 0,
            class: 0x06_0000,
            subsystem: Some((0x1af4, 0x1100)),
        });
        space.allow(PCIEXBAR, &[PCIEXBAR_ENABLED as u8, 0, 0, 0xf0]);
        if let Some(smram) = &smram {
            space.set(TSEG_MIB, &((smram.len >> 20) as u16).to_le_bytes());
            space.set(ESMRAMC, &[ESMRAMC_CACHEABLE]);
            space.allow(SMRAM, &[SMRAM_ENABLED | SMRAM_LOCKED]);
            space.allow(ESMRAMC, &[ESMRAMC_HIDE_TSEG | ESMRAMC_TSEG_SIZE]);
            space.allow(TSEG_BASE, &[0, 0, 0xf0, 0xff]);
        }
        let bridge = Self {
            space: Mutex::new(space),
            smram,
            root,
        };
        if let Some(saved) = saved {
            bridge.write_config(0, &saved.config_space);
        }
        bridge
    }
}

fn has(space: &ConfigSpace, register: usize, bit: u8) -> bool {
    space.get(register, 1) as u8 & bit != 0
}

fn hides_tseg(space: &ConfigSpace) -> bool {
    has(space, SMRAM, SMRAM_ENABLED) && has(space, ESMRAMC, ESMRAMC_HIDE_TSEG)
}

impl PciFunction for Q35HostBridge {
    fn read_config(&self, offset: usize, data: &mut [u8]) {
        lock(&self.space).read(offset, data);
    }

    fn write_config(&self, offset: usize, data: &[u8]) {
        let space = &mut *lock(&self.space);
        let was_hidden = hides_tseg(space);
        space.write(offset, data);
        // The firmware locks the registers before it runs anyone else's code. Only a reset undoes it.
        if has(space, SMRAM, SMRAM_LOCKED) {
            space.allow(SMRAM, &[0, 0]);
            space.allow(TSEG_BASE, &[0; 4]);
        }
        if let Some(smram) = &self.smram
            && hides_tseg(space) != was_hidden
        {
            (smram.set_visible)(was_hidden);
        }
    }

    /// Configuration space is mapped as if it were a BAR, wherever this build of OVMF wants it.
    fn bars(&self) -> Vec<Bar> {
        let register = lock(&self.space).get(PCIEXBAR, 4);
        let start = register & !(ECAM_LEN - 1);
        Vec::from_iter((register & PCIEXBAR_ENABLED != 0).then_some(Bar {
            index: 0,
            kind: BarKind::Memory32,
            addresses: start..start + ECAM_LEN,
        }))
    }

    fn read_bar(&self, _: usize, offset: u64, data: &mut [u8]) {
        if let Some(root) = self.root.upgrade() {
            Ecam(root).read(offset, data);
        }
    }

    fn write_bar(&self, _: usize, offset: u64, data: &[u8]) {
        if let Some(root) = self.root.upgrade() {
            Ecam(root).write(offset, data);
        }
    }
}

impl Device for Q35HostBridge {
    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        let config_space = lock(&self.space).save();
        state.put(id, &HostBridgeState { config_space });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn locked_smram_stays_hidden_through_a_snapshot() {
        let (sender, changes) = mpsc::channel();
        let bridge = |saved| {
            let sender = sender.clone();
            let smram = Smram {
                len: 16 << 20,
                set_visible: Box::new(move |visible| sender.send(visible).unwrap()),
            };
            Q35HostBridge::new(Weak::new(), Some(smram), saved)
        };
        let (first, mut state) = (bridge(None), State::default());
        first.write_config(SMRAM, &[SMRAM_ENABLED, ESMRAMC_HIDE_TSEG]);
        first.write_config(ESMRAMC, &[0]);
        first.write_config(SMRAM, &[SMRAM_ENABLED | SMRAM_LOCKED, ESMRAMC_HIDE_TSEG]);
        first.write_config(SMRAM, &[0, 0]);
        assert_eq!(Vec::from_iter(changes.try_iter()), [false, true, false]);

        first.save("bridge", &mut state).unwrap();
        bridge(Some(state.take("bridge").unwrap())).write_config(SMRAM, &[0, 0]);
        assert_eq!(Vec::from_iter(changes.try_iter()), [false]);
    }
}

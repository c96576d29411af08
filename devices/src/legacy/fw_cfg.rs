//! QEMU's fw_cfg interface, through which firmware learns about the machine.

use std::collections::BTreeMap;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use crate::bus::{BusDevice, read_bytes, value_of};
use crate::lock;

const SIGNATURE: u16 = 0x00;
const FEATURES: u16 = 0x01;
const CPUS: u16 = 0x05;
const MAX_CPUS: u16 = 0x0f;
const DIRECTORY: u16 = 0x19;
const FIRST_FILE: u16 = 0x20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FwCfgState {
    items: BTreeMap<u16, Vec<u8>>,
    selected: u16,
    position: u64,
}

impl FwCfgState {
    pub fn new(cpus: u8, files: Vec<(&str, Vec<u8>)>) -> Self {
        let mut items = BTreeMap::from([
            (SIGNATURE, b"QEMU".to_vec()),
            // The port interface only, without DMA.
            (FEATURES, vec![1, 0, 0, 0]),
            (CPUS, vec![cpus, 0]),
            (MAX_CPUS, vec![cpus, 0]),
        ]);
        let mut directory = (files.len() as u32).to_be_bytes().to_vec();
        for (key, (name, contents)) in (FIRST_FILE..).zip(files) {
            let end = directory.len() + 64;
            directory.extend((contents.len() as u32).to_be_bytes());
            directory.extend(key.to_be_bytes());
            directory.extend([0, 0]);
            directory.extend(name.bytes());
            directory.resize(end, 0);
            items.insert(key, contents);
        }
        items.insert(DIRECTORY, directory);
        Self {
            items,
            selected: SIGNATURE,
            position: 0,
        }
    }
}

pub struct FwCfg(Mutex<FwCfgState>);

impl FwCfg {
    pub fn new(state: FwCfgState) -> Self {
        Self(Mutex::new(state))
    }

    pub fn save(&self) -> FwCfgState {
        lock(&self.0).clone()
    }
}

impl BusDevice for FwCfg {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let FwCfgState {
            items,
            selected,
            position,
        } = &mut *lock(&self.0);
        if let (1, Some(item)) = (offset, items.get(selected)) {
            read_bytes(item, *position, data);
            *position = position.saturating_add(data.len() as u64);
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        if offset == 0 {
            let mut state = lock(&self.0);
            (state.selected, state.position) = (value_of(data) as u16, 0);
        }
    }
}

//! QEMU's fw_cfg interface, through which firmware learns about the machine.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use vm_memory::{Bytes, GuestAddress};

use crate::bus::{BusDevice, read_bytes, value_of};
use crate::device::Device;
use crate::state::{State, Versioned};
use crate::{GuestRam, lock};

// Items.
const SIGNATURE: u16 = 0x00;
const FEATURES: u16 = 0x01;
const CPUS: u16 = 0x05;
const MAX_CPUS: u16 = 0x0f;
const DIRECTORY: u16 = 0x19;
const FIRST_FILE: u16 = 0x20;

const HAS_PORTS: u8 = 1;
const HAS_DMA: u8 = 2;

// Ports.
const SELECTOR: u64 = 0;
const DATA: u64 = 1;
const DMA_ADDRESS_HIGH: u64 = 4;
const DMA_ADDRESS_LOW: u64 = 8;

// The control word of a DMA request. Its upper half is the item to select.
const DMA_FAILED: u32 = 0x01;
const DMA_READ: u32 = 0x02;
const DMA_SKIP: u32 = 0x04;
const DMA_SELECT: u32 = 0x08;
const DMA_CHUNK: u64 = 64 << 10;

/// The items that an [`FwCfg`] holds, and how far the guest has read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FwCfgState {
    items: BTreeMap<u16, Vec<u8>>,
    selected: u16,
    position: u64,
    #[serde(default)]
    dma_address_high: u32,
}

impl Versioned for FwCfgState {}

impl FwCfgState {
    /// `apic_id_limit` is one more than the highest APIC id that a vCPU can come to have.
    pub fn new(cpus: u8, apic_id_limit: u8, files: Vec<(&str, Vec<u8>)>) -> Self {
        let mut items = BTreeMap::from([
            (SIGNATURE, b"QEMU".to_vec()),
            (FEATURES, vec![HAS_PORTS, 0, 0, 0]),
            (CPUS, vec![cpus, 0]),
            (MAX_CPUS, vec![apic_id_limit, 0]),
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
            dma_address_high: 0,
        }
    }

    /// Adds an item that has a number instead of a name.
    pub fn insert(&mut self, key: u16, contents: Vec<u8>) {
        self.items.insert(key, contents);
    }

    /// Tells the firmware of the DMA interface, which the device must then be given.
    pub fn announce_dma(&mut self) {
        self.insert(FEATURES, vec![HAS_PORTS | HAS_DMA, 0, 0, 0]);
    }
}

/// An item that is too large to keep in memory or in a snapshot, such as a kernel.
pub struct FileItem {
    pub file: Arc<File>,
    pub range: Range<u64>,
}

/// The DMA interface, and the items that are worth reading through it.
pub struct FwCfgDma {
    pub ram: Arc<GuestRam>,
    pub files: BTreeMap<u16, FileItem>,
}

/// A store of numbered items and named files, which firmware reads through ports or by DMA.
pub struct FwCfg {
    state: Mutex<FwCfgState>,
    dma: Option<FwCfgDma>,
}

impl FwCfg {
    pub const LEN: u64 = 12;

    pub fn new(state: FwCfgState, dma: Option<FwCfgDma>) -> Self {
        let state = Mutex::new(state);
        Self { state, dma }
    }

    /// Reads on in the selected item. What lies past its end is left as it is in `data`.
    fn read_item(&self, state: &mut FwCfgState, data: &mut [u8]) -> io::Result<()> {
        let position = state.position;
        state.position = position.saturating_add(data.len() as u64);
        if let Some(item) = state.items.get(&state.selected) {
            read_bytes(item, position, data);
        } else if let Some(dma) = &self.dma
            && let Some(FileItem { file, range }) = dma.files.get(&state.selected)
        {
            let start = range.start.saturating_add(position).min(range.end);
            let len = data.len().min((range.end - start) as usize);
            file.read_exact_at(&mut data[..len], start)?;
        }
        Ok(())
    }

    /// Carries out the request at `address`, whose three fields are big-endian.
    fn transfer(&self, state: &mut FwCfgState, ram: &GuestRam, address: u64) -> Option<()> {
        let request = u128::from_be_bytes(ram.read_obj(GuestAddress(address)).ok()?);
        let (control, len) = ((request >> 96) as u32, u64::from((request >> 64) as u32));
        if control & DMA_SELECT != 0 {
            (state.selected, state.position) = ((control >> 16) as u16, 0);
        }
        if control & DMA_READ != 0 {
            for done in (0..len).step_by(DMA_CHUNK as usize) {
                let mut chunk = vec![0; (len - done).min(DMA_CHUNK) as usize];
                self.read_item(state, &mut chunk).ok()?;
                let target = GuestAddress((request as u64).checked_add(done)?);
                ram.write_slice(&chunk, target).ok()?;
            }
        } else if control & DMA_SKIP != 0 {
            state.position = state.position.saturating_add(len);
        }
        // A write is dropped. OVMF only ever writes which of the offered features it takes.
        Some(())
    }
}

impl Device for FwCfg {
    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        state.put(id, &*lock(&self.state));
        Ok(())
    }
}

impl BusDevice for FwCfg {
    fn read(&self, offset: u64, data: &mut [u8]) {
        if offset == DATA {
            // A port has no way to report an error.
            let _ = self.read_item(&mut lock(&self.state), data);
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        let state = &mut *lock(&self.state);
        let half_address = (value_of(data) as u32).swap_bytes();
        match (offset, &self.dma) {
            (SELECTOR, _) => (state.selected, state.position) = (value_of(data) as u16, 0),
            (DMA_ADDRESS_HIGH, Some(_)) => state.dma_address_high = half_address,
            (DMA_ADDRESS_LOW, Some(FwCfgDma { ram, .. })) => {
                let high = std::mem::take(&mut state.dma_address_high);
                let address = u64::from(high) << 32 | u64::from(half_address);
                let outcome = self
                    .transfer(state, ram, address)
                    .map_or(DMA_FAILED, |()| 0);
                let _ = ram.write_obj(outcome.to_be_bytes(), GuestAddress(address));
            }
            _ => {}
        }
    }
}

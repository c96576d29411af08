//! An MSI-X table.
//!
//! A vector's bell is connected only while the vector is unmasked. Whoever rings it, a worker or
//! the host kernel, never looks at the mask: a ring that stays in the bell is the pending bit.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::bus::{read_bytes, value_of};
use crate::irq::{Bell, MsiMessage, MsiRouter};

const ENTRY_LEN: usize = 16;
const ENTRY_CONTROL: usize = 12;
const ENTRY_MASKED: u8 = 1;
const ENABLED: u16 = 0x8000;
const ALL_MASKED: u16 = 0x4000;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct MsixState {
    table: Vec<u8>,
}

pub struct Msix {
    table: Vec<u8>,
    control: u16,
    bells: Vec<Bell>,
    connected: Vec<Option<MsiMessage>>,
    router: Arc<dyn MsiRouter>,
}

impl Msix {
    pub const CAPABILITY: u8 = 0x11;
    pub const WRITABLE_CONTROL: u16 = ENABLED | ALL_MASKED;

    /// Pending bits are not saved, since a restored device raises all its interrupts anyway.
    pub fn new(bells: Vec<Bell>, router: Arc<dyn MsiRouter>, saved: Option<MsixState>) -> Self {
        let mut table = vec![0; bells.len() * ENTRY_LEN];
        table
            .chunks_mut(ENTRY_LEN)
            .for_each(|entry| entry[ENTRY_CONTROL] = ENTRY_MASKED);
        if let Some(saved) = saved {
            read_bytes(&saved.table, 0, &mut table);
        }
        Self {
            table,
            control: 0,
            connected: vec![None; bells.len()],
            bells,
            router,
        }
    }

    pub fn set_control(&mut self, control: u16) {
        if control != self.control {
            self.control = control;
            (0..self.bells.len()).for_each(|vector| self.route(vector));
        }
    }

    pub fn read_table(&self, offset: u64, data: &mut [u8]) {
        read_bytes(&self.table, offset, data);
    }

    pub fn write_table(&mut self, offset: usize, data: &[u8]) {
        let whole = matches!(data.len(), 4 | 8) && offset.is_multiple_of(data.len());
        if let Some(target) = self
            .table
            .get_mut(offset..offset + data.len())
            .filter(|_| whole)
        {
            target.copy_from_slice(data);
            self.route(offset / ENTRY_LEN);
        }
    }

    pub fn read_pending(&self, offset: usize, data: &mut [u8]) {
        let vectors = self
            .bells
            .iter()
            .zip(&self.connected)
            .skip(offset * 8)
            .take(data.len() * 8);
        for (bit, (bell, connected)) in vectors.enumerate() {
            if connected.is_none() && bell.take() {
                bell.ring();
                data[bit / 8] |= 1 << (bit % 8);
            }
        }
    }

    pub fn save(&self) -> MsixState {
        MsixState {
            table: self.table.clone(),
        }
    }

    fn route(&mut self, vector: usize) {
        let entry = &self.table[vector * ENTRY_LEN..][..ENTRY_LEN];
        let live = self.control & Self::WRITABLE_CONTROL == ENABLED
            && entry[ENTRY_CONTROL] & ENTRY_MASKED == 0;
        let wanted = live.then(|| MsiMessage {
            address: value_of(&entry[..8]),
            data: value_of(&entry[8..12]) as u32,
        });
        if wanted == self.connected[vector] {
            return;
        }
        let routed = match wanted {
            Some(message) => self.router.connect(&self.bells[vector], message),
            None => self.router.disconnect(&self.bells[vector]),
        };
        match routed {
            Ok(()) => self.connected[vector] = wanted,
            Err(error) => log::warn!("cannot route MSI-X vector {vector}: {error}"),
        }
    }
}

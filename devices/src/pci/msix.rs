//! An MSI-X table.
//!
//! Masking a vector unregisters its irqfd from KVM. Whoever raises an interrupt, a worker or vhost,
//! just writes the eventfd and need not know of the mask: a signal that stays in the eventfd is the
//! vector's pending bit.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::bus::{read_bytes, value_of};
use crate::irq::{EventNotifier, MsiMessage, MsiRoute, MsiRouter};

const ENTRY_LEN: usize = 16;
const ENTRY_CONTROL: usize = 12;
const ENTRY_MASKED: u8 = 1;
const ENABLED: u16 = 0x8000;
const ALL_MASKED: u16 = 0x4000;

/// The saved state of an [`Msix`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct MsixState {
    table: Vec<u8>,
}

struct Vector {
    notifier: EventNotifier,
    route: Box<dyn MsiRoute>,
    /// What it delivers, while it is unmasked.
    message: Option<MsiMessage>,
}

/// The MSI-X table of a function. It owns the route of each vector.
pub struct Msix {
    table: Vec<u8>,
    control: u16,
    vectors: Vec<Vector>,
}

impl Msix {
    pub const CAPABILITY: u8 = 0x11;
    pub const WRITABLE_CONTROL: u16 = ENABLED | ALL_MASKED;

    /// Pending bits are not saved, since a restored device raises all its interrupts anyway.
    pub fn new(
        notifiers: Vec<EventNotifier>,
        router: Arc<dyn MsiRouter>,
        saved: Option<MsixState>,
    ) -> Self {
        let mut table = vec![0; notifiers.len() * ENTRY_LEN];
        table
            .chunks_mut(ENTRY_LEN)
            .for_each(|entry| entry[ENTRY_CONTROL] = ENTRY_MASKED);
        if let Some(saved) = saved {
            read_bytes(&saved.table, 0, &mut table);
        }
        let vector = |notifier: EventNotifier| Vector {
            route: router.clone().route(notifier.clone()),
            notifier,
            message: None,
        };
        Self {
            table,
            control: 0,
            vectors: notifiers.into_iter().map(vector).collect(),
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.control & ENABLED != 0
    }

    pub fn set_control(&mut self, control: u16) {
        if control != self.control {
            self.control = control;
            (0..self.vectors.len()).for_each(|vector| self.route(vector));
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
        let vectors = self.vectors.iter().skip(offset * 8).take(data.len() * 8);
        for (bit, vector) in vectors.enumerate() {
            if vector.message.is_none() && vector.notifier.clear() {
                vector.notifier.signal();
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
        let Vector { route, message, .. } = &mut self.vectors[vector];
        if wanted == *message {
            return;
        }
        let routed = match wanted {
            Some(wanted) => route.enable(wanted),
            None => route.disable(),
        };
        match routed {
            Ok(()) => *message = wanted,
            Err(error) => log::warn!("cannot route MSI-X vector {vector}: {error}"),
        }
    }
}

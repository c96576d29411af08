//! KVM's memory slots, through which vCPUs reach guest memory.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use devices::lock;
use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, KVM_MEM_READONLY};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::{Mapping, Memory};
use crate::arch::{MemorySlots, Slot};
use crate::error::{Context, Result};
use crate::sys;

/// The upper half of a slot's number is its address space, and the second is that of SMM.
const SMM_ADDRESS_SPACE: u32 = 1 << 16;

/// A [`Slot`] that KVM has.
struct Installed {
    number: u32,
    address: u64,
    len: u64,
    flags: u32,
}

impl Installed {
    fn is_logged(&self) -> bool {
        self.flags == KVM_MEM_LOG_DIRTY_PAGES
    }
}

/// Every slot that is in use.
#[derive(Default)]
pub(super) struct Slots {
    /// By the start of what each shows, and whether it is for SMM.
    ram: BTreeMap<(u64, bool), Installed>,
    /// The slot number and the mapping of each file, by guest address.
    pub files: BTreeMap<u64, (u32, Mapping)>,
}

impl Slots {
    pub fn free_address(&self, lowest: u64, len: u64) -> u64 {
        self.files
            .iter()
            .fold(lowest, |start, (&other, (_, mapping))| {
                let other_end = other + mapping.size() as u64;
                let overlaps = start < other_end && other < start.saturating_add(len);
                if overlaps { other_end } else { start }
            })
    }

    pub fn free_number(&self) -> u32 {
        let number = |slot: &Installed| slot.number & !SMM_ADDRESS_SPACE;
        let mut used: Vec<_> = self.ram.values().map(number).collect();
        used.extend(self.files.values().map(|slot| slot.0));
        used.sort_unstable();
        (0..)
            .zip(&used)
            .find(|(number, used)| number != *used)
            .map_or(used.len() as u32, |gap| gap.0)
    }
}

impl Memory {
    /// Adds or removes the slot for `range`, which lies in one region.
    pub fn set_slot_enabled(&self, range: Range<u64>, enabled: bool) -> io::Result<()> {
        self.place_slot(
            &Slot::writable(range.clone()),
            enabled.then_some(range.start),
        )
    }

    /// Shows a slot's memory to the vCPUs at `address` from now on, or nowhere.
    pub fn place_slot(&self, slot: &Slot, address: Option<u64>) -> io::Result<()> {
        let Range { start, end } = slot.source;
        let mut slots = lock(&self.slots);
        if let Some(old) = slots.ram.remove(&(start, slot.in_smm)) {
            let removed = self.install(start, &Installed { len: 0, ..old });
            // The slot's dirty log has gone with it.
            if old.is_logged() {
                self.dirty.mark(start..end);
            }
            removed?;
        }
        if let Some(address) = address {
            let new = Installed {
                number: slots.free_number() | if slot.in_smm { SMM_ADDRESS_SPACE } else { 0 },
                address,
                len: end - start,
                flags: match slot.is_read_only {
                    true => KVM_MEM_READONLY,
                    false => self.writable_flags(),
                },
            };
            self.install(start, &new)?;
            slots.ram.insert((start, slot.in_smm), new);
        }
        Ok(())
    }

    /// Starts or stops logging the pages that are written, unless they are always logged.
    pub fn set_logging(&self, is_on: bool) -> Result<()> {
        let mut slots = lock(&self.slots);
        self.dirty.set_on(is_on || self.tracks_dirty_pages);
        let flags = self.writable_flags();
        for (&(start, _), slot) in &mut slots.ram {
            if slot.flags != KVM_MEM_READONLY && slot.flags != flags {
                self.install(start, &Installed { flags, ..*slot })
                    .context("KVM cannot log the guest's writes")?;
                slot.flags = flags;
            }
        }
        Ok(())
    }

    /// Adds what vCPUs wrote to the bitmap. KVM reads and clears its log in one step.
    pub(super) fn collect_dirty_pages(&self) -> Result<()> {
        let slots = lock(&self.slots);
        for (&(start, _), slot) in slots.ram.iter().filter(|(_, slot)| slot.is_logged()) {
            let log = self.vm.get_dirty_log(slot.number, slot.len as usize);
            (self.dirty).merge(start, log.context("cannot read KVM's dirty log")?);
        }
        Ok(())
    }

    fn writable_flags(&self) -> u32 {
        match self.dirty.is_on() {
            true => KVM_MEM_LOG_DIRTY_PAGES,
            false => 0,
        }
    }

    /// Tells KVM of a slot that shows the memory from `source` on.
    fn install(&self, source: u64, slot: &Installed) -> io::Result<()> {
        let region = self.ram.find_region(GuestAddress(source));
        let region = region.ok_or(io::ErrorKind::InvalidInput)?;
        let offset = source - region.start_addr().0;
        sys::set_slot(
            &self.vm,
            slot.number,
            slot.flags,
            slot.address,
            region,
            offset,
            slot.len,
        )
    }
}

impl MemorySlots for Memory {
    fn move_slot(&self, slot: &Slot, address: Option<u64>) {
        match (self.place_slot(slot, address), address) {
            (Ok(()), _) => {}
            // The guest has chosen an address that is taken, and finds nothing there.
            (Err(error), Some(address)) => log::debug!("no slot at {address:#x}: {error}"),
            // To go on would leave the memory of SMM open to the guest's kernel.
            (Err(error), None) => panic!("KVM does not remove a slot: {error}"),
        }
    }
}

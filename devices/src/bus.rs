//! Routes the guest's port and memory accesses to devices.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::lock;

/// Something on a bus. `offset` is inside its range; `data` has any length that the guest chose.
pub trait BusDevice: Send + Sync {
    /// `data` arrives zeroed.
    fn read(&self, offset: u64, data: &mut [u8]);
    fn write(&self, offset: u64, data: &[u8]);
}

struct Mapping {
    end: u64,
    device: Arc<dyn BusDevice>,
}

/// An address space that can change while the guest runs.
#[derive(Default)]
pub struct Bus {
    by_start: Mutex<BTreeMap<u64, Mapping>>,
}

/// The guest's address spaces.
#[derive(Clone, Default)]
pub struct Buses {
    pub ports: Arc<Bus>,
    pub memory: Arc<Bus>,
    /// What takes writes only from a vCPU in System Management Mode.
    pub smm_memory: Arc<Bus>,
}

impl Bus {
    pub fn insert(&self, range: Range<u64>, device: Arc<dyn BusDevice>) -> io::Result<()> {
        let mut mappings = lock(&self.by_start);
        let below = mappings.range(..range.end).next_back();
        if below.is_some_and(|(_, below)| below.end > range.start) {
            return Err(io::Error::other(format!(
                "addresses {range:#x?} are in use"
            )));
        }
        mappings.insert(
            range.start,
            Mapping {
                end: range.end,
                device,
            },
        );
        Ok(())
    }

    pub fn remove(&self, start: u64) {
        lock(&self.by_start).remove(&start);
    }

    /// An address with no device reads as all ones, as it does on a real bus.
    pub fn read(&self, address: u64, data: &mut [u8]) {
        match self.find(address) {
            Some((offset, device)) => {
                data.fill(0);
                device.read(offset, data);
            }
            None => data.fill(0xff),
        }
    }

    pub fn write(&self, address: u64, data: &[u8]) {
        if let Some((offset, device)) = self.find(address) {
            device.write(offset, data);
        }
    }

    /// The lock is gone before the device runs, so a device may change the bus.
    fn find(&self, address: u64) -> Option<(u64, Arc<dyn BusDevice>)> {
        let mappings = lock(&self.by_start);
        let (start, mapping) = mappings.range(..=address).next_back()?;
        (address < mapping.end).then(|| (address - start, mapping.device.clone()))
    }
}

/// Copies what `registers` holds at `offset`, as far as both reach.
pub(crate) fn read_bytes(registers: &[u8], offset: u64, data: &mut [u8]) {
    let source = registers.get(offset as usize..).unwrap_or_default();
    let len = source.len().min(data.len());
    data[..len].copy_from_slice(&source[..len]);
}

/// The little-endian value of an access.
pub(crate) fn value_of(data: &[u8]) -> u64 {
    let mut bytes = [0; 8];
    read_bytes(data, 0, &mut bytes);
    u64::from_le_bytes(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    struct EchoOffset;

    impl BusDevice for EchoOffset {
        fn read(&self, offset: u64, data: &mut [u8]) {
            data[0] = offset as u8;
        }
        fn write(&self, _: u64, _: &[u8]) {}
    }

    #[test]
    fn ranges_do_not_overlap_and_gaps_float_high() {
        let bus = Bus::default();
        bus.insert(10..20, Arc::new(EchoOffset)).unwrap();
        for taken in [5..11, 19..30, 12..13, 0..100] {
            assert!(bus.insert(taken, Arc::new(EchoOffset)).is_err());
        }
        bus.insert(20..21, Arc::new(EchoOffset)).unwrap();
        let read = |address| {
            let mut byte = [0];
            bus.read(address, &mut byte);
            byte[0]
        };
        assert_eq!([9, 10, 19, 20, 21].map(read), [0xff, 0, 9, 0, 0xff]);
    }
}

//! virtio-blk. Each command's first argument is the disk's index.

use alloc::string::String;
use alloc::{format, vec};

use virtio_drivers::device::blk::{SECTOR_SIZE, VirtIOBlk};
use virtio_drivers::transport::DeviceType;

use super::{Arguments, Outcome};
use crate::machine::{Machine, Transport};
use crate::sys::Physical;

const SECTORS_PER_REQUEST: usize = 129;

fn open(
    machine: &Machine,
    arguments: &mut Arguments,
) -> virtio_drivers::Result<VirtIOBlk<Physical, Transport>> {
    VirtIOBlk::new(machine.open(DeviceType::Block, arguments.number()))
}

/// `block-info:DISK`
pub fn info(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    let mut disk = open(machine, arguments)?;
    let mut serial = [0; 20];
    let len = disk.device_id(&mut serial)?;
    Ok(format!(
        "sectors={} read-only={} serial={}",
        disk.capacity(),
        disk.readonly(),
        String::from_utf8_lossy(&serial[..len])
    ))
}

/// `block-write:DISK:SECTOR:COUNT:SEED` fills each 8 bytes with their offset plus `SEED`, and flushes.
pub fn write(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    let mut disk = open(machine, arguments)?;
    let (first, count, seed) = (arguments.number(), arguments.number(), arguments.number());
    for (sector, len) in requests(first, count) {
        let mut data = vec![0; len];
        for (word, offset) in data.chunks_mut(8).zip((sector * SECTOR_SIZE..).step_by(8)) {
            word.copy_from_slice(&(offset + seed).to_le_bytes());
        }
        disk.write_blocks(sector, &data)?;
    }
    disk.flush().map(|()| "ok".into())
}

/// `block-sum:DISK:SECTOR:COUNT` prints the sectors' FNV-1a hash.
pub fn sum(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    let mut disk = open(machine, arguments)?;
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    for (sector, len) in requests(arguments.number(), arguments.number()) {
        let mut data = vec![0; len];
        disk.read_blocks(sector, &mut data)?;
        hash = data.iter().fold(hash, |hash, &byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
    }
    Ok(format!("{hash:016x}"))
}

/// Each request's first sector, and its length in bytes.
fn requests(first: usize, count: usize) -> impl Iterator<Item = (usize, usize)> {
    let end = first + count;
    (first..end)
        .step_by(SECTORS_PER_REQUEST)
        .map(move |sector| {
            (
                sector,
                (end - sector).min(SECTORS_PER_REQUEST) * SECTOR_SIZE,
            )
        })
}

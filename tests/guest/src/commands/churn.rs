//! Guests that keep writing, for whatever copies a VM while it runs.

use alloc::vec;
use alloc::vec::Vec;

use virtio_drivers::PAGE_SIZE;
use virtio_drivers::device::blk::{SECTOR_SIZE, VirtIOBlk};
use virtio_drivers::transport::DeviceType;

use super::{Arguments, Outcome};
use crate::machine::Machine;
use crate::serial::println;
use crate::sys::{Physical, peek, poke};

/// Memory from here on is beyond the image and the heap.
const FREE_MEMORY: u64 = 16 << 20;
/// How many blocks of 4 KiB each disk needs.
const BLOCKS: u64 = 256;
const PAGES_PER_ROUND: u64 = 16;

/// `churn:DISKS:MIB` never ends. It panics if memory or a disk loses a write.
///
/// Round N writes N to the block N modulo 256 of each disk, which must start as zeroes. It flushes
/// them, writes a few pages, and prints `churn: N`. Everything is checked before it is overwritten.
pub fn churn(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    let mut disks = Vec::new();
    for index in 0..arguments.number() {
        let disk = VirtIOBlk::<Physical, _>::new(machine.open(DeviceType::Block, index))?;
        // Only the device writes these, so they tell whether its writes are followed too.
        disks.push((disk, vec![0; BLOCKS as usize * PAGE_SIZE]));
    }
    let pages = arguments.number() as u64 * 256;
    let block_of = |round: u64| round.to_le_bytes().repeat(PAGE_SIZE / 8);
    for round in 0_u64.. {
        let block = (round % BLOCKS) as usize;
        let sector = block * PAGE_SIZE / SECTOR_SIZE;
        for (disk, buffers) in &mut disks {
            let buffer = &mut buffers[block * PAGE_SIZE..][..PAGE_SIZE];
            let laps_ago = |laps| block_of(round.saturating_sub(laps * BLOCKS));
            assert!(*buffer == laps_ago(2), "a read was lost");
            disk.read_blocks(sector, buffer)?;
            assert!(*buffer == laps_ago(1), "a write to a disk was lost");
            disk.write_blocks(sector, &block_of(round))?;
            disk.flush()?;
        }
        for count in round * PAGES_PER_ROUND..(round + 1) * PAGES_PER_ROUND {
            let address = FREE_MEMORY + count % pages * PAGE_SIZE as u64;
            assert!(
                peek::<u64>(address) == count.saturating_sub(pages),
                "a page was lost"
            );
            poke(address, count);
        }
        println!("churn: {round}");
    }
    unreachable!()
}

/// `rewrite:MIB` writes every page of that much memory, again and again, and prints `rewrite: go`
/// after the first time. It prints an empty line for each 256 KiB, or without any just as often,
/// so a gap in its output is a time in which it did not run.
pub fn rewrite(_: &Machine, arguments: &mut Arguments) -> Outcome {
    const STEP: u64 = 256 << 10;
    let len = (arguments.number() as u64) << 20;
    for round in 1_u64.. {
        for step in (0..len.max(STEP)).step_by(STEP as usize) {
            for address in (FREE_MEMORY + step..FREE_MEMORY + step + STEP).step_by(8) {
                match len {
                    0 => core::hint::black_box(()),
                    _ => poke(address, round),
                }
            }
            println!("");
        }
        if round == 1 {
            println!("rewrite: go");
        }
    }
    unreachable!()
}

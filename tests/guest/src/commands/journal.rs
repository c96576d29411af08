//! A guest that checks its disks against its memory, and carries on from its disks after a reboot.

use alloc::vec;
use alloc::vec::Vec;

use virtio_drivers::PAGE_SIZE;
use virtio_drivers::device::blk::{SECTOR_SIZE, VirtIOBlk};
use virtio_drivers::transport::DeviceType;

use super::{Arguments, Outcome};
use crate::machine::{Machine, Transport};
use crate::serial::println;
use crate::sys::Physical;

/// How many blocks of 4 KiB each disk needs.
const BLOCKS: usize = 1024;
/// The blocks that each round reads back.
const BATCH: usize = 64;
const WORDS_PER_BLOCK: usize = PAGE_SIZE / 8;

/// Entry N fills the block N modulo [`BLOCKS`] with the number N. A new disk is all zeroes.
struct Journal {
    disk: VirtIOBlk<Physical, Transport>,
    /// What each block should hold. Only the guest writes this.
    expected: Vec<u64>,
    /// The batch that was read last. Only the device writes this.
    buffer: Vec<u8>,
    last_entry: u64,
}

impl Journal {
    /// Fails unless the disk holds its newest entries without a gap.
    fn recover(disk: VirtIOBlk<Physical, Transport>) -> virtio_drivers::Result<Self> {
        let mut journal = Self {
            disk,
            expected: vec![0; BLOCKS],
            buffer: vec![0; BATCH * PAGE_SIZE],
            last_entry: 0,
        };
        for first in (0..BLOCKS).step_by(BATCH) {
            journal.read(first)?;
            for (offset, block) in journal.buffer.chunks(PAGE_SIZE).enumerate() {
                journal.expected[first + offset] = entry_in(block);
            }
        }
        let last = journal.expected.iter().copied().max().unwrap_or_default();
        for entry in last.saturating_sub(BLOCKS as u64 - 1)..=last {
            let found = journal.expected[entry as usize % BLOCKS];
            assert!(found == entry, "entry {entry} of {last} is {found}");
        }
        journal.last_entry = last;
        Ok(journal)
    }

    fn read(&mut self, first: usize) -> virtio_drivers::Result {
        (self.disk).read_blocks(first * PAGE_SIZE / SECTOR_SIZE, &mut self.buffer)
    }

    fn check_a_batch_and_append(&mut self) -> virtio_drivers::Result {
        let first = self.last_entry as usize * BATCH % BLOCKS;
        self.read(first)?;
        for (block, expected) in self.buffer.chunks(PAGE_SIZE).zip(&self.expected[first..]) {
            let found = entry_in(block);
            assert!(found == *expected, "the disk has {found}, not {expected}");
        }
        self.last_entry += 1;
        let (entry, block) = (self.last_entry, self.last_entry as usize % BLOCKS);
        self.expected[block] = entry;
        let data = entry.to_le_bytes().repeat(WORDS_PER_BLOCK);
        (self.disk).write_blocks(block * PAGE_SIZE / SECTOR_SIZE, &data)?;
        self.disk.flush()
    }
}

fn entry_in(block: &[u8]) -> u64 {
    let (words, _) = block.as_chunks();
    assert!(words.iter().all(|it| *it == words[0]), "a block is torn");
    u64::from_le_bytes(words[0])
}

/// `journal:DISKS` never ends. It panics if a disk and its memory disagree.
///
/// It prints `sectors: ` with the size of each disk. Each round then appends an entry to each disk,
/// flushes it, and prints `journal: ` with their numbers. Every 16 rounds it has checked every block.
pub fn journal(machine: &Machine, arguments: &mut Arguments) -> Outcome {
    let open = |index| Journal::recover(VirtIOBlk::new(machine.open(DeviceType::Block, index))?);
    let mut journals = (0..arguments.number())
        .map(open)
        .collect::<Result<Vec<_>, _>>()?;
    let sectors = Vec::from_iter(journals.iter().map(|it| it.disk.capacity()));
    println!("sectors: {sectors:?}");
    loop {
        (journals.iter_mut()).try_for_each(Journal::check_a_batch_and_append)?;
        let entries = Vec::from_iter(journals.iter().map(|it| it.last_entry));
        println!("journal: {entries:?}");
    }
}

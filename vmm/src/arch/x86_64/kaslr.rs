//! Kernel address space layout randomisation, by the rules of Linux's own decompressor.

use std::io;

use linux_loader::loader::bootparam::setup_header;
use rustix::rand::{GetRandomFlags, getrandom};
use vm_memory::bitmap::BitmapSlice;
use vm_memory::{ByteValued, VolatileMemory, VolatileSlice};

use super::cmdline;
use crate::error::{Context, Result, ensure};

/// The low half of the virtual address at which Linux maps physical address zero for its own code.
const KERNEL_MAP: u32 = 0x8000_0000;
/// The size of that mapping in a kernel that is built for KASLR.
const KERNEL_MAP_LEN: u64 = 1 << 30;
/// The kernel maps itself in pages of this size.
const MIN_ALIGNMENT: u64 = 2 << 20;

const DAMAGED: &str = "its table of relocations is damaged";

/// How far a kernel is from the addresses that it was linked for. The two are independent.
#[derive(Clone, Copy)]
pub struct Displacement {
    pub physical: u64,
    pub virtual_: u64,
}

impl Displacement {
    /// A random one with which the kernel ends at or below `limit`. `nokaslr` gives `None`.
    pub fn choose(header: &setup_header, limit: u64, command_line: &str) -> Result<Option<Self>> {
        let has = |is_it: fn(&str) -> bool| cmdline::parameters(command_line).any(is_it);
        if has(|word| word == "nokaslr") {
            return Ok(None);
        }
        let step = u64::from(header.kernel_alignment).max(1);
        let step = step.next_multiple_of(MIN_ALIGNMENT);
        let end = header.pref_address + u64::from(header.init_size);
        let below =
            |limit: u64| random().map(|it| it % (limit.saturating_sub(end) / step + 1) * step);
        // These take memory away from the kernel, which must not lie in it.
        let hides_memory = has(|word| word.starts_with("mem=") || word.starts_with("memmap="));
        Ok(Some(Self {
            physical: if hides_memory { 0 } else { below(limit)? },
            virtual_: below(KERNEL_MAP_LEN)?,
        }))
    }
}

fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(u64::from_ne_bytes(bytes))
}

/// The low half of the virtual address of a place in the kernel.
type Site = [u8; 4];

/// The places in a kernel that depend on its virtual address.
pub struct Relocations<'a> {
    absolute_64: &'a [Site],
    /// Distances to per-CPU variables, which do not move. Linux 6.15 and later has none.
    inverse_32: &'a [Site],
    absolute_32: &'a [Site],
}

impl<'a> Relocations<'a> {
    /// Each list in the table follows a zero. A kernel that is built without KASLR has no table.
    pub fn parse(table: &'a [u8]) -> Result<Option<Self>> {
        let (words, rest) = table.as_chunks();
        ensure!(rest.is_empty(), "{DAMAGED}");
        let lists = Vec::from_iter(words.split(|word| *word == [0; 4]).take(5));
        let (absolute_64, inverse_32, absolute_32) = match lists[..] {
            [[]] => return Ok(None),
            [[], wide, narrow] => (wide, &[][..], narrow),
            [[], wide, inverse, narrow] => (wide, inverse, narrow),
            _ => return None.context(DAMAGED),
        };
        Ok(Some(Self {
            absolute_64,
            inverse_32,
            absolute_32,
        }))
    }

    /// Moves `kernel`, which was linked for the physical address `linked_at`, up by `distance`.
    pub fn apply(
        &self,
        kernel: &VolatileSlice<'_, impl BitmapSlice>,
        linked_at: u64,
        distance: u64,
    ) -> Result<()> {
        let (origin, narrow) = (KERNEL_MAP.wrapping_add(linked_at as u32), distance as u32);
        patch(kernel, origin, self.absolute_64, |it: u64| {
            it.wrapping_add(distance)
        })?;
        patch(kernel, origin, self.inverse_32, |it: u32| {
            it.wrapping_sub(narrow)
        })?;
        patch(kernel, origin, self.absolute_32, |it: u32| {
            it.wrapping_add(narrow)
        })
    }
}

fn patch<T: ByteValued>(
    kernel: &VolatileSlice<'_, impl BitmapSlice>,
    origin: u32,
    sites: &[Site],
    change: impl Fn(T) -> T,
) -> Result<()> {
    for site in sites {
        let offset = u32::from_le_bytes(*site).wrapping_sub(origin);
        let place = kernel.get_ref(offset as usize).context(DAMAGED)?;
        place.store(change(place.load()));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const MIB: u64 = 1 << 20;

    /// Three numbers of a kernel that was linked for 16 MiB, once it has moved up by 2.
    fn relocate(table: &[u32]) -> Result<[u64; 3]> {
        let table = Vec::from_iter(table.iter().flat_map(|word| word.to_le_bytes()));
        let mut kernel = [0xffff_fffe_u64, 0, 0xffff_ffff].map(u64::to_le_bytes);
        if let Some(relocations) = Relocations::parse(&table)? {
            relocations.apply(&kernel.as_flattened_mut().into(), 16 * MIB, 2)?;
        }
        Ok(kernel.map(u64::from_le_bytes))
    }

    #[test]
    fn tables_with_and_without_inverse_relocations_are_applied() {
        let [a, b, c] = [0x8100_0000, 0x8100_0008, 0x8100_0010];
        assert_eq!(
            relocate(&[0, a, 0, b, 0, c]).unwrap(),
            [1 << 32, 0xffff_fffe, 1]
        );
        assert_eq!(relocate(&[0, a, 0, c]).unwrap(), [1 << 32, 0, 1]);
        assert_eq!(relocate(&[]).unwrap(), [0xffff_fffe, 0, 0xffff_ffff]);
        for damaged in [&[a][..], &[0, a], &[0, c + 1, 0], &[0, 0, a - 1], &[0; 4]] {
            assert!(relocate(damaged).unwrap_err().to_string().contains(DAMAGED));
        }
    }

    #[test]
    fn a_kernel_moves_only_within_its_room() {
        let header = setup_header {
            pref_address: 16 * MIB,
            init_size: 41 << 20,
            kernel_alignment: 2 << 20,
            ..Default::default()
        };
        let choose = |line| Displacement::choose(&header, 62 * MIB, line).unwrap();
        let seen =
            |line| BTreeSet::from_iter((0..200).map(|_| choose(line).unwrap().physical / MIB));
        assert_eq!(seen("quiet -- nokaslr"), [0, 2, 4].into());
        assert_eq!(seen("mem=58M"), [0].into());
        assert!(choose("quiet nokaslr").is_none());
        assert!((0..2000).all(|_| choose("").unwrap().virtual_ + 57 * MIB <= KERNEL_MAP_LEN));
    }
}

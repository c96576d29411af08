//! Guest memory: its mappings in the VMM, its slots in KVM, and which pages have changed.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use devices::{GuestRam, lock};
use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, KVM_MEM_READONLY};
use kvm_ioctls::VmFd;
use rustix::fs::MemfdFlags;
use spec::HugePages;
use vm_memory::bitmap::{AtomicBitmap, Bitmap};
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{
    FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap, MmapRegion,
};

use crate::error::{Context, Result, ensure};
use crate::sys;

pub const PAGE: usize = 4096;
pub const HUGE_PAGE: usize = 2 << 20;

pub type Mapping = MmapRegion<Option<AtomicBitmap>>;

/// What guest memory starts out as.
pub enum Backing {
    Zeroes,
    /// Zeroes, in a file that can be shared with another process.
    Shared,
    /// A private, lazy copy of a file that holds the regions one after another.
    Snapshot(Arc<File>),
}

pub struct Memory {
    pub ram: Arc<GuestRam>,
    vm: Arc<VmFd>,
    tracks_dirty_pages: bool,
    slots: Mutex<Slots>,
}

#[derive(Default)]
struct Slots {
    /// Slot numbers and lengths of the RAM that vCPUs can reach, by guest address.
    ram: BTreeMap<u64, (u32, u64)>,
    files: Vec<(u32, Mapping)>,
}

impl Slots {
    fn free_number(&self) -> u32 {
        let mut used: Vec<_> = self.ram.values().map(|slot| slot.0).collect();
        used.extend(self.files.iter().map(|slot| slot.0));
        used.sort_unstable();
        (0..)
            .zip(&used)
            .find(|(number, used)| number != *used)
            .map_or(used.len() as u32, |gap| gap.0)
    }
}

impl Memory {
    /// Maps `regions`. vCPUs reach none of them until `expose`.
    pub fn new(
        vm: Arc<VmFd>,
        config: &spec::MachineConfig,
        regions: &[Range<u64>],
        backing: &Backing,
    ) -> Result<Self> {
        let mut offset = 0;
        let map = |region: &Range<u64>| {
            let len = (region.end - region.start) as usize;
            let mapping = map_region(config, len, backing, offset)?;
            offset += len as u64;
            GuestRegionMmap::new(mapping, GuestAddress(region.start)).context("it is too large")
        };
        let regions = regions
            .iter()
            .map(map)
            .collect::<Result<_>>()
            .context("cannot map guest memory")?;
        let ram = Arc::new(GuestRam::from_regions(regions).context("cannot lay out guest memory")?);
        Ok(Self {
            ram,
            vm,
            tracks_dirty_pages: config.track_dirty_pages,
            slots: Mutex::default(),
        })
    }

    /// Adds or removes the slot for `range`, which lies in one region.
    pub fn expose(&self, range: Range<u64>, exposed: bool) -> io::Result<()> {
        let region = self
            .ram
            .find_region(GuestAddress(range.start))
            .ok_or(io::ErrorKind::InvalidInput)?;
        let (offset, len) = (range.start - region.start_addr().0, range.end - range.start);
        let flags = if self.tracks_dirty_pages {
            KVM_MEM_LOG_DIRTY_PAGES
        } else {
            0
        };
        let mut slots = lock(&self.slots);
        if exposed {
            let number = slots.free_number();
            sys::set_slot(&self.vm, number, flags, range.start, region, offset, len)?;
            slots.ram.insert(range.start, (number, len));
        } else if let Some((number, _)) = slots.ram.remove(&range.start) {
            // The slot's dirty log goes with it.
            region.bitmap().mark_dirty(offset as usize, len as usize);
            sys::set_slot(&self.vm, number, flags, range.start, region, offset, 0)?;
        }
        Ok(())
    }

    /// Shows `file` to the guest from `start`, padded to a whole huge page.
    pub fn map_file(&self, start: u64, mut file: &File, read_only: bool) -> Result<Range<u64>> {
        let file_len = file.seek(SeekFrom::End(0))? as usize;
        ensure!(file_len != 0, "its file is empty");
        let len = file_len.next_multiple_of(HUGE_PAGE);
        let (protection, flags) = match read_only {
            true => (libc::PROT_READ, KVM_MEM_READONLY),
            false => (libc::PROT_READ | libc::PROT_WRITE, 0),
        };
        let private = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let builder = MmapRegionBuilder::new(len)
            .with_mmap_prot(protection)
            .with_mmap_flags(private);
        let mapping = builder.build().context("cannot map its file")?;
        sys::map_file_over(&mapping, file, file_len).context("cannot map its file")?;
        let mut slots = lock(&self.slots);
        let number = slots.free_number();
        sys::set_slot(&self.vm, number, flags, start, &mapping, 0, len as u64)
            .context("KVM refuses its file")?;
        slots.files.push((number, mapping));
        Ok(start..start + len as u64)
    }

    /// Adds what vCPUs wrote to the regions' bitmaps, which have what devices wrote.
    pub fn collect_dirty_pages(&self) -> Result<()> {
        for (&start, &(number, len)) in lock(&self.slots)
            .ram
            .iter()
            .filter(|_| self.tracks_dirty_pages)
        {
            let log = self
                .vm
                .get_dirty_log(number, len as usize)
                .context("cannot read KVM's dirty log")?;
            let slot = self
                .ram
                .get_slice(GuestAddress(start), len as usize)
                .context("a slot is not RAM")?;
            for (index, word) in log.iter().enumerate().filter(|(_, word)| **word != 0) {
                for bit in (0..64).filter(|bit| word >> bit & 1 != 0) {
                    slot.bitmap().mark_dirty((index * 64 + bit) * PAGE, PAGE);
                }
            }
        }
        Ok(())
    }

    pub fn forget_dirty_pages(&self) {
        self.ram
            .iter()
            .filter_map(|region| Mapping::bitmap(region).as_ref())
            .for_each(AtomicBitmap::reset);
    }
}

fn map_region(
    config: &spec::MachineConfig,
    len: usize,
    backing: &Backing,
    offset: u64,
) -> Result<Mapping> {
    // The firmware's region is smaller than a huge page.
    let hugetlb = config.huge_pages == HugePages::Hugetlb2M && len.is_multiple_of(HUGE_PAGE);
    let (flags, file) = match backing {
        // Reserving huge pages now turns a later SIGBUS into an error here.
        Backing::Zeroes if hugetlb => (
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_HUGETLB | libc::MAP_HUGE_2MB,
            None,
        ),
        Backing::Zeroes => (
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE,
            None,
        ),
        Backing::Shared => {
            let size = if hugetlb {
                MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB
            } else {
                MemfdFlags::empty()
            };
            let file = rustix::fs::memfd_create(c"guest", MemfdFlags::CLOEXEC | size);
            let file = File::from(file.map_err(io::Error::from)?);
            file.set_len(len as u64)?;
            (libc::MAP_SHARED, Some(FileOffset::new(file, 0)))
        }
        Backing::Snapshot(file) => {
            ensure!(
                !hugetlb,
                "a memory file cannot back 2M huge pages; use the Uffd back end"
            );
            (
                libc::MAP_PRIVATE | libc::MAP_NORESERVE,
                Some(FileOffset::from_arc(file.clone(), offset)),
            )
        }
    };
    let page = NonZeroUsize::new(PAGE).expect("a page is not empty");
    let bitmap = config
        .track_dirty_pages
        .then(|| AtomicBitmap::new(len, page));
    let mut builder = MmapRegionBuilder::new_with_bitmap(len, bitmap)
        .with_mmap_prot(libc::PROT_READ | libc::PROT_WRITE)
        .with_mmap_flags(flags);
    if let Some(file) = file {
        builder = builder.with_file_offset(file);
    }
    let hint = if hugetlb {
        "the host has too few free 2M pages (vm.nr_hugepages)"
    } else {
        "mmap"
    };
    let mapping = builder.build().context(hint)?;
    if config.huge_pages == HugePages::Transparent {
        sys::advise_huge_pages(&mapping).context("the host has no transparent huge pages")?;
    }
    Ok(mapping)
}

//! Guest memory: its mappings in the VMM, its slots in KVM, and which pages have changed.

mod dirty;
pub mod pages;
pub mod shared;
mod slots;
mod source;
mod swap;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use devices::dirty::{DirtyBitmap, RegionBitmap};
use devices::{Buffers, GuestRam, lock};
use kvm_bindings::KVM_MEM_READONLY;
use kvm_ioctls::VmFd;
use rustix::fs::MemfdFlags;
use spec::HugePages;
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{
    Bytes, FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap,
};

pub use dirty::DirtyPages;
pub use source::MemorySource;
pub use swap::SwapCheck;

use crate::arch::Layout;
use crate::error::{Context, Result, ensure};
use crate::sys::{self, Reservation};
pub use crate::sys::{HUGE_PAGE, Mapping, PAGE};
use slots::Slots;

/// What guest memory starts out as.
pub enum Backing {
    Zeroes,
    /// Zeroes, in a file that can be shared with another process.
    Shared,
    /// A private, lazy copy of a file that holds the regions one after another.
    Snapshot(Arc<File>),
}

/// All of the guest's RAM, and the files that are mapped beside it.
pub struct Memory {
    pub ram: Arc<GuestRam>,
    /// `ram` without the regions that devices must not reach, if there are any.
    dma: Option<Arc<GuestRam>>,
    /// These own the addresses that `ram` lies at.
    reservations: Vec<Reservation>,
    pub vm: Arc<VmFd>,
    pub layout: Layout,
    /// Has what devices wrote. What vCPUs wrote is in KVM's logs until it is collected.
    dirty: Arc<DirtyBitmap>,
    /// The log is always on, for diff snapshots.
    pub tracks_dirty_pages: bool,
    slots: Mutex<Slots>,
    /// By the guest address of their region. See `external_ranges`.
    external: OnceLock<BTreeMap<GuestAddress, Vec<Range<usize>>>>,
}

/// A file that the guest sees as memory, until this is dropped.
pub struct MappedFile {
    memory: Arc<Memory>,
    addresses: Range<u64>,
}

impl MappedFile {
    pub fn addresses(&self) -> Range<u64> {
        self.addresses.clone()
    }
}

impl Drop for MappedFile {
    fn drop(&mut self) {
        let (files, start) = (&mut lock(&self.memory.slots).files, self.addresses.start);
        let (number, mapping) = &files[&start];
        // While the slot is there, its addresses must not be used for anything else.
        match sys::set_slot(&self.memory.vm, *number, 0, start, mapping, 0, 0) {
            Ok(()) => drop(files.remove(&start)),
            Err(error) => log::warn!("cannot take a mapped file from the guest: {error}"),
        }
    }
}

impl Memory {
    /// Maps the layout's regions. vCPUs reach none of them until they have slots.
    pub fn new(
        vm: Arc<VmFd>,
        config: &spec::MachineConfig,
        layout: &Layout,
        backing: &Backing,
    ) -> Result<Self> {
        let (regions, without_dma) = (layout.regions(), layout.regions_without_dma());
        let (mut offset, mut reservations) = (0, Vec::new());
        let dirty = Arc::new(DirtyBitmap::new(regions.last().map_or(0, |last| last.end)));
        dirty.set_on(config.track_dirty_pages);
        let map = |region: &Range<u64>| {
            let len = (region.end - region.start) as usize;
            // Huge pages are reserved for the VM's memory, which these are no part of.
            let huge_pages = match without_dma.contains(region) {
                true => HugePages::None,
                false => config.huge_pages,
            };
            let bitmap = RegionBitmap {
                bitmap: dirty.clone(),
                start: region.start as usize,
            };
            let (mapping, reservation) =
                map_region(huge_pages, Some(bitmap), len, backing, offset)?;
            reservations.push(reservation);
            offset += len as u64;
            GuestRegionMmap::new(mapping, GuestAddress(region.start)).context("it is too large")
        };
        let regions = regions
            .iter()
            .map(map)
            .collect::<Result<_>>()
            .context("cannot map guest memory")?;
        let ram = Arc::new(GuestRam::from_regions(regions).context("cannot lay out guest memory")?);
        let remove = |dma: Option<Arc<GuestRam>>, Range { start, end }| {
            let removed = dma
                .as_ref()
                .unwrap_or(&ram)
                .remove_region(GuestAddress(start), end - start);
            removed.map(|(rest, _)| Some(Arc::new(rest)))
        };
        let dma = without_dma.into_iter().try_fold(None, remove);
        Ok(Self {
            dma: dma.context("cannot lay out guest memory")?,
            ram,
            reservations,
            vm,
            layout: layout.clone(),
            dirty,
            tracks_dirty_pages: config.track_dirty_pages,
            slots: Mutex::default(),
            external: OnceLock::new(),
        })
    }

    /// The memory that devices can reach.
    pub fn dma(&self) -> &Arc<GuestRam> {
        self.dma.as_ref().unwrap_or(&self.ram)
    }

    /// The address after the last page.
    fn end(&self) -> u64 {
        self.ram.last_addr().0 + 1
    }

    /// These addresses, for a system call to read or write.
    pub fn buffers(&self, ranges: &[Range<u64>], is_for_writing: bool) -> Result<Buffers<'static>> {
        let mut buffers = Buffers::in_guest(self.ram.clone(), is_for_writing);
        for Range { start, end } in ranges {
            let len = end.checked_sub(*start);
            len.and_then(|len| buffers.push_guest(GuestAddress(*start), len as usize))
                .context(format_args!("{start:#x}..{end:#x} is not guest memory"))?;
        }
        Ok(buffers)
    }

    /// Whether the page at `address` holds only zeroes. Most that do not show it in their first word.
    pub fn is_zero_page(&self, address: u64) -> bool {
        let (address, mut page) = (GuestAddress(address), [0; PAGE]);
        self.ram
            .read_obj::<u64>(address)
            .is_ok_and(|word| word == 0)
            && self.ram.read_slice(&mut page, address).is_ok()
            && page == [0; PAGE]
    }

    /// How much of it is in the host's memory: what the guest has touched and not given back.
    pub fn resident_bytes(&self) -> u64 {
        let (mut flags, mut pages) = ([0; 4096], 0);
        for region in self.ram.iter() {
            for start in (0..region.size()).step_by(flags.len() * PAGE) {
                let count = flags.len().min((region.size() - start) / PAGE);
                if sys::resident_pages(region, start, &mut flags[..count]).is_ok() {
                    pages += flags[..count].iter().filter(|flag| *flag & 1 != 0).count();
                }
            }
        }
        (pages * PAGE) as u64
    }

    /// Whether another process can map all of it.
    pub fn is_shared(&self) -> bool {
        self.ram
            .iter()
            .all(|region| shared::file_of(region).is_some())
    }

    /// Shows `file` to the guest, padded to a whole huge page, at the first free address from
    /// `lowest` on.
    pub fn map_file(
        self: &Arc<Self>,
        lowest: u64,
        mut file: &File,
        read_only: bool,
    ) -> Result<MappedFile> {
        let mut file_len = file.seek(SeekFrom::End(0))? as usize;
        ensure!(file_len != 0, "its file is empty");
        let len = file_len.next_multiple_of(HUGE_PAGE);
        // The guest uses the padding like the rest, so that must be in the file too.
        if !read_only && file_len < len {
            match file.set_len(len as u64) {
                Ok(()) => file_len = len,
                Err(error) => log::warn!(
                    "a pmem file cannot grow to {len} bytes, so writes past its end are lost: {error}"
                ),
            }
        }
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
        let (number, start) = (slots.free_number(), slots.free_address(lowest, len as u64));
        sys::set_slot(&self.vm, number, flags, start, &mapping, 0, len as u64)
            .context("KVM refuses its file")?;
        slots.files.insert(start, (number, mapping));
        Ok(MappedFile {
            memory: self.clone(),
            addresses: start..start + len as u64,
        })
    }

    /// The parts of `region` that a restore left in a file or with a page fault handler. They have
    /// contents even while they are not in host memory.
    fn external_ranges(&self, region: &impl GuestMemoryRegion) -> &[Range<usize>] {
        self.external
            .get()
            .and_then(|regions| regions.get(&region.start_addr()))
            .map_or(&[], Vec::as_slice)
    }

    /// Records the `external_ranges` of each region. A memory is restored only once.
    pub fn set_external_ranges(&self, regions: BTreeMap<GuestAddress, Vec<Range<usize>>>) {
        self.external.get_or_init(|| regions);
    }
}

impl Drop for Memory {
    /// Devices end before memory does. Should one still hold it, it must stay mapped.
    fn drop(&mut self) {
        if self
            .dma
            .iter()
            .chain([&self.ram])
            .any(|ram| Arc::strong_count(ram) > 1)
        {
            return std::mem::forget(std::mem::take(&mut self.reservations));
        }
        // A vhost-user back end keeps its mapping until the next boot's driver starts. The pages
        // must not stay that long, or a reboot would need the VM's memory twice.
        for file in self.ram.iter().filter_map(|region| shared::file_of(region)) {
            let _ = file.set_len(0);
        }
    }
}

fn map_region(
    huge_pages: HugePages,
    bitmap: Option<RegionBitmap>,
    len: usize,
    backing: &Backing,
    offset: u64,
) -> Result<(Mapping, Reservation)> {
    // SeaBIOS's region is smaller than any huge page.
    let hugetlb_page = (huge_pages.hugetlb_mib()).filter(|_| len.is_multiple_of(HUGE_PAGE));
    let (hugetlb, page_len) = (
        hugetlb_page.is_some(),
        hugetlb_page.map_or(HUGE_PAGE, |mib| (mib as usize) << 20),
    );
    // Both `mmap` and `memfd_create` take the page's size in this form.
    let size_flag = page_len.ilog2() << libc::MAP_HUGE_SHIFT;
    let (flags, file) = match backing {
        // Reserving huge pages now turns a later SIGBUS into an error here.
        Backing::Zeroes if hugetlb => (
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_HUGETLB | size_flag as i32,
            None,
        ),
        Backing::Zeroes => (
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE,
            None,
        ),
        Backing::Shared => {
            let size = if hugetlb {
                MemfdFlags::HUGETLB | MemfdFlags::from_bits_retain(size_flag)
            } else {
                MemfdFlags::empty()
            };
            let file = rustix::fs::memfd_create(c"guest", MemfdFlags::CLOEXEC | size);
            let file = File::from(file.map_err(io::Error::from)?);
            file.set_len(if hugetlb {
                len.next_multiple_of(page_len)
            } else {
                len
            } as u64)?;
            (libc::MAP_SHARED, Some(FileOffset::new(file, 0)))
        }
        Backing::Snapshot(file) => {
            ensure!(
                !hugetlb,
                "a memory file cannot back 2M or 1G huge pages; use the Uffd back end"
            );
            (
                libc::MAP_PRIVATE | libc::MAP_NORESERVE,
                Some(FileOffset::from_arc(file.clone(), offset)),
            )
        }
    };
    let hint = if hugetlb {
        "the host has too few free huge pages of that size (vm.nr_hugepages)"
    } else {
        "mmap"
    };
    let (mapping, reservation) =
        sys::map_aligned(len, page_len, flags, file, bitmap).context(hint)?;
    if huge_pages == HugePages::Transparent {
        sys::advise_huge_pages(&mapping).context("the host has no transparent huge pages")?;
    }
    Ok((mapping, reservation))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Even a new Linux aligns neither a mapping of an odd size nor shared memory by itself.
    #[test]
    fn a_region_of_any_size_starts_on_a_huge_page() {
        for (backing, mib) in [
            (Backing::Zeroes, 33),
            (Backing::Zeroes, 5),
            (Backing::Shared, 7),
        ] {
            let (mapping, _reservation) =
                map_region(HugePages::None, None, mib << 20, &backing, 0).unwrap();
            assert_eq!(
                (mapping.as_ptr() as usize % HUGE_PAGE, mapping.size()),
                (0, mib << 20)
            );
        }
    }
}

//! Everything that touches the bare machine: entry, ports, physical memory and the heap.
#![allow(unsafe_code)]

use core::alloc::{GlobalAlloc, Layout};
use core::arch::{asm, global_asm};
use core::cell::Cell;
use core::ptr::{self, NonNull};

use virtio_drivers::transport::mmio::MmioTransport;
use virtio_drivers::transport::pci::bus::{Cam, MmioCam};
use virtio_drivers::{BufferDirection, Hal, PAGE_SIZE, PhysAddr};

/// Addresses below this are mapped to themselves.
pub const MAPPED: u64 = 8 << 30;

global_asm!(include_str!("entry.s"), main = sym crate::main, mapped_gib = const MAPPED >> 30, options(att_syntax));

pub fn port_write(port: u16, value: u8) {
    // SAFETY: the guest owns the whole machine.
    unsafe { asm!("out dx, al", in("dx") port, in("al") value) };
}

pub fn port_read(port: u16) -> u8 {
    let value;
    // SAFETY: the guest owns the whole machine.
    unsafe { asm!("in al, dx", in("dx") port, out("al") value) };
    value
}

/// Reads memory or a device register, in one access.
pub fn peek<T: Copy>(address: u64) -> T {
    // SAFETY: callers read integers, at addresses that the VMM has described.
    unsafe { ptr::read_volatile(address as *const T) }
}

/// Writes a device register, or memory that is not in use, in one access.
pub fn poke<T: Copy>(address: u64, value: T) {
    // SAFETY: callers keep away from the image and the heap.
    unsafe { ptr::write_volatile(address as *mut T, value) }
}

/// The transport at `address`, if a device answers there.
pub fn mmio_transport(address: u64) -> Option<MmioTransport<'static>> {
    // SAFETY: the VMM has announced a page of registers here.
    unsafe { MmioTransport::new(NonNull::new(address as *mut _)?, PAGE_SIZE) }.ok()
}

pub fn pci_configuration(address: u64) -> MmioCam<'static> {
    // SAFETY: the VMM's configuration window is here, and only its first bus is used.
    unsafe { MmioCam::new(address as *mut u8, Cam::Ecam) }
}

/// Gives the drivers memory. Devices see all of it, at the same addresses.
pub struct Physical;

// SAFETY: pages come zeroed and aligned from the heap, and every address is its own physical one.
unsafe impl Hal for Physical {
    fn dma_alloc(pages: usize, _: BufferDirection) -> (PhysAddr, NonNull<u8>) {
        // SAFETY: drivers never ask for zero pages.
        let memory = unsafe { HEAP.alloc_zeroed(page_layout(pages)) };
        (
            memory as PhysAddr,
            NonNull::new(memory).expect("the heap has room"),
        )
    }

    unsafe fn dma_dealloc(_: PhysAddr, memory: NonNull<u8>, pages: usize) -> i32 {
        // SAFETY: the caller passes back what `dma_alloc` gave.
        unsafe { HEAP.dealloc(memory.as_ptr(), page_layout(pages)) };
        0
    }

    unsafe fn mmio_phys_to_virt(address: PhysAddr, _: usize) -> NonNull<u8> {
        NonNull::new(address as *mut u8).expect("the BAR is assigned")
    }

    unsafe fn share(buffer: NonNull<[u8]>, _: BufferDirection) -> PhysAddr {
        buffer.as_ptr().expose_provenance() as PhysAddr
    }

    unsafe fn unshare(_: PhysAddr, _: NonNull<[u8]>, _: BufferDirection) {}
}

fn page_layout(pages: usize) -> Layout {
    Layout::from_size_align(pages * PAGE_SIZE, PAGE_SIZE).expect("the size is sane")
}

unsafe extern "C" {
    static heap_start: u8;
}

/// Blocks whose sizes are powers of two, cut from the memory after the image and reused by size.
struct Heap {
    used: Cell<usize>,
    free: [Cell<*mut u8>; 32],
}

// SAFETY: one processor runs, with interrupts off.
unsafe impl Sync for Heap {}

#[global_allocator]
static HEAP: Heap = Heap {
    used: Cell::new(0),
    free: [const { Cell::new(ptr::null_mut()) }; 32],
};

fn block_size(layout: Layout) -> usize {
    layout
        .size()
        .max(layout.align())
        .max(size_of::<usize>())
        .next_power_of_two()
}

// SAFETY: a block is either on one free list or with one owner, and is aligned to its size, up to a page.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let size = block_size(layout);
        let free = &self.free[size.ilog2() as usize];
        if !free.get().is_null() {
            // SAFETY: a free block begins with the next one's address.
            return free.replace(unsafe { free.get().cast::<*mut u8>().read() });
        }
        let offset = self.used.get().next_multiple_of(size.min(PAGE_SIZE));
        self.used.set(offset + size);
        ((&raw const heap_start).expose_provenance() + offset) as *mut u8
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let next = self.free[block_size(layout).ilog2() as usize].replace(block);
        // SAFETY: the block is ours again, and holds at least an address.
        unsafe { block.cast::<*mut u8>().write(next) };
    }
}

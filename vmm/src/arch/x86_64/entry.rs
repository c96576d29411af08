//! Puts the boot processor in the state that a kernel's entry point expects.

use devices::GuestRam;
use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;

use super::layout::{GDT, PAGE_TABLES, PVH_START_INFO, STACK_TOP, ZERO_PAGE};
use super::write;
use crate::error::{Context, Result};

const CR0_PROTECTED: u64 = 1 << 0 | 1 << 4;
const CR0_PAGING: u64 = 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE: u64 = 1 << 8 | 1 << 10;

/// How much memory is mapped to itself for a kernel that starts in 64-bit mode.
pub const IDENTITY_MAP_LEN: u64 = 1 << 30;

/// A kernel's entry point, and the mode in which it expects the processor.
#[derive(Clone, Copy)]
pub enum Start {
    /// 32-bit protected mode, without paging.
    Pvh(u64),
    /// 64-bit mode, with the first GiB mapped to itself.
    Long(u64),
}

pub fn enter(vcpu: &VcpuFd, ram: &GuestRam, start: Start) -> Result<()> {
    let long = matches!(start, Start::Long(_));
    let flat = kvm_segment {
        limit: u32::MAX,
        present: 1,
        s: 1,
        g: 1,
        db: 1,
        ..Default::default()
    };
    // Linux's boot protocol fixes these two selectors.
    let code = kvm_segment {
        selector: 0x10,
        type_: 0xb,
        l: long.into(),
        db: (!long).into(),
        ..flat
    };
    let data = kvm_segment {
        selector: 0x18,
        type_: 0x3,
        ..flat
    };
    let task = kvm_segment {
        selector: 0x20,
        type_: 0xb,
        limit: 0x67,
        present: 1,
        ..Default::default()
    };
    let gdt = [
        0,
        0,
        descriptor(&code),
        descriptor(&data),
        descriptor(&task),
        0,
    ];
    write(ram, GDT, gdt.map(u64::to_le_bytes).as_flattened())?;

    let mut sregs = vcpu.get_sregs().context("KVM_GET_SREGS")?;
    (sregs.gdt.base, sregs.gdt.limit) = (GDT, size_of_val(&gdt) as u16 - 1);
    (sregs.idt.base, sregs.idt.limit) = (0, 0);
    (sregs.cs, sregs.tr) = (code, task);
    [sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss] = [data; 5];
    sregs.cr0 = CR0_PROTECTED;
    let mut regs = kvm_regs {
        rflags: 2,
        rsp: STACK_TOP,
        ..Default::default()
    };
    match start {
        Start::Pvh(entry) => (regs.rip, regs.rbx) = (entry, PVH_START_INFO),
        Start::Long(entry) => {
            write_page_tables(ram)?;
            (sregs.cr3, sregs.cr4, sregs.efer) = (PAGE_TABLES, CR4_PAE, EFER_LONG_MODE);
            sregs.cr0 |= CR0_PAGING;
            (regs.rip, regs.rsi) = (entry, ZERO_PAGE);
        }
    }
    vcpu.set_sregs(&sregs).context("KVM_SET_SREGS")?;
    vcpu.set_regs(&regs).context("KVM_SET_REGS")
}

/// The GDT entry of a segment whose base is zero.
fn descriptor(segment: &kvm_segment) -> u64 {
    let limit = u64::from(segment.limit >> (12 * segment.g));
    let access = segment.type_ | segment.s << 4 | segment.present << 7;
    let flags = segment.l << 1 | segment.db << 2 | segment.g << 3;
    limit & 0xffff | u64::from(access) << 40 | limit >> 16 << 48 | u64::from(flags) << 52
}

fn write_page_tables(ram: &GuestRam) -> Result<()> {
    const PRESENT_WRITABLE: u64 = 0x3;
    const HUGE: u64 = 0x80;
    let [top, middle, directory] = [0, 1, 2].map(|level| PAGE_TABLES + level * 0x1000);
    write(ram, top, &(middle | PRESENT_WRITABLE).to_le_bytes())?;
    write(ram, middle, &(directory | PRESENT_WRITABLE).to_le_bytes())?;
    let pages: Vec<_> = (0..IDENTITY_MAP_LEN >> 21)
        .flat_map(|page| (page << 21 | HUGE | PRESENT_WRITABLE).to_le_bytes())
        .collect();
    write(ram, directory, &pages)
}

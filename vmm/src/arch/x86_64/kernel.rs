//! Loads a kernel with its initrd and command line, by PVH or by Linux's 64-bit protocol.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use devices::GuestRam;
use linux_loader::loader::bootparam::{XLF_KERNEL_64, boot_e820_entry, boot_params, setup_header};
use linux_loader::loader::elf::start_info::{
    hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info,
};
use linux_loader::loader::{BzImage, Elf, KernelLoader, PvhBootCapability};
use vm_memory::{ByteValued, Bytes, GuestAddress};

use super::entry::{IDENTITY_MAP_LEN, Start};
use super::layout::*;
use super::payload::{Loaded, Payload};
use super::write;
use crate::error::{Context, Error, Result, ensure};

/// With its NUL.
const COMMAND_LINE_LIMIT: usize = 2048;
const BZIMAGE_MAGIC: &[u8; 4] = b"HdrS";
const PVH_MAGIC: u32 = 0x336e_c578;

struct Kernel {
    start: Start,
    /// Where the memory that it needs in order to start ends.
    end: u64,
    header: setup_header,
}

pub fn load(
    layout: &Layout,
    ram: &GuestRam,
    mut image: File,
    mut initrd: Option<File>,
    command_line: &str,
) -> Result<Start> {
    let len = command_line.len();
    ensure!(
        len < COMMAND_LINE_LIMIT,
        "with the VMM's own parameters the kernel command line has {len} bytes, but Linux takes {}",
        COMMAND_LINE_LIMIT - 1
    );
    write(ram, COMMAND_LINE, command_line.as_bytes())?;

    let kernel = match Payload::find(&image) {
        Some(mut payload) => {
            let initrd_len = initrd
                .as_mut()
                .map_or(Ok(0), |it| it.seek(SeekFrom::End(0)))?;
            // The initrd goes above the kernel, on a page boundary.
            let limit = initrd_limit(layout, &payload.header).saturating_sub(initrd_len) & !0xfff;
            let limit = limit.min(IDENTITY_MAP_LEN);
            ensure_fits(layout, unpacked_end(&payload.header)?)?;
            let loaded = payload.load(ram, &mut image, limit, command_line);
            loaded.map(|Loaded { entry, end }| Kernel {
                start: Start::Long(entry),
                end,
                header: payload.header,
            })
        }
        None => load_image(ram, image),
    };
    let kernel = kernel.context("cannot load the kernel")?;
    ensure_fits(layout, kernel.end)?;
    let room = kernel.end..initrd_limit(layout, &kernel.header);
    let initrd = initrd
        .map(|file| load_initrd(ram, file, room))
        .transpose()
        .context("cannot load the initrd")?;
    match kernel.start {
        Start::Pvh(_) => write_start_info(layout, ram, initrd),
        Start::Long(_) => write_zero_page(layout, ram, kernel.header, initrd),
    }?;
    Ok(kernel.start)
}

fn ensure_fits(layout: &Layout, end: u64) -> Result<()> {
    let needed = end.div_ceil(1 << 20);
    ensure!(
        end <= layout.low_ram_end(),
        "the kernel needs {needed} MiB to start; raise mem_size_mib"
    );
    Ok(())
}

fn initrd_limit(layout: &Layout, header: &setup_header) -> u64 {
    (layout.low_ram_end()).min(u64::from(header.initrd_addr_max) + 1)
}

/// Where a bzImage ends once it is unpacked at its preferred address.
fn unpacked_end(header: &setup_header) -> Result<u64> {
    let is_64_bit = header.version >= 0x20c && header.xloadflags & XLF_KERNEL_64 != 0;
    ensure!(is_64_bit, "it has no 64-bit entry point");
    Ok(header.pref_address.saturating_add(header.init_size.into()))
}

fn load_image(ram: &GuestRam, mut image: File) -> Result<Kernel> {
    let has = |magic: &[u8; 4], offset| {
        let mut found = [0; 4];
        image.read_exact_at(&mut found, offset).is_ok() && found == *magic
    };
    let lowest = Some(GuestAddress(KERNEL_START));
    let hint = "it is damaged, not for x86-64, or larger than guest memory";
    if has(b"\x7fELF", 0) {
        let loaded = Elf::load(ram, None, &mut image, lowest).context(hint)?;
        let start = match loaded.pvh_boot_cap {
            PvhBootCapability::PvhEntryPresent(entry) => Start::Pvh(entry.0),
            _ => Start::Long(loaded.kernel_load.0),
        };
        let header = setup_header {
            boot_flag: 0xaa55,
            header: u32::from_le_bytes(*BZIMAGE_MAGIC),
            kernel_alignment: 16 << 20,
            initrd_addr_max: u32::MAX,
            ..Default::default()
        };
        Ok(Kernel {
            start,
            end: loaded.kernel_end,
            header,
        })
    } else if has(BZIMAGE_MAGIC, 0x202) {
        let loaded = BzImage::load(ram, None, &mut image, lowest).context(hint)?;
        let header = loaded.setup_header.context("it has no setup header")?;
        Ok(Kernel {
            start: Start::Long(loaded.kernel_load.0 + 0x200),
            end: loaded.kernel_end.max(unpacked_end(&header)?),
            header,
        })
    } else {
        Err(Error::new("it is neither an ELF file nor a bzImage"))
    }
}

/// Puts it as high in `room` as it goes.
fn load_initrd(ram: &GuestRam, mut file: File, room: Range<u64>) -> Result<Range<u64>> {
    let len = file.seek(SeekFrom::End(0))?;
    let start = room
        .end
        .checked_sub(len)
        .map(|start| start & !0xfff)
        .filter(|start| *start >= room.start);
    let mib = len.div_ceil(1 << 20);
    let start = start.context(format_args!(
        "its {mib} MiB do not fit beside the kernel; raise mem_size_mib"
    ))?;
    file.rewind()?;
    ram.read_exact_volatile_from(GuestAddress(start), &mut file, len as usize)
        .context("read")?;
    Ok(start..start + len)
}

fn write_start_info(layout: &Layout, ram: &GuestRam, initrd: Option<Range<u64>>) -> Result<()> {
    let map = layout.memory_map();
    for (address, (range, usage)) in (PVH_MEMORY_MAP..)
        .step_by(size_of::<hvm_memmap_table_entry>())
        .zip(&map)
    {
        let (addr, size) = (range.start, range.end - range.start);
        write(
            ram,
            address,
            hvm_memmap_table_entry {
                addr,
                size,
                type_: *usage as u32,
                reserved: 0,
            }
            .as_slice(),
        )?;
    }
    if let Some(initrd) = &initrd {
        let module = hvm_modlist_entry {
            paddr: initrd.start,
            size: initrd.end - initrd.start,
            ..Default::default()
        };
        write(ram, PVH_MODULES, module.as_slice())?;
    }
    let info = hvm_start_info {
        magic: PVH_MAGIC,
        version: 1,
        nr_modules: initrd.is_some().into(),
        modlist_paddr: if initrd.is_some() { PVH_MODULES } else { 0 },
        cmdline_paddr: COMMAND_LINE,
        rsdp_paddr: layout.tables.start,
        memmap_paddr: PVH_MEMORY_MAP,
        memmap_entries: map.len() as u32,
        ..Default::default()
    };
    write(ram, PVH_START_INFO, info.as_slice())
}

fn write_zero_page(
    layout: &Layout,
    ram: &GuestRam,
    header: setup_header,
    initrd: Option<Range<u64>>,
) -> Result<()> {
    let initrd = initrd.unwrap_or_default();
    let hdr = setup_header {
        type_of_loader: 0xff,
        cmd_line_ptr: COMMAND_LINE as u32,
        ramdisk_image: initrd.start as u32,
        ramdisk_size: (initrd.end - initrd.start) as u32,
        ..header
    };
    let mut page = boot_params {
        hdr,
        acpi_rsdp_addr: layout.tables.start,
        ..Default::default()
    };
    for (index, (range, usage)) in layout.memory_map().into_iter().enumerate() {
        page.e820_table[index] = boot_e820_entry {
            addr: range.start,
            size: range.end - range.start,
            r#type: usage as u32,
        };
        page.e820_entries += 1;
    }
    write(ram, ZERO_PAGE, page.as_slice())
}

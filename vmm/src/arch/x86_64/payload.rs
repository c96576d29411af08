//! Loads a bzImage whose payload is a plain ELF file.
//!
//! Such a kernel starts without its decompressor. The decompressor is also what moves the kernel to
//! a random address, so that is done here: see [`super::kaslr`].

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use devices::GuestRam;
use linux_loader::elf::{Elf64_Ehdr, Elf64_Phdr, PT_LOAD};
use linux_loader::loader::bootparam::{KASLR_FLAG, setup_header};
use vm_memory::{ByteValued, GuestAddress, GuestMemoryBackend, ReadVolatile};

use super::kaslr::{Displacement, Relocations};
use crate::error::{Context, Result, ensure};

const SETUP_HEADER: u64 = 0x1f1;
const SECTOR: u64 = 512;
/// Ten times what a distribution's kernel has.
const MAX_RELOCATIONS_LEN: u64 = 16 << 20;

/// The ELF file inside a bzImage, which its table of relocations follows.
pub struct Payload {
    pub header: setup_header,
    elf: Elf64_Ehdr,
    /// Where it begins in the bzImage.
    offset: u64,
}

/// Where a payload has been put in guest memory.
pub struct Loaded {
    pub entry: u64,
    /// The end of the memory that the kernel needs in order to start.
    pub end: u64,
}

impl Payload {
    /// Gives `None` if the payload is compressed, or if `image` is no bzImage.
    pub fn find(image: &File) -> Option<Self> {
        let header: setup_header = read(image, SETUP_HEADER).ok()?;
        let setup_len = (u64::from(header.setup_sects) + 1) * SECTOR;
        let offset = setup_len + u64::from(header.payload_offset);
        let elf: Elf64_Ehdr = read(image, offset).ok()?;
        let is_bzimage = header.header.to_le_bytes() == *b"HdrS";
        (is_bzimage && elf.e_ident.starts_with(b"\x7fELF")).then_some(Self {
            header,
            elf,
            offset,
        })
    }

    /// The caller has checked that the kernel fits at its preferred address. It may be moved up,
    /// as far as to end at `limit`.
    pub fn load(
        &mut self,
        ram: &GuestRam,
        image: &mut File,
        limit: u64,
        command_line: &str,
    ) -> Result<Loaded> {
        let (linked_at, size) = (self.header.pref_address, self.header.init_size);
        let table = self.read_relocations(image)?;
        let relocations = Relocations::parse(&table)?;
        let displacement = match relocations {
            Some(_) => Displacement::choose(&self.header, limit, command_line)?,
            None => None,
        };
        let base = linked_at + displacement.map_or(0, |it| it.physical);
        let kernel = ram.get_slice(GuestAddress(base), size as usize);
        let kernel = kernel.context("it does not fit in guest memory")?;

        let damaged = "its program headers are damaged";
        for index in 0..u64::from(self.elf.e_phnum) {
            let at = self.offset + index * size_of::<Elf64_Phdr>() as u64;
            let segment: Elf64_Phdr = read(image, at.saturating_add(self.elf.e_phoff))?;
            if segment.p_type == PT_LOAD {
                let start = segment.p_paddr.wrapping_sub(linked_at);
                let place = kernel.subslice(start as usize, segment.p_filesz as usize);
                image.seek(SeekFrom::Start(
                    self.offset.saturating_add(segment.p_offset),
                ))?;
                (image.read_exact_volatile(&mut place.context(damaged)?)).context("read")?;
            }
        }
        if let Some((relocations, displacement)) = relocations.zip(displacement) {
            relocations.apply(&kernel, linked_at, displacement.virtual_)?;
            // With this, the kernel also puts its modules and its map of memory at random.
            self.header.loadflags |= KASLR_FLAG;
        }
        let entry = self.elf.e_entry.wrapping_sub(linked_at);
        ensure!(entry < size.into(), "its entry point lies outside it");
        Ok(Loaded {
            entry: base + entry,
            end: base + u64::from(size),
        })
    }

    /// Reads what follows the ELF file, whose section headers come last.
    fn read_relocations(&self, image: &File) -> Result<Vec<u8>> {
        let headers_len = u64::from(self.elf.e_shnum) * u64::from(self.elf.e_shentsize);
        let elf_len = self.elf.e_shoff.saturating_add(headers_len);
        let len = u64::from(self.header.payload_length).checked_sub(elf_len);
        let len = len.filter(|len| *len <= MAX_RELOCATIONS_LEN);
        let mut table = vec![0; len.context("its section headers are damaged")? as usize];
        image.read_exact_at(&mut table, self.offset + elf_len)?;
        Ok(table)
    }
}

fn read<T: ByteValued + Default>(file: &File, offset: u64) -> Result<T> {
    let mut value = T::default();
    file.read_exact_at(value.as_mut_slice(), offset)?;
    Ok(value)
}

//! Decompresses a kernel and its modules on the host, once, so that no guest has to.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::cache::Cache;

// Places in a bzImage's setup header, from Linux's x86 boot protocol.
const SETUP_SECTORS: usize = 0x1f1;
const MAGIC: usize = 0x202;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;
const SECTOR: usize = 512;

/// Several times the size of any distribution's kernel.
const MAX_LEN: u64 = 256 << 20;

/// A copy of a bzImage in which the payload is a plain ELF file, which the VMM loads itself.
///
/// It is `None` for any other kind of kernel, and for a compression that only the guest knows.
pub fn kernel(path: &Path, cache: &Cache) -> Option<File> {
    let mut image = File::open(path).ok()?;
    let mut setup = vec![0; 2 * SECTOR];
    image.read_exact(&mut setup).ok()?;
    if !setup[MAGIC..].starts_with(b"HdrS") {
        return None;
    }
    setup.resize((usize::from(setup[SETUP_SECTORS]) + 1).max(2) * SECTOR, 0);
    image.read_exact(&mut setup[2 * SECTOR..]).ok()?;
    let offset = u32::from_le_bytes(*setup[PAYLOAD_OFFSET..].first_chunk()?);
    image.seek(SeekFrom::Current(offset.into())).ok()?;

    let make = |mut output: &File| {
        output.write_all(&setup)?;
        let len = decompress_elf(&image, output)?;
        output.write_all_at(&0u32.to_le_bytes(), PAYLOAD_OFFSET as u64)?;
        output.write_all_at(&(len as u32).to_le_bytes(), PAYLOAD_LENGTH as u64)
    };
    cache.get(&image, "bzImage", make).ok()
}

/// A decompressed copy of a module, unless it is not compressed or only the guest knows how.
pub fn module(path: &Path, cache: &Cache) -> Option<File> {
    if path.extension()? == "ko" {
        return None;
    }
    let source = File::open(path).ok()?;
    let make = |output: &File| decompress_elf(&source, output).map(drop);
    cache.get(&source, "ko", make).ok()
}

/// Copies the stream at the position of `source`, and ignores what follows it. Gives its length.
fn decompress_elf(source: impl Read, mut output: impl Write) -> io::Result<u64> {
    let mut source = BufReader::new(source);
    let decoder: Box<dyn Read> = match source.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::GzDecoder::new(source)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            Box::new(zstd::Decoder::with_buffer(source)?.single_frame())
        }
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(lzma_rust2::XzReader::new(source, false)),
        _ => return Err(io::ErrorKind::Unsupported.into()),
    };
    let mut content = BufReader::with_capacity(1 << 20, decoder.take(MAX_LEN));
    if !content.fill_buf()?.starts_with(b"\x7fELF") {
        return Err(io::ErrorKind::InvalidData.into());
    }
    match io::copy(&mut content, &mut output)? {
        MAX_LEN => Err(io::ErrorKind::FileTooLarge.into()),
        len => Ok(len),
    }
}

#[test]
fn each_compression_of_a_kernel_is_read_up_to_the_length_that_follows_it() {
    let program = std::fs::read("/bin/true").unwrap();
    let unpack = |bytes: &[u8]| {
        let mut output = Vec::new();
        decompress_elf(bytes, &mut output).map(|_| output)
    };
    // As Linux's build runs them.
    for tool in ["gzip -n -9", "zstd -19", "xz --check=crc32 --x86 --lzma2"] {
        let mut shell = std::process::Command::new("sh");
        let packed = shell.args(["-c", &format!("{tool} </bin/true")]).output();
        let packed = packed.unwrap().stdout;
        let whole = unpack(&[&packed[..], b"size"].concat());
        assert!(whole.expect(tool) == program, "{tool}");
        assert!(unpack(&packed[..packed.len() / 2]).is_err(), "{tool}");
    }
}

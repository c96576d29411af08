//! The envelope of a state file.
//!
//! | Bytes | Field |
//! | --- | --- |
//! | 8 | `HUSKSNAP` |
//! | 4 | Format version |
//! | 2 | The architecture's ELF machine number |
//! | 2 | Zero |
//! | 4 | Length of the payload |
//! | 4 | CRC-32 of the payload |
//! | ... | The payload, in postcard's encoding |
//!
//! Numbers are little-endian.

use std::fs::File;
use std::os::unix::fs::FileExt;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Context, Result, ensure};

pub const VERSION: u32 = 1;

const MAGIC: &[u8; 8] = b"HUSKSNAP";
const MACHINE: u32 = libc::EM_X86_64 as u32;
const HEADER_LEN: usize = 24;
const MAX_PAYLOAD_LEN: u32 = 16 << 20;

pub fn encode(state: &impl Serialize) -> Result<Vec<u8>> {
    let payload = postcard::to_stdvec(state).context("cannot encode the VM's state")?;
    let fields = [
        VERSION,
        MACHINE,
        payload.len() as u32,
        crc32fast::hash(&payload),
    ]
    .map(u32::to_le_bytes);
    Ok([MAGIC, fields.as_flattened(), &payload].concat())
}

fn header(file: &File) -> Result<[u32; 4]> {
    let mut header = [0; HEADER_LEN];
    let len = file.read_at(&mut header, 0)?;
    ensure!(
        header.starts_with(MAGIC),
        "it is not a Husk snapshot (those of other VMMs cannot be loaded)"
    );
    ensure!(len == HEADER_LEN, "it is truncated");
    Ok(std::array::from_fn(|field| {
        u32::from_le_bytes(header[MAGIC.len()..].as_chunks().0[field])
    }))
}

/// The format version of a state file.
pub fn version(file: &File) -> Result<u32> {
    header(file).map(|[version, ..]| version)
}

pub fn decode<T: DeserializeOwned>(file: &File) -> Result<T> {
    let [version, machine, len, checksum] = header(file)?;
    ensure!(
        version <= VERSION,
        "it has format version {version}, newer than this release's {VERSION}"
    );
    ensure!(
        machine == MACHINE,
        "it is from another processor architecture"
    );
    ensure!(
        version != 0 && len <= MAX_PAYLOAD_LEN,
        "it is damaged: its header is impossible"
    );
    let mut payload = vec![0; len as usize];
    file.read_exact_at(&mut payload, HEADER_LEN as u64)
        .context("it is truncated")?;
    ensure!(
        crc32fast::hash(&payload) == checksum,
        "it is damaged: its checksum is wrong"
    );
    postcard::from_bytes(&payload).context("it is damaged")
}

//! A VM's saved state as bytes, on any stream.
//!
//! | Bytes | Field |
//! | --- | --- |
//! | 8 | `HUSKSNAP` |
//! | 4 | Format version |
//! | 2 | The architecture's ELF machine number |
//! | 2 | Zero |
//! | 4 | Length of the payload |
//! | 4 | CRC-32 of the payload |
//! | ... | The payload: in version 2, a [`State`] in CBOR |
//!
//! Numbers are little-endian.

mod v1;

use std::io::Read;

use devices::state::{State, Versioned};
use serde::{Deserialize, Serialize};
use spec::VmConfig;

use crate::arch;
use crate::error::{Context, Result, ensure};

/// The format version that this release writes. It reads that one, and all before it.
pub const VERSION: u32 = 2;

const MAGIC: &[u8; 8] = b"HUSKSNAP";
/// Nearly all of this is room for the lists of files that shared folders have.
const MAX_PAYLOAD_LEN: u32 = 256 << 20;
const CONFIG: &str = "config";

/// The VM's configuration, as a config file: a format that every later release reads.
#[derive(Serialize, Deserialize)]
struct ConfigState {
    json: String,
}

impl Versioned for ConfigState {}

impl ConfigState {
    fn parse(&self) -> Result<VmConfig> {
        spec::parse(self.json.as_bytes()).context("the saved configuration")
    }
}

/// Encodes a machine's state, together with the configuration that it was built from.
pub fn encode(config: &VmConfig, mut state: State) -> Result<Vec<u8>> {
    // The log and the metrics belong to this process, not to the VM.
    let config = VmConfig {
        logger: None,
        metrics: None,
        ..config.clone()
    };
    let json = serde_json::to_string(&config).context("cannot encode the configuration")?;
    state.put(CONFIG, &ConfigState { json });
    let mut payload = Vec::new();
    ciborium::into_writer(&state, &mut payload).context("cannot encode the VM's state")?;
    ensure!(
        payload.len() <= MAX_PAYLOAD_LEN as usize,
        Unsupported: "the VM's state has more than {MAX_PAYLOAD_LEN} bytes"
    );
    let (len, checksum) = (payload.len() as u32, crc32fast::hash(&payload));
    let fields = [VERSION, arch::ELF_MACHINE.into(), len, checksum].map(u32::to_le_bytes);
    Ok([MAGIC, fields.as_flattened(), &payload].concat())
}

/// Reads state of any version, and nothing after it.
pub fn read(mut input: impl Read) -> Result<(VmConfig, State)> {
    let [version, machine, len, checksum] = read_header(&mut input)?;
    ensure!(
        version <= VERSION,
        Unsupported: "it has format version {version}, newer than this release's {VERSION}"
    );
    ensure!(
        machine == u32::from(arch::ELF_MACHINE),
        Unsupported: "it is from another processor architecture"
    );
    ensure!(
        version != 0 && len <= MAX_PAYLOAD_LEN,
        "it is damaged: its header is impossible"
    );
    let mut payload = Vec::new();
    input.take(len.into()).read_to_end(&mut payload)?;
    ensure!(payload.len() == len as usize, "it is truncated");
    ensure!(
        crc32fast::hash(&payload) == checksum,
        "it is damaged: its checksum is wrong"
    );
    let mut state: State = match version {
        1 => v1::migrate(&payload),
        _ => ciborium::from_reader(payload.as_slice()).context("it is damaged"),
    }?;
    Ok((state.take::<ConfigState>(CONFIG)?.parse()?, state))
}

/// The format version of a state file.
pub fn version(input: impl Read) -> Result<u32> {
    read_header(input).map(|[version, ..]| version)
}

fn read_header(input: impl Read) -> Result<[u32; 4]> {
    let mut header = Vec::new();
    input.take(24).read_to_end(&mut header)?;
    let fields = header
        .strip_prefix(MAGIC)
        .context("it is not a Husk snapshot (those of other VMMs cannot be loaded)")?;
    let fields: Option<[[u8; 4]; 4]> = fields.as_chunks().0.try_into().ok();
    Ok(fields.context("it is truncated")?.map(u32::from_le_bytes))
}

#[cfg(test)]
mod tests;

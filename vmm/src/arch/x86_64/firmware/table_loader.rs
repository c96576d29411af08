//! The commands of QEMU's `etc/table-loader`, by which firmware takes ACPI tables from fw_cfg.

pub const FILE: &str = "etc/table-loader";

const ALLOCATE: u8 = 1;
const ADD_POINTER: u8 = 2;
const COMMAND_LEN: usize = 128;
/// The room for a file's name in a command.
const NAME_LEN: usize = 56;

/// Where in memory the firmware puts a file.
#[derive(Clone, Copy)]
pub enum Zone {
    Anywhere = 1,
    /// Just below 1 MiB, where a guest without UEFI searches for the RSDP.
    FSegment = 2,
}

fn command(kind: u8, files: &[&str], arguments: &[u8]) -> Vec<u8> {
    let mut bytes = vec![kind, 0, 0, 0];
    for file in files {
        let end = bytes.len() + NAME_LEN;
        bytes.extend(file.bytes());
        bytes.resize(end, 0);
    }
    bytes.extend(arguments);
    bytes.resize(COMMAND_LEN, 0);
    bytes
}

/// Copies `file` to memory.
pub fn allocate(file: &str, alignment: u8, zone: Zone) -> Vec<u8> {
    command(ALLOCATE, &[file], &[alignment, 0, 0, 0, zone as u8])
}

/// Adds the address of `file` to the eight bytes at `offset` in it.
pub fn add_pointer(file: &str, offset: u32) -> Vec<u8> {
    let arguments = [&offset.to_le_bytes()[..], &[8]].concat();
    command(ADD_POINTER, &[file, file], &arguments)
}

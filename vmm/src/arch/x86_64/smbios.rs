//! SMBIOS 3: who made the machine, and its UUID and serial number.

use super::checksum;

const ANCHOR_LEN: usize = 24;
/// The structures start on a paragraph after the anchor.
const ANCHOR_ROOM: usize = 32;

fn structure(kind: u8, fields: &[u8], strings: &[&str]) -> Vec<u8> {
    let header = [kind, 4 + fields.len() as u8, kind, 0];
    [&header, fields, strings.join("\0").as_bytes(), &[0, 0]].concat()
}

pub fn structures(machine: &spec::MachineConfig) -> Vec<u8> {
    let version = env!("CARGO_PKG_VERSION");
    // Its characteristics say only that they are not given, and that this is a virtual machine.
    let bios = [
        1, 2, 0, 0xe8, 3, 0, 0x08, 0, 0, 0, 0, 0, 0, 0, 0, 0x10, 0, 0, 0xff, 0xff,
    ];

    // The first three fields of the UUID are stored little-endian.
    let mut uuid = machine.uuid_bytes().unwrap_or_default();
    [0..4, 4..6, 6..8]
        .into_iter()
        .for_each(|field| uuid[field].reverse());
    let serial = machine
        .serial_number
        .as_deref()
        .filter(|serial| !serial.is_empty());
    let names: Vec<_> = ["Husk", "Husk micro-VM", version]
        .into_iter()
        .chain(serial)
        .collect();
    let woken_by_power_switch = [6, 0, 0];
    let system = [
        &[1, 2, 3, if serial.is_some() { 4 } else { 0 }][..],
        &uuid,
        &woken_by_power_switch,
    ]
    .concat();

    let bios = structure(0, &bios, &["Husk", version, "01/01/2026"]);
    [
        bios,
        structure(1, &system, &names),
        structure(127, &[], &[]),
    ]
    .concat()
}

pub fn anchor(structures: &[u8], address: u64) -> Vec<u8> {
    let start = [0, ANCHOR_LEN as u8, 3, 0, 0, 1, 0];
    let mut anchor = [
        &b"_SM3_"[..],
        &start,
        &(structures.len() as u32).to_le_bytes(),
        &address.to_le_bytes(),
    ]
    .concat();
    anchor[5] = checksum(&anchor);
    anchor
}

/// Anchor and structures together, for the given guest address.
pub fn in_place(machine: &spec::MachineConfig, address: u64) -> Vec<u8> {
    let structures = structures(machine);
    let mut bytes = anchor(&structures, address + ANCHOR_ROOM as u64);
    bytes.resize(ANCHOR_ROOM, 0);
    [bytes, structures].concat()
}

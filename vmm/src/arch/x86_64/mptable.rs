//! The MultiProcessor Specification's table, for a kernel that does without ACPI.

use super::checksum;
use super::layout::{IO_APIC, LOCAL_APIC, MP_TABLE, PINS};

const REVISION: u8 = 4;
const POINTER_LEN: usize = 16;
const HEADER_LEN: usize = 44;
const IO_APIC_ID: u8 = 0;

/// The floating pointer, followed by the table.
pub fn build(apic_ids: impl Iterator<Item = u8>) -> Vec<u8> {
    let mut entries = Vec::new();
    for id in apic_ids {
        let enabled_and_boot = if id == 0 { 3 } else { 1 };
        // Family 6, with an FPU and an APIC.
        let identity = [0x600, 0x201, 0, 0].map(u32::to_le_bytes);
        entries.push([&[0, id, 0x14, enabled_and_boot], identity.as_flattened()].concat());
    }
    entries.push(b"\x01\x00ISA   ".into());
    entries.push([[2, IO_APIC_ID, 0x11, 1], (IO_APIC as u32).to_le_bytes()].concat());
    // Each ISA interrupt goes to the pin of its own number.
    entries.extend((0..PINS as u8).map(|pin| vec![3, 0, 0, 0, 0, pin, IO_APIC_ID, pin]));
    // The PIC is on the boot processor's LINT0, and NMI on every LINT1.
    entries.extend([
        vec![4, 3, 0, 0, 0, 0, 0, 0],
        vec![4, 1, 0, 0, 0, 0, 0xff, 1],
    ]);

    let mut table = [vec![0; HEADER_LEN], entries.concat()].concat();
    let len = table.len() as u16;
    table[..4].copy_from_slice(b"PCMP");
    table[4..6].copy_from_slice(&len.to_le_bytes());
    table[6] = REVISION;
    table[8..28].copy_from_slice(b"HUSK    MICROVM     ");
    table[34..36].copy_from_slice(&(entries.len() as u16).to_le_bytes());
    table[36..40].copy_from_slice(&(LOCAL_APIC as u32).to_le_bytes());
    table[7] = checksum(&table);

    let address = (MP_TABLE as u32 + POINTER_LEN as u32).to_le_bytes();
    let mut pointer = [*b"_MP_", address, [1, REVISION, 0, 0], [0; 4]].concat();
    pointer[10] = checksum(&pointer);
    [pointer, table].concat()
}

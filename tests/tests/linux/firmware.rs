//! SeaBIOS, on disks that hold nothing but a boot sector. Its real mode needs standard KVM.

use husk_tests::*;

const SEABIOS: &str = "/usr/share/seabios/bios-256k.bin";

/// `mov dx, PORT; mov al, VALUE; out dx, al`
fn out(port: u16, value: u8) -> Vec<u8> {
    let [low, high] = port.to_le_bytes();
    vec![0xba, low, high, 0xb0, value, 0xee]
}

/// Prints `text` on the serial port, runs `then`, and spins.
fn boot_sector(text: &str, then: &[u8]) -> Vec<u8> {
    let mut sector: Vec<_> = text.bytes().flat_map(|byte| out(0x3f8, byte)).collect();
    sector.extend([then, &[0xeb, 0xfe]].concat());
    sector.resize(1 << 20, 0);
    sector[510..512].copy_from_slice(&[0x55, 0xaa]);
    sector
}

fn start(disks: &[(Vec<u8>, u8)]) -> Vmm {
    let vmm = Launch::new(Transport::Pci).spawn();
    vmm.api
        .patch("/machine-config", json!({"on_reset": "Restart"}));
    for (index, (content, order)) in disks.iter().enumerate() {
        let name = format!("disk{index}");
        vmm.write(&name, content);
        vmm.add_drive(&name, &name, json!({"boot_order": order}));
    }
    vmm.api
        .put("/boot-source", json!({"firmware_path": SEABIOS}));
    vmm.api.action("InstanceStart");
    vmm
}

#[test]
fn the_boot_order_holds_and_a_reboot_goes_through_the_firmware_again() {
    let reset = out(0xcf9, 6);
    let mut vmm = start(&[
        (boot_sector("<later>", &[]), 3),
        (vec![0; 1 << 20], 1),
        (boot_sector("<sooner>", &reset), 2),
    ]);
    for _ in 0..3 {
        assert_contains(&vmm.process.stdout.expect("<sooner>"), "SeaBIOS");
    }
    assert!(!vmm.process.stdout.text().contains("<later>"));
}

#[test]
fn a_boot_sector_that_gives_up_ends_the_vm() {
    let int_18h = [0xcd, 0x18];
    let mut vmm = start(&[(boot_sector("<tried>", &int_18h), 1)]);
    vmm.process.stdout.expect("<tried>");
    assert_eq!(vmm.process.exit_code(), 5);
}

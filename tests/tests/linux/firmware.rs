//! SeaBIOS, on disks that hold nothing but a boot sector. Its real mode needs standard KVM.

use husk_tests::*;

use crate::viewer::Viewer;

const SEABIOS: &str = "/usr/share/seabios/bios-256k.bin";

/// `mov dx, PORT; mov al, VALUE; out dx, al`
fn out(port: u16, value: u8) -> Vec<u8> {
    let [low, high] = port.to_le_bytes();
    vec![0xba, low, high, 0xb0, value, 0xee]
}

/// Prints `text` on the serial port, runs `then`, and spins.
fn boot_sector(text: &str, then: &[u8]) -> Vec<u8> {
    // Interrupts go off, or a timer tick would let SeaBIOS print the rest of its line into the text.
    let mut sector = vec![0xfa];
    sector.extend(text.bytes().flat_map(|byte| out(0x3f8, byte)));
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

/// Boot menus count down with this call, which waits for the RTC's periodic interrupt.
#[test]
fn the_bios_wait_returns() {
    // mov ah, 0x86; mov cx, 1; xor dx, dx; int 0x15; jc $
    let wait_65_ms = [0xb4, 0x86, 0xb9, 1, 0, 0x31, 0xd2, 0xcd, 0x15, 0x72, 0xfe];
    let mut vmm = start(&[(
        boot_sector("<waiting>", &[&wait_65_ms[..], &out(0x3f8, b'@')].concat()),
        1,
    )]);
    vmm.process.stdout.expect("<waiting>");
    vmm.process.stdout.expect("@");
}

/// The guest does what a kernel without a driver for the Generic Event Device does.
#[test]
fn the_power_button_is_a_fixed_event_that_raises_the_sci() {
    let (pm1_status_high, pm1_enable_high, pm1_control_high) = (0x605u16, 0x607, 0x609);
    let ([low, high], power_off) = (pm1_status_high.to_le_bytes(), out(pm1_control_high, 0x34));
    let code = [
        // Interrupts stay off, so the SCI shows as a request in the second PIC's register.
        &out(pm1_enable_high, 1)[..],
        &out(0xa0, 0x0a),
        &out(0x3f8, b'@'),
        // in al, 0xa0; test al, 2; jz back
        &[0xe4, 0xa0, 0xa8, 0x02, 0x74, 0xfa],
        // mov dx, STATUS; in al, dx; test al, 1; jz $
        &[0xba, low, high, 0xec, 0xa8, 0x01, 0x74, 0xfe],
        &power_off,
    ];
    let mut vmm = start(&[(boot_sector("", &code.concat()), 1)]);
    vmm.process.stdout.expect("@");
    vmm.api.action("PressPowerButton");
    assert_eq!(vmm.process.exit_code(), 0);
}

#[test]
fn firmware_boots_from_behind_a_root_port() {
    let mut disks = vec![(vec![0; 512], 2); 39];
    disks.push((boot_sector("<fortieth>", &[]), 1));
    start(&disks).process.stdout.expect("<fortieth>");
}

#[test]
fn the_bios_draws_on_the_screen_and_reads_the_keyboard() {
    let husk = Husk::new();
    let code = [
        // sti; mov ah, 0; int 0x16: wait for a key.
        &[0xfb, 0xb4, 0, 0xcd, 0x16][..],
        // mov ah, 0x0e; int 0x10: show it. Then again.
        &[0xb4, 0x0e, 0xcd, 0x10, 0xeb, 0xf6],
    ];
    std::fs::write(husk.path("disk"), boot_sector("<ready>", &code.concat())).unwrap();
    let mut vm = husk.spawn("husk run --disk disk --display --memory 64M");
    vm.stdout.expect("<ready>");
    let mut viewer = Viewer::connect(&husk, vnc::VncEncoding::Zrle);
    let before = viewer.synchronize(&husk).lit_pixels();
    viewer.type_line("Hello, BIOS!");
    vm.stdout.expect("Hello, BIOS!");
    assert!(viewer.synchronize(&husk).lit_pixels() > before);
}

//! ACPI: processors, the PCI bus, MMIO devices, power, and the generation id.

use std::ops::Range;

use acpi_tables::aml::*;
use acpi_tables::facs::FACS;
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{self, GAS};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, AmlSink};
use devices::legacy::{AcpiEvent, Power, Rtc};
use devices::virtio::transport::MmioTransport;

use super::Plan;
use super::layout::*;

const OEM: [u8; 6] = *b"HUSK  ";
const PRODUCT: [u8; 8] = *b"MICROVM ";

/// All tables, RSDP first, linked for the layout's address.
pub fn tables(plan: &Plan<'_>) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut place = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(64), 0);
        let address = plan.layout.tables.start + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };
    let (dsdt, facs) = (
        place(&table(b"DSDT", 2, &namespace(plan))),
        place(&FACS::new()),
    );
    let mut xsdt = XSDT::new(OEM, PRODUCT, 1);
    let boot = plan.config.boot_source.as_ref();
    let has_firmware = boot.is_some_and(|boot| boot.firmware_path.is_some());
    xsdt.add_entry(place(&fadt(dsdt, facs, has_firmware)));
    xsdt.add_entry(place(&table(b"APIC", 5, &madt(plan))));
    if plan.pci {
        // One window, for bus 0 of segment 0.
        xsdt.add_entry(place(&table(
            b"MCFG",
            1,
            [0, ECAM.start, 0].map(u64::to_le_bytes).as_flattened(),
        )));
    }
    let rsdp = encode(&Rsdp::new(OEM, place(&xsdt)));
    bytes[..rsdp.len()].copy_from_slice(&rsdp);
    bytes
}

fn table(signature: &[u8; 4], revision: u8, body: &[u8]) -> Sdt {
    let mut table = Sdt::new(*signature, 36, revision, OEM, PRODUCT, 1);
    table.append_slice(body);
    table
}

fn fadt(dsdt: u64, facs: u64, has_firmware: bool) -> impl Aml {
    const HAS_8042: u16 = 1 << 1;
    const NO_VGA: u16 = 1 << 2;
    let port = |offset| {
        GAS::new(
            gas::AddressSpace::SystemIo,
            8,
            0,
            gas::AccessSize::ByteAccess,
            POWER_PORTS.start + offset,
        )
    };
    let mut fadt = FADTBuilder::new(OEM, PRODUCT, 1)
        .dsdt_64(dsdt)
        .firmware_ctrl_64(facs)
        .flag(Flags::ResetRegSup)
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton);
    if has_firmware {
        // SeaBIOS leaves the PIT ticking on vector 8. On a hardware-reduced machine Linux would
        // never mask the PIC, and take the first tick for a double fault.
        let block = |offset| ((POWER_PORTS.start + offset) as u32).into();
        (fadt.pm1a_evt_blk, fadt.pm1_evt_len) = (block(Power::PM1_EVENT), 4);
        (fadt.pm1a_cnt_blk, fadt.pm1_cnt_len) = (block(Power::PM1_CONTROL), 2);
        fadt.sci_int = (SCI_PIN as u16).into();
    } else {
        fadt = fadt.flag(Flags::HwReducedAcpi);
        (fadt.sleep_control_reg, fadt.sleep_status_reg) = (port(Power::SLEEP), port(Power::SLEEP));
    }
    (fadt.reset_reg, fadt.reset_value) = (port(Power::RESET), 1);
    fadt.iapc_boot_arch = (HAS_8042 | NO_VGA).into();
    fadt.century = Rtc::CENTURY;
    fadt.finalize()
}

fn madt(plan: &Plan<'_>) -> Vec<u8> {
    const HAS_PICS: u32 = 1;
    let mut body = [LOCAL_APIC as u32, HAS_PICS].map(u32::to_le_bytes).concat();
    for (index, id) in plan.cpus.topology.apic_ids().enumerate() {
        body.extend([0, 8, index as u8, id as u8, 1, 0, 0, 0]);
    }
    body.extend([[1, 12, 0, 0], (IO_APIC as u32).to_le_bytes(), [0; 4]].as_flattened());
    body
}

/// AML that is encoded already.
struct Encoded(Vec<u8>);

impl Aml for Encoded {
    fn to_aml_bytes(&self, sink: &mut dyn AmlSink) {
        sink.vec(&self.0);
    }
}

fn encode(term: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    term.to_aml_bytes(&mut bytes);
    bytes
}

fn name(name: &str, value: &dyn Aml) -> Name {
    Name::new(name.into(), value)
}

fn resources(list: &[&dyn Aml]) -> Name {
    name("_CRS", &ResourceTemplate::new(list.into()))
}

fn ports(range: Range<u64>) -> IO {
    IO::new(
        range.start as u16,
        range.start as u16,
        1,
        (range.end - range.start) as u8,
    )
}

fn memory(range: Range<u64>) -> Memory32Fixed {
    Memory32Fixed::new(true, range.start as u32, (range.end - range.start) as u32)
}

fn edge(pin: u32) -> Interrupt {
    Interrupt::new(true, true, false, false, pin)
}

fn device(path: &str, id: &'static str, members: &[&dyn Aml]) -> Vec<u8> {
    let id = if id.starts_with("PNP") {
        name("_HID", &EISAName::new(id))
    } else {
        name("_HID", &id)
    };
    encode(&Device::new(
        path.into(),
        [&[&id as &dyn Aml], members].concat(),
    ))
}

fn namespace(plan: &Plan<'_>) -> Vec<u8> {
    let keyboard_ports =
        [KEYBOARD_PORTS.start, KEYBOARD_PORTS.end - 1].map(|port| ports(port..port + 1));
    let id_address = plan.layout.generation_id() as u32;
    let mut devices = vec![
        device(
            "COM1",
            "PNP0501",
            &[&resources(&[&ports(SERIAL_PORTS), &edge(SERIAL_PIN)])],
        ),
        device(
            "KBD_",
            "PNP0303",
            &[&resources(&[
                &keyboard_ports[0],
                &keyboard_ports[1],
                &edge(KEYBOARD_PIN),
            ])],
        ),
        device("RTC_", "PNP0B00", &[&resources(&[&ports(RTC_PORTS)])]),
        device("PANC", "QEMU0001", &[&resources(&[&ports(PVPANIC_PORTS)])]),
        device("PWRB", "PNP0C0C", &[]),
        device(
            "VGEN",
            "VMGENCTR",
            &[
                &name("_CID", &"VM_Gen_Counter"),
                &name("_DDN", &"VM_Gen_Counter"),
                &name("ADDR", &Package::new(vec![&id_address, &0u32])),
            ],
        ),
        event_device(),
    ];
    for (index, (base, pin)) in plan.mmio_devices().enumerate() {
        let place = resources(&[&memory(base..base + MmioTransport::LEN), &edge(pin)]);
        devices.push(device(
            &format!("V{index:03}"),
            "LNRO0005",
            &[&name("_UID", &index), &name("_CCA", &ONE), &place],
        ));
    }
    if plan.pci {
        devices.push(pci_root());
    }
    let soft_off = name("_S5_", &Package::new(vec![&Power::SOFT_OFF, &ZERO]));
    [
        encode(&Scope::new(
            "\\_SB_".into(),
            vec![&Encoded(devices.concat())],
        )),
        encode(&soft_off),
    ]
    .concat()
}

/// On its interrupt, the guest reads the event register and notifies the devices whose bits are set.
fn event_device() -> Vec<u8> {
    let notify = |event: AcpiEvent, target: &str| {
        let (bit, target) = (event as u8, Path::new(target));
        Encoded(encode(&If::new(
            &And::new(&ZERO, &Local(0), &bit),
            vec![&Notify::new(&target, &0x80u8)],
        )))
    };
    let port = POWER_PORTS.start + Power::EVENTS;
    let bits = vec![FieldEntry::Named(*b"EVTS", 8)];
    device(
        "GED_",
        "ACPI0013",
        &[
            &resources(&[&edge(ACPI_EVENT_PIN)]),
            &OpRegion::new("EVTR".into(), OpRegionSpace::SystemIO, &port, &1u8),
            &Field::new(
                "EVTR".into(),
                FieldAccessType::Byte,
                FieldLockRule::NoLock,
                FieldUpdateRule::Preserve,
                bits,
            ),
            &Method::new(
                "_EVT".into(),
                1,
                true,
                vec![
                    &Store::new(&Local(0), &Path::new("EVTS")),
                    &notify(AcpiEvent::PowerButton, "\\_SB_.PWRB"),
                    &notify(AcpiEvent::NewGeneration, "\\_SB_.VGEN"),
                ],
            ),
        ],
    )
}

fn pci_root() -> Vec<u8> {
    let (first, last) = (PCI_WINDOW.start as u32, PCI_WINDOW.end as u32 - 1);
    let window =
        AddressSpace::new_memory(AddressSpaceCacheable::NotCacheable, true, first, last, None);
    // Linux uses the configuration window only if a motherboard device reserves it.
    let reservation = device("ECAM", "PNP0C02", &[&resources(&[&memory(ECAM)])]);
    device(
        "PCI0",
        "PNP0A03",
        &[
            &name("_UID", &ZERO),
            &resources(&[
                &AddressSpace::new_bus_number(0u16, 0u16),
                &ports(PCI_PORTS),
                &window,
            ]),
            &Encoded(reservation),
        ],
    )
}

//! The ACPI tables: processors, interrupts and power here, and the devices in `dsdt`.

mod aml;
mod dsdt;
mod hotplug;
mod pci;

use acpi_tables::Aml;
use acpi_tables::facs::FACS;
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{self, GAS};
use acpi_tables::madt::{EnabledStatus, IoApic, ProcessorLocalApic};
use acpi_tables::mcfg::MCFG;
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use devices::acpi::{AcpiModel, Power};
use devices::legacy::Rtc;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{Immutable, IntoBytes};

use super::cpus::Cpus;
use super::description::MachineDescription;
use super::layout::*;
use crate::error::{Result, ensure};
use aml::encode;

const OEM: [u8; 6] = *b"HUSK  ";
const PRODUCT: [u8; 8] = *b"MICROVM ";

/// All tables, linked for the layout's address.
pub struct Tables {
    /// The RSDP comes first.
    pub bytes: Vec<u8>,
    /// Where in `bytes` each of the others starts.
    pub offsets: Vec<u64>,
}

pub fn tables(machine: &MachineDescription<'_>, cpus: &Cpus, model: AcpiModel) -> Result<Tables> {
    let mut offsets = Vec::new();
    let (start, mut bytes) = (machine.layout.tables.start, vec![0; Rsdp::len()]);
    let mut place = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(64), 0);
        let address = start + *offsets.push_mut(bytes.len() as u64);
        table.to_aml_bytes(&mut bytes);
        address
    };
    let dsdt = place(&table(b"DSDT", 2, &dsdt::namespace(machine, cpus, model)));
    let facs = place(&FACS::new());
    let mut xsdt = XSDT::new(OEM, PRODUCT, 1);
    xsdt.add_entry(place(&fadt(machine.layout, dsdt, facs, model)));
    xsdt.add_entry(place(&madt(machine, cpus, model)));
    if let Some(pci) = &machine.pci {
        let (mut mcfg, ports) = (MCFG::new(OEM, PRODUCT, 1), pci.root_ports.len());
        mcfg.add_ecam(machine.layout.ecam(ports).start, 0, 0, ports as u8);
        xsdt.add_entry(place(&mcfg));
    }
    let rsdp = encode(&Rsdp::new(OEM, place(&xsdt)));
    bytes[..rsdp.len()].copy_from_slice(&rsdp);
    ensure!(
        start + bytes.len() as u64 <= machine.layout.generation_id(),
        "the ACPI tables are too large; lower max_vcpu_count or max_device_count"
    );
    Ok(Tables { bytes, offsets })
}

fn table(signature: &[u8; 4], revision: u8, body: &[u8]) -> Sdt {
    let mut table = Sdt::new(*signature, 36, revision, OEM, PRODUCT, 1);
    table.append_slice(body);
    table
}

fn fadt(layout: &Layout, dsdt: u64, facs: u64, model: AcpiModel) -> impl Aml + use<> {
    const HAS_8042: u16 = 1 << 1;
    const NO_VGA: u16 = 1 << 2;
    let block = |offset| ((layout.power_ports().start + offset) as u32).into();
    let register = |offset| {
        let (space, size) = (gas::AddressSpace::SystemIo, gas::AccessSize::ByteAccess);
        GAS::new(space, 8, 0, size, layout.power_ports().start + offset)
    };
    // Each of the flags for a button or the RTC says that it has no fixed event.
    let mut fadt = FADTBuilder::new(OEM, PRODUCT, 1)
        .dsdt_64(dsdt)
        .firmware_ctrl_64(facs)
        .flag(Flags::ResetRegSup)
        .flag(Flags::SlpButton)
        .flag(Flags::FixRtc);
    match model {
        AcpiModel::Full => {
            (fadt.pm1a_evt_blk, fadt.pm1_evt_len) = (block(Power::PM1_EVENT), 4);
            (fadt.pm1a_cnt_blk, fadt.pm1_cnt_len) = (block(Power::PM1_CONTROL), 2);
            (fadt.gpe0_blk, fadt.gpe0_blk_len) = (block(Power::GPE), 2);
            fadt.sci_int = (ACPI_PIN as u16).into();
        }
        AcpiModel::HardwareReduced => {
            fadt = fadt.flag(Flags::HwReducedAcpi).flag(Flags::PwrButton);
            fadt.sleep_control_reg = register(Power::SLEEP);
            fadt.sleep_status_reg = register(Power::SLEEP);
        }
    }
    (fadt.reset_reg, fadt.reset_value) = (register(Power::RESET), 1);
    fadt.iapc_boot_arch = (HAS_8042 | NO_VGA).into();
    fadt.century = Rtc::CENTURY;
    fadt.finalize()
}

/// The one MADT entry that `acpi_tables` has no type for.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct InterruptSourceOverride {
    kind: u8,
    length: u8,
    bus: u8,
    source: u8,
    gsi: U32,
    flags: U16,
}

/// The header is made here, since that of `acpi_tables` cannot say that there is a legacy PIC.
fn madt(machine: &MachineDescription<'_>, cpus: &Cpus, model: AcpiModel) -> Sdt {
    const HAS_PICS: u32 = 1;
    const LEVEL_ACTIVE_HIGH: u16 = 0b11_01;
    let mut body = [LOCAL_APIC as u32, HAS_PICS].map(u32::to_le_bytes).concat();
    for (apic_id, index) in cpus.topology.apic_ids().zip(0..) {
        let status = match index < machine.config.machine.vcpu_count {
            true => EnabledStatus::Enabled,
            false => EnabledStatus::DisabledOnlineCapable,
        };
        ProcessorLocalApic::new(index, apic_id, status).to_aml_bytes(&mut body);
    }
    IoApic::new(0, IO_APIC as u32, 0).to_aml_bytes(&mut body);
    if model == AcpiModel::Full {
        let sci = InterruptSourceOverride {
            kind: 2,
            length: size_of::<InterruptSourceOverride>() as u8,
            bus: 0,
            source: ACPI_PIN as u8,
            gsi: ACPI_PIN.into(),
            flags: LEVEL_ACTIVE_HIGH.into(),
        };
        body.extend(sci.as_bytes());
    }
    table(b"APIC", 5, &body)
}

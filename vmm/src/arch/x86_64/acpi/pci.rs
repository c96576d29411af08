//! The PCI root bridge in the DSDT: its windows, its INTx wiring and its slots.

use std::collections::BTreeSet;
use std::ops::Range;

use acpi_tables::aml::AddressSpaceCacheable::{NotCacheable, PreFetchable};
use acpi_tables::aml::*;
use devices::pci::PciAddress;

use super::aml::*;
use super::hotplug;
use crate::arch::x86_64::cpuid;
use crate::arch::x86_64::cpus::Cpus;
use crate::arch::x86_64::description::PciDescription;
use crate::arch::x86_64::layout::*;

pub fn root(pci: &PciDescription, layout: &Layout, cpus: &Cpus) -> Terms {
    let buses = AddressSpace::new_bus_number(0, pci.root_ports.len() as u16);
    let io = AddressSpace::new_io(
        PCI_IO_WINDOW.start as u16,
        (PCI_IO_WINDOW.end - 1) as u16,
        None,
    );
    let describe = |window: &Range<u64>| {
        let (first, last) = (window.start as u32, window.end as u32 - 1);
        Terms::of(&[&AddressSpace::new_memory(
            NotCacheable,
            true,
            first,
            last,
            None,
        )])
    };
    let memory32 = Terms::from_iter(layout.pci_windows().iter().map(describe));
    let describe = |window: Range<u64>| {
        Terms::of(&[&AddressSpace::new_memory(
            PreFetchable,
            true,
            window.start,
            window.end - 1,
            None,
        )])
    };
    let window64 = layout.pci_window64(cpuid::physical_address_bits(&cpus.cpuid));
    let memory64 = Terms::from_iter(window64.map(describe));
    // Linux uses the configuration window only if a motherboard device reserves it.
    let reservation = resources(&[&memory(layout.ecam(pci.root_ports.len()))]);
    device(
        "PCI0",
        "PNP0A03",
        &[
            &name("_UID", &ZERO),
            &resources(&[&buses, &ports(PCI_PORTS), &io, &memory32, &memory64]),
            &name("_PRT", &interrupt_routing(&pci.slots)),
            &device("ECAM", "PNP0C02", &[&reservation]),
            &pci.hotplug_slots
                .iter()
                .copied()
                .map(slot)
                .collect::<Terms>(),
        ],
    )
}

/// Every device uses INTA. Behind a root port, that arrives as the INTA of the port's own slot.
fn interrupt_routing(places: &[PciAddress]) -> PackageBuilder {
    let mut table = PackageBuilder::new();
    for slot in BTreeSet::from_iter(places.iter().map(|place| place.slot)) {
        let any_function = u32::from(slot) << 16 | 0xffff;
        let (inta, hard_wired) = (ZERO, ZERO);
        table.add_element(&Package::new(vec![
            &any_function,
            &inta,
            &hard_wired,
            &intx_pin(slot),
        ]));
    }
    table
}

fn slot(place: PciAddress) -> Terms {
    let function = |path: &str, address: u32, member: &Terms| {
        Terms::of(&[&Device::new(
            path.into(),
            vec![&name("_ADR", &address), member],
        )])
    };
    let mut member = hotplug::removal_method(place);
    if place.behind_root_port {
        member = function(hotplug::DOWNSTREAM, 0, &member);
    }
    let address = u32::from(place.slot) << 16 | u32::from(place.function);
    function(&hotplug::slot_name(place), address, &member)
}

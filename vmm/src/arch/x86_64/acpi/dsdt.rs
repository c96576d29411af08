//! The DSDT: the devices that the guest cannot find by probing, and the code that handles events.

use acpi_tables::aml::*;
use devices::acpi::{AcpiEvent, AcpiModel, Power};
use devices::virtio::transport::MmioTransport;

use super::aml::*;
use super::{hotplug, pci};
use crate::arch::x86_64::cpus::Cpus;
use crate::arch::x86_64::description::MachineDescription;
use crate::arch::x86_64::layout::*;

/// The method that both models run when the ACPI interrupt comes.
const HANDLE_EVENTS: &str = "\\_SB_.EVNT";

pub fn namespace(machine: &MachineDescription<'_>, cpus: &Cpus, model: AcpiModel) -> Vec<u8> {
    let targets = hotplug::targets(machine, cpus.topology);
    let mut system_bus = vec![
        legacy_devices(),
        generation_id(machine.layout),
        mmio_devices(&machine.mmio_devices),
    ];
    if !machine.fw_cfg_files.is_empty() {
        let place = resources(&[&ports(FW_CFG_PORTS)]);
        system_bus.push(device("FWCF", "QEMU0002", &[&place]));
    }
    if !targets.is_empty() {
        system_bus.push(hotplug::controller(machine.layout, &targets));
    }
    if machine.config.machine.max_vcpu_count.is_some() {
        system_bus.push(hotplug::processors(cpus.topology));
    }
    if let Some(description) = &machine.pci {
        system_bus.push(pci::root(description, machine.layout, cpus));
    }
    system_bus.push(event_handler(machine.layout, model, !targets.is_empty()));

    let general_purpose_event = method("\\_GPE._L00", 0, &[&call(HANDLE_EVENTS, &[])]);
    Terms::of(&[
        &Scope::new("\\_SB_".into(), vec![&Terms::from_iter(system_bus)]),
        &Terms::from_iter((model == AcpiModel::Full).then_some(general_purpose_event)),
        &name("_S5_", &Package::new(vec![&Power::SOFT_OFF, &ZERO])),
    ])
    .0
}

fn legacy_devices() -> Terms {
    let [data, command] =
        [KEYBOARD_PORTS.start, KEYBOARD_PORTS.end - 1].map(|port| ports(port..port + 1));
    let serial = resources(&[&ports(SERIAL_PORTS), &edge_interrupt(SERIAL_PIN)]);
    let keyboard = resources(&[&data, &command, &edge_interrupt(KEYBOARD_PIN)]);
    let clock = resources(&[&ports(RTC_PORTS), &edge_interrupt(RTC_PIN)]);
    Terms::from_iter([
        device("COM1", "PNP0501", &[&serial]),
        device("KBD_", "PNP0303", &[&keyboard]),
        device("RTC_", "PNP0B00", &[&clock]),
        device("PANC", "QEMU0001", &[&resources(&[&ports(PVPANIC_PORTS)])]),
    ])
}

fn generation_id(layout: &Layout) -> Terms {
    let address = layout.generation_id() as u32;
    device(
        "VGEN",
        "VMGENCTR",
        &[
            &name("_CID", &"VM_Gen_Counter"),
            &name("_DDN", &"VM_Gen_Counter"),
            &name("ADDR", &Package::new(vec![&address, &0u32])),
        ],
    )
}

fn mmio_devices(places: &[(u64, u32)]) -> Terms {
    let describe = |(index, &(base, pin)): (usize, &(u64, u32))| {
        let place = resources(&[
            &memory(base..base + MmioTransport::LEN),
            &edge_interrupt(pin),
        ]);
        let (unique_id, coherent) = (name("_UID", &index), name("_CCA", &ONE));
        device(
            &format!("V{index:03}"),
            "LNRO0005",
            &[&unique_id, &coherent, &place],
        )
    };
    places.iter().enumerate().map(describe).collect()
}

/// Reads the event register, and acts on each bit that is set.
fn event_handler(layout: &Layout, model: AcpiModel, has_hotplug: bool) -> Terms {
    let on = |event: AcpiEvent, action: &Terms| {
        when(&And::new(&ZERO, &Local(0), &(event as u8)), &[action])
    };
    let notify = |target: &str| Terms::of(&[&Notify::new(&Path::new(target), &0x80u8)]);
    let mut actions = vec![on(AcpiEvent::NewGeneration, &notify("VGEN"))];
    if has_hotplug {
        actions.push(on(AcpiEvent::Hotplug, &call(hotplug::DELIVER, &[])));
    }
    let mut devices = Vec::new();
    if model == AcpiModel::HardwareReduced {
        actions.push(on(AcpiEvent::PowerButton, &notify("PWRB")));
        let interrupt = resources(&[&level_interrupt(ACPI_PIN)]);
        let handler = method("_EVT", 1, &[&call(HANDLE_EVENTS, &[])]);
        devices.push(device("PWRB", "PNP0C0C", &[]));
        devices.push(device("GED_", "ACPI0013", &[&interrupt, &handler]));
    }
    let (port, register) = (
        layout.power_ports().start + Power::EVENTS,
        Path::new("EVTS"),
    );
    let read = Store::new(&Local(0), &register);
    Terms::of(&[
        &registers("EVTR", port..port + 1, 8, &["EVTS"]),
        &method(HANDLE_EVENTS, 0, &[&read, &Terms::from_iter(actions)]),
        &Terms::from_iter(devices),
    ])
}

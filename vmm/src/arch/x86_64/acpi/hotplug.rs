//! The guest's side of `devices::acpi::HotplugController`.

use acpi_tables::aml::*;
use acpi_tables::madt::{EnabledStatus, ProcessorLocalApic};
use devices::acpi::HotplugTarget;
use devices::pci::PciAddress;

use super::aml::*;
use crate::arch::x86_64::cpu_topology::CpuTopology;
use crate::arch::x86_64::description::MachineDescription;
use crate::arch::x86_64::layout::Layout;

/// The method that passes the controller's notifications on to the kernel.
pub const DELIVER: &str = "HPNT";
/// The method that hears how the kernel has dealt with one: its target, its value and a status.
const COMPLETE: &str = "HPST";
/// The method that gives a processor's `_STA` from its index.
const CPU_STATUS: &str = "HPCS";

// The controller's registers, in the order of their ports.
const NOTIFICATION: &str = "HNOT";
const EJECT: &str = "HEJT";
const CPU_COUNT: &str = "HCPU";

const EJECT_REQUEST: u8 = 3;
const PRESENT_AND_WORKING: u8 = 0x0f;

/// All that can come and go in this machine.
pub fn targets(machine: &MachineDescription<'_>, topology: CpuTopology) -> Vec<HotplugTarget> {
    let slots = machine.pci.iter().flat_map(|pci| &pci.hotplug_slots);
    let cpus =
        (1..topology.max_count as u8).filter(|_| machine.config.machine.max_vcpu_count.is_some());
    (slots.copied().map(HotplugTarget::Pci))
        .chain(cpus.map(HotplugTarget::Cpu))
        .collect()
}

/// The name of a place on the root bus.
pub fn slot_name(address: PciAddress) -> String {
    format!("S{:02X}_", address.devfn())
}

/// The name of the place behind a root port.
pub const DOWNSTREAM: &str = "DOWN";

fn cpu_name(index: u8) -> String {
    format!("C{index:02X}_")
}

fn path_of(target: HotplugTarget) -> Path {
    let relative = match target {
        HotplugTarget::Pci(at) if at.behind_root_port => {
            format!("PCI0.{}.{DOWNSTREAM}", slot_name(at))
        }
        HotplugTarget::Pci(at) => format!("PCI0.{}", slot_name(at)),
        HotplugTarget::Cpu(index) => cpu_name(index),
    };
    Path::new(&format!("\\_SB_.{relative}"))
}

pub fn controller(layout: &Layout, targets: &[HotplugTarget]) -> Terms {
    let (notification, number, value) = (Local(0), Local(1), Local(2));
    let notify = |target: &HotplugTarget| {
        let path = path_of(*target);
        when(
            &Equal::new(&number, &target.number()),
            &[&Notify::new(&path, &value)],
        )
    };
    let register = Path::new(NOTIFICATION);
    let read = Store::new(&notification, &register);
    let split = Terms::of(&[
        &And::new(&number, &notification, &0xffffu16),
        &ShiftRight::new(&value, &notification, &16u8),
    ]);
    let dispatch: Terms = targets.iter().map(notify).collect();

    let eject = Terms::of(&[&Store::new(&Path::new(EJECT), &Arg(0))]);
    let if_it_succeeded = when(&Equal::new(&Arg(2), &ZERO), &[&eject]);
    let names = [NOTIFICATION, EJECT, CPU_COUNT];
    Terms::from_iter([
        registers("HPLG", layout.hotplug_ports(), 32, &names),
        method(
            DELIVER,
            0,
            &[
                &read,
                &While::new(&notification, vec![&split, &dispatch, &read]),
            ],
        ),
        method(
            COMPLETE,
            3,
            &[&when(
                &Equal::new(&Arg(1), &EJECT_REQUEST),
                &[&if_it_succeeded],
            )],
        ),
    ])
}

/// What makes a PCI slot removable.
///
/// The guest's answer comes by `_OST`, and not by the usual `_EJ0`. With that, Linux would list the
/// slot in sysfs, and systemd would rename an interface in it from `enp0s3` to `ens3`.
pub fn removal_method(address: PciAddress) -> Terms {
    let number = HotplugTarget::Pci(address).number();
    method("_OST", 3, &[&call(COMPLETE, &[&number, &Arg(0), &Arg(1)])])
}

/// A device for each vCPU that the VM can have. The first cannot be removed.
pub fn processors(topology: CpuTopology) -> Terms {
    let processor = |(apic_id, index): (u8, u8)| {
        let entry = ProcessorLocalApic::new(index, apic_id, EnabledStatus::Enabled);
        let number = HotplugTarget::Cpu(index).number();
        let removable = [
            method("_STA", 0, &[&Return::new(&call(CPU_STATUS, &[&index]))]),
            method("_EJ0", 1, &[&Store::new(&Path::new(EJECT), &number)]),
        ];
        device(
            &cpu_name(index),
            "ACPI0007",
            &[
                &name("_UID", &index),
                &name("_MAT", &BufferData::new(encode(&entry))),
                &removable
                    .into_iter()
                    .filter(|_| index != 0)
                    .collect::<Terms>(),
            ],
        )
    };
    let count = Path::new(CPU_COUNT);
    let if_plugged = when(
        &LessThan::new(&Arg(0), &count),
        &[&Return::new(&PRESENT_AND_WORKING)],
    );
    let status = method(CPU_STATUS, 1, &[&if_plugged, &Return::new(&ZERO)]);
    let devices = topology.apic_ids().zip(0..).map(processor);
    std::iter::once(status).chain(devices).collect()
}

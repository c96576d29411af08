//! A device without a driver must leave its interrupt line alone, since other devices share it.

use devices::virtio::mem::Mem;
use husk_rig::{Rig, Wiring, catalog};

const CONFIGURATION_CHANGED: u8 = 2;

fn resize(rig: &Rig, mib: u32) {
    rig.with_device(|mem: &mut Mem| mem.request(mib)).unwrap();
}

#[test]
fn a_change_of_configuration_interrupts_only_once_there_is_a_driver() {
    for wiring in [Wiring::Mmio, Wiring::Pci] {
        let mut rig = Rig::new(wiring, catalog::mem());
        assert_eq!(rig.interrupt_status(), 0);
        rig.reset();
        resize(&rig, 4);
        assert_eq!(rig.interrupt_status(), 0);
        rig.set_up(u64::MAX);
        assert_eq!(rig.interrupt_status(), CONFIGURATION_CHANGED);
    }
}

#[test]
fn a_restored_device_knows_that_it_has_a_driver() {
    let mut rig = Rig::new(Wiring::Pci, catalog::mem());
    let saved = rig.save();
    rig.restore(&saved).unwrap();
    rig.resume();
    assert_ne!(rig.interrupt_status(), 0);
    resize(&rig, 4);
    assert_eq!(rig.interrupt_status(), CONFIGURATION_CHANGED);
}

#[test]
fn a_driver_that_was_saved_during_its_setup_hears_of_an_earlier_change() {
    let mut rig = Rig::new(Wiring::Pci, catalog::mem());
    rig.reset();
    rig.acknowledge();
    resize(&rig, 4);
    let saved = rig.save();
    rig.restore(&saved).unwrap();
    rig.resume();
    assert_eq!(rig.interrupt_status(), 0);
    rig.set_up(u64::MAX);
    assert_eq!(rig.interrupt_status(), CONFIGURATION_CHANGED);
}

#[test]
fn turning_bus_mastering_off_withdraws_an_interrupt() {
    const COMMAND: u8 = 4;
    let (memory, bus_master) = (2, 4);
    let rig = Rig::new(Wiring::Pci, catalog::mem());
    rig.access_pci_config(COMMAND, &mut [memory | bus_master], true);
    resize(&rig, 4);
    rig.access_pci_config(COMMAND, &mut [memory], true);
    assert_eq!(rig.interrupt_status(), 0);
}

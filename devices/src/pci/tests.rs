//! A function that is not virtio, enumerated as a guest would.

use std::sync::{Arc, Mutex};

use super::*;
use crate::bus::{Bus, BusDevice, Buses};
use crate::lock;

/// It has every kind of BAR, and each reads as its own index.
struct Card(Mutex<ConfigSpace>);

impl PciFunction for Card {
    fn read_config(&self, offset: usize, data: &mut [u8]) {
        lock(&self.0).read(offset, data);
    }

    fn write_config(&self, offset: usize, data: &[u8]) {
        lock(&self.0).write(offset, data);
    }

    fn bars(&self) -> Vec<Bar> {
        lock(&self.0).bars()
    }

    fn read_bar(&self, index: usize, _: u64, data: &mut [u8]) {
        data.fill(index as u8);
    }
}

fn card() -> Arc<Card> {
    let mut space = ConfigSpace::new(&Identity {
        vendor: 0x1234,
        device: 0x5678,
        revision: 0,
        class: 0,
        subsystem: None,
    });
    space.add_bar(0, BarKind::Io, 0x20);
    space.add_bar(1, BarKind::Memory64, 1 << 33);
    space.add_bar(5, BarKind::Memory32, 0x1000);
    Arc::new(Card(Mutex::new(space)))
}

fn machine() -> (Buses, Ecam) {
    let buses = Buses::default();
    let windows = Windows {
        io: 0xc000..0x1_0000,
        memory32: 0xe000_0000..0xf000_0000,
        memory64: 1 << 38..1 << 39,
    };
    let root = PciRoot::new(&buses, windows);
    root.add(HostBridge::ADDRESS, Arc::new(HostBridge::default()))
        .unwrap();
    (buses, Ecam(Arc::new(root)))
}

fn get(ecam: &Ecam, offset: u64) -> u32 {
    let mut word = [0; 4];
    ecam.read(offset, &mut word);
    u32::from_le_bytes(word)
}

fn byte_at(bus: &Bus, address: u64) -> u8 {
    let mut byte = [0];
    bus.read(address, &mut byte);
    byte[0]
}

#[test]
fn bars_of_each_kind_are_sized_mapped_and_gone_with_their_function() {
    let ((buses, ecam), address) = (machine(), PciAddress::on_root_bus(3, 0));
    ecam.0.add(address, card()).unwrap();
    let registers = [0, 1, 2, 3, 4, 5].map(|index| (3 << 15) + 0x10 + 4 * index);
    let sizes = registers.map(|register| {
        ecam.write(register, &[0xff; 4]);
        get(&ecam, register)
    });
    assert_eq!(sizes, [0xffff_ffe1, 0xc, 0xffff_fffe, 0, 0, 0xffff_f000]);

    let places: [u32; 6] = [0xc020, 0, 1 << 6, 0, 0, 0xe000_1000];
    for (register, place) in registers.into_iter().zip(places) {
        ecam.write(register, &place.to_le_bytes());
    }
    let answers = || {
        let memory = |address| byte_at(&buses.memory, address);
        [
            byte_at(&buses.ports, 0xc03f),
            memory(33 << 33),
            memory(32 << 33),
            memory(0xe000_1000),
        ]
    };
    assert_eq!(answers(), [0xff; 4]);
    ecam.write((3 << 15) + 4, &[3]);
    assert_eq!(answers(), [0, 0xff, 1, 5]);

    ecam.0.remove(address);
    assert_eq!((answers(), get(&ecam, 3 << 15)), ([0xff; 4], u32::MAX));
}

#[test]
fn a_function_behind_a_root_port_is_on_the_bus_that_the_guest_numbers() {
    let (_buses, ecam) = machine();
    let [first, second] = [0, 1].map(|function| PciAddress::on_root_bus(4, function));
    assert!(ecam.0.add(second.downstream(), card()).is_err());
    for port in [first, second] {
        ecam.0.add(port, Arc::new(RootPort::new(None))).unwrap();
    }
    ecam.0.add(second.downstream(), card()).unwrap();
    let multifunction_bridge = 0x81;
    assert_eq!(get(&ecam, (4 << 15) + 0xc) >> 16, multifunction_bridge);

    for bus in [7, 9] {
        assert_eq!(get(&ecam, bus << 20), u32::MAX);
        ecam.write((4 << 15) + (1 << 12) + 0x18, &[0, bus as u8, bus as u8]);
        assert_eq!(get(&ecam, bus << 20), 0x5678_1234);
        assert_eq!(get(&ecam, (bus << 20) + (1 << 15)), u32::MAX);
    }
}

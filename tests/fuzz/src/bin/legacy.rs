//! The registers of the devices that every PC has.
#![no_main]

use std::sync::Arc;

use devices::acpi::*;
use devices::bus::{Bus, BusDevice, Buses};
use devices::irq::{EventNotifier, SharedLine};
use devices::legacy::*;
use devices::pci::{ConfigPorts, PciAddress, PciRoot, RootPort, Windows};
use devices::watchdog::Watchdog;
use husk_rig::{TestPlatform, catalog};

/// Reaches whichever BAR is mapped at the start of a bus.
struct BusAsDevice<'a>(&'a Bus);

impl BusDevice for BusAsDevice<'_> {
    fn read(&self, offset: u64, data: &mut [u8]) {
        self.0.read(offset, data);
    }

    fn write(&self, offset: u64, data: &[u8]) {
        self.0.write(offset, data);
    }
}

libfuzzer_sys::fuzz_target!(|accesses: Vec<(u8, u8, bool, u8, [u8; 8])>| {
    let (events, irq) = (
        Arc::new(TestPlatform::default()),
        EventNotifier::new().unwrap(),
    );
    let (terminal, _) = Terminal::new(None, catalog::file_with(b""), None).unwrap();
    let files = FwCfgState::new(1, 1, vec![("etc/file", vec![1; 5])]);
    let (sci, state) = (
        SharedLine::new(|_| ()).connect(),
        PowerState::new(AcpiModel::Full),
    );
    let power = Arc::new(Power::new(sci, events.clone(), state));

    let (buses, port) = (Buses::default(), PciAddress::on_root_bus(1, 0));
    let (io, memory32, memory64) = (0..0, 0..0x10, 0..0);
    let root = Arc::new(PciRoot::new(
        &buses,
        Windows {
            io,
            memory32,
            memory64,
        },
    ));
    root.add(port, Arc::new(RootPort::new(None))).unwrap();
    let (watchdog, _thread) = Watchdog::new(Some(0), events.clone(), None);
    root.add(PciAddress::on_root_bus(2, 0), Arc::new(watchdog))
        .unwrap();
    let watchdog_bar = BusAsDevice(&buses.memory);
    let hotplug = HotplugController::new(power.clone(), events.clone(), HotplugState::new(4));
    hotplug.request_eject(port.downstream());
    hotplug.set_wanted_cpus(1);

    // Each with the number of its ports.
    let devices: [(&dyn BusDevice, u64); 10] = [
        (&watchdog_bar, 0x10),
        (&Serial::new(irq.clone(), &terminal, None).unwrap(), 8),
        (&I8042::new(irq.clone(), events.clone(), None), 5),
        (&Rtc::new(irq, RtcState::new(1, 0)).unwrap(), 2),
        (&*power, Power::LEN),
        (&hotplug, HotplugController::LEN),
        (
            &ConfigPorts::new(root, events.clone(), Default::default()),
            8,
        ),
        (&PvPanic(events.clone()), 1),
        (&FwCfg::new(files, None), 2),
        (&FirmwareLog::new(events), 1),
    ];
    for (which, offset, is_write, len, mut data) in accesses {
        let (device, ports) = devices[usize::from(which) % devices.len()];
        let (offset, data) = (
            u64::from(offset) % ports,
            &mut data[..=usize::from(len % 8)],
        );
        match is_write {
            true => device.write(offset, data),
            false => device.read(offset, data),
        }
    }
});

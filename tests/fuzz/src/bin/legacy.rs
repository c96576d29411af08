//! The registers of the devices that every PC has.
#![no_main]

use std::sync::Arc;

use devices::bus::BusDevice;
use devices::irq::Bell;
use devices::legacy::*;
use husk_rig::{Surroundings, catalog};

libfuzzer_sys::fuzz_target!(|accesses: Vec<(u8, u8, bool, u8, [u8; 8])>| {
    let (platform, bell) = (Arc::new(Surroundings::default()), Bell::new().unwrap());
    let (terminal, _) = Terminal::new(None, catalog::file_with(b""), None).unwrap();
    let files = FwCfgState::new(1, vec![("etc/file", vec![1; 5])]);
    // Each with the number of its ports.
    let devices: [(&dyn BusDevice, u64); 7] = [
        (&Serial::new(bell.clone(), &terminal, None).unwrap(), 8),
        (&I8042::new(bell.clone(), platform.clone(), None), 5),
        (&Rtc::new(1, None), 2),
        (&Power::new(bell, platform.clone(), None), Power::LEN),
        (&PvPanic(platform.clone()), 1),
        (&FwCfg::new(files), 2),
        (&FirmwareLog::new(platform), 1),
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

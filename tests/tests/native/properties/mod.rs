//! Seeded properties of the devices, driven without a guest.

mod fs;
mod interrupts;
mod net;
mod restore;
mod scsi;
mod vsock;

use std::fs::File;

use husk_rig::Wiring;
use husk_tests::Netns;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_time: 10_000,
        ..ProptestConfig::default()
    }
}

fn wiring() -> impl Strategy<Value = Wiring> {
    prop_oneof![Just(Wiring::Mmio), Just(Wiring::Pci)]
}

fn tap(netns: &Netns, name: &str) -> File {
    netns.enter(|| {
        let tun = File::options().read(true).write(true).open("/dev/net/tun");
        tun.and_then(|tun| devices::attach_tap(&tun, name, false).map(|()| tun))
            .unwrap()
    })
}

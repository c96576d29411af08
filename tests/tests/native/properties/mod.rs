//! Seeded properties of the devices, driven without a guest.

mod restore;
mod vsock;

use husk_rig::Wiring;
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

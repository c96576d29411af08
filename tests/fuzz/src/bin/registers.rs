//! Both transports and the rings, under the simplest device.
#![no_main]

use husk_rig::{Part, Rig, Step, Wiring, catalog};

libfuzzer_sys::fuzz_target!(|input: (Wiring, Vec<Step>)| {
    let (wiring, steps) = input;
    let mut rig = Rig::new(wiring, catalog::rng());
    steps.iter().for_each(|step| rig.apply(step));
    // Whatever went before, a reset brings the device back.
    rig.initialise(u64::MAX);
    rig.offer(0, &[Part::Writable(16)]);
    rig.settle();
    assert_eq!(rig.take(0).map(|bytes| bytes.len()), Some(16));
});

//! virtio-net's queues, on a real tap.
#![no_main]

use arbitrary::Arbitrary;
use husk_fuzz::TAP;
use husk_rig::{Rig, Step, Wiring, catalog};

#[derive(Arbitrary, Debug)]
enum Move {
    Any(Step),
    HostSends(u16),
}

libfuzzer_sys::fuzz_target!(|input: (Wiring, Vec<Move>)| {
    let ((wiring, moves), (tap, socket)) = (input, &*TAP);
    let mut rig = Rig::new(wiring, catalog::net(tap.try_clone().unwrap(), None));
    for next in moves {
        match next {
            Move::Any(step) => rig.apply(&step),
            Move::HostSends(len) => drop(socket.send(&vec![0; len.into()])),
        }
    }
    rig.apply(&Step::Collect);
    // The next input starts with an empty tap.
    while std::io::Read::read(&mut &*tap, &mut [0; 64]).is_ok() {}
});

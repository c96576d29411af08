//! The queues of the balloon, virtio-mem, virtio-pmem and the tablet.
#![no_main]

use arbitrary::Arbitrary;
use husk_rig::{Part, Rig, Step, Wiring, catalog};

#[derive(Arbitrary, Debug)]
enum Kind {
    Balloon,
    Mem,
    Pmem,
    Tablet,
}

#[derive(Arbitrary, Debug)]
enum Move {
    Any(Step),
    Blocks { kind: u8, mib: u8, count: u8 },
}

libfuzzer_sys::fuzz_target!(|input: (Wiring, Kind, Vec<Move>)| {
    let (wiring, kind, moves) = input;
    let recipe = match kind {
        Kind::Balloon => catalog::balloon(),
        Kind::Mem => catalog::mem(),
        Kind::Tablet => catalog::tablet(),
        Kind::Pmem => catalog::pmem(),
    };
    let mut rig = Rig::new(wiring, recipe);
    for next in moves.into_iter().chain([Move::Any(Step::Collect)]) {
        // The pages that a balloon is given may hold its own rings.
        rig.is_honest &= !matches!(kind, Kind::Balloon);
        match next {
            Move::Any(step) => rig.apply(&step),
            Move::Blocks { kind, mib, count } => {
                let fields = [(kind % 5).into(), u64::from(mib) << 20, count.into()];
                let request = fields.map(u64::to_le_bytes);
                let parts = [Part::Readable(request.as_flattened()), Part::Writable(10)];
                rig.offer(0, &parts);
            }
        }
    }
});

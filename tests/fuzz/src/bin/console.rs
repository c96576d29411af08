//! virtio-console's ports and control messages.
#![no_main]

use std::os::unix::net::UnixStream;

use arbitrary::Arbitrary;
use devices::virtio::console::Console;
use husk_fuzz::{HostStep, Streams};
use husk_rig::{Part, Rig, Step, Wiring, catalog};

const CONTROL_TX: usize = 3;

#[derive(Arbitrary, Debug)]
enum Move {
    Any(Step),
    Host(HostStep),
    Attach,
    Control { port: u8, event: u8, value: bool },
    Flood { queue: u8 },
}

libfuzzer_sys::fuzz_target!(init: husk_fuzz::ignore_sigpipe(), |input: (Wiring, Vec<Move>)| {
    let ((wiring, moves), listener) = (input, catalog::listener());
    let mut rig = Rig::new(wiring, catalog::console(listener.try_clone().unwrap()));
    let mut streams = Streams::default();
    for next in moves.into_iter().take(100) {
        match next {
            Move::Any(step) => rig.apply(&step),
            Move::Host(step) => streams.apply(&step, &listener),
            Move::Attach => {
                let (inner, outer) = UnixStream::pair().unwrap();
                let name = catalog::INNER_PORT.into();
                rig.with_device(|console: &mut Console| console.attach(name, inner));
                streams.add(outer);
            }
            Move::Control { port, event, value } => {
                let message = [port % 4, 0, 0, 0, event % 8, 0, value.into(), 0];
                rig.offer(CONTROL_TX, &[Part::Readable(&message)]);
            }
            Move::Flood { queue } => {
                rig.offer(usize::from(queue % 8), &[Part::Readable(&[0; 100_000]); 4]);
            }
        }
    }
    rig.apply(&Step::Collect);
    // Otherwise the device would wait for them to read.
    drop(streams);
});

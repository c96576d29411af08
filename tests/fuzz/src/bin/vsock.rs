//! virtio-vsock's packets, and the lines that host clients send.
#![no_main]

use std::io::Write;

use arbitrary::Arbitrary;
use husk_fuzz::{HostStep, Streams};
use husk_rig::vsock::{Op, Packet, RX, TX};
use husk_rig::{Part, Rig, Step, Wiring, catalog};

#[derive(Arbitrary, Debug)]
enum Move {
    Any(Step),
    Host(HostStep),
    HostDials,
    Receive,
    Send {
        /// Without one, it answers the last packet that came.
        ports: Option<[u8; 2]>,
        op: Op,
        flags: u8,
        credit: [u32; 2],
        len: u16,
        times: u8,
    },
}

libfuzzer_sys::fuzz_target!(init: husk_fuzz::ignore_sigpipe(), |input: (Wiring, Vec<Move>)| {
    let ((wiring, moves), listener) = (input, catalog::listener());
    let (recipe, accepted) = catalog::vsock(listener.try_clone().unwrap());
    let (mut rig, mut streams, mut last) = (Rig::new(wiring, recipe), Streams::default(), [0; 2]);
    for next in moves.into_iter().take(100) {
        accepted.try_iter().for_each(|stream| streams.add(stream));
        match next {
            Move::Any(step) => rig.apply(&step),
            Move::Host(step) => streams.apply(&step, &listener),
            Move::HostDials => {
                streams.apply(&HostStep::Connect, &listener);
                let _ = streams.0.last().unwrap().write_all(b"CONNECT 1\n");
            }
            Move::Receive => {
                rig.offer(RX, &[Part::Writable(4096)]);
                rig.settle();
                while let Some(bytes) = rig.take(RX) {
                    match Packet::decode(&bytes) {
                        Some(packet) => last = [packet.guest_port, packet.host_port],
                        None => assert!(!rig.is_honest, "a malformed packet: {bytes:?}"),
                    }
                }
            }
            Move::Send {
                ports,
                op,
                flags,
                credit: [buffer_len, forwarded],
                len,
                times,
            } => {
                let [guest_port, host_port] =
                    ports.map_or(last, |ports| ports.map(|port| u32::from(port % 4)));
                let packet = Packet {
                    guest_port,
                    host_port,
                    op,
                    flags: flags.into(),
                    buffer_len,
                    forwarded,
                    data: vec![0; len.into()],
                };
                for _ in 0..=times % 16 {
                    while rig.take(TX).is_some() {}
                    rig.offer(TX, &[Part::Readable(&packet.encode())]);
                }
            }
        }
    }
    rig.apply(&Step::Collect);
    // Otherwise the device would wait for them to read.
    drop((streams, accepted));
});

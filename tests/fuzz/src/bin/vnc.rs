//! What a VNC client says, while the screen changes under it.
#![no_main]

use arbitrary::Arbitrary;
use devices::display::{Frame, VncSession};

#[derive(Arbitrary, Debug)]
enum Move {
    Send(Vec<u8>),
    Draw { width: u8, height: u8, color: u32 },
}

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<Move>)| {
    let (skips_handshake, moves) = input;
    let (mut session, mut screen) = (VncSession::default(), Frame::black(65, 3));
    if skips_handshake {
        session.received.extend(b"RFB 003.008\n\x01\x01");
    }
    for next in moves {
        match next {
            Move::Send(bytes) => session.received.extend(bytes),
            Move::Draw {
                width,
                height,
                color,
            } => {
                screen = Frame::black(width.max(1).into(), height.max(1).into());
                screen.pixels[0] = color & 0xff_ffff;
            }
        }
        if session.process(|| screen.clone()).is_err() {
            break;
        }
        session.unsent.clear();
        if session.wants_picture() {
            session.update(&screen);
        }
    }
});

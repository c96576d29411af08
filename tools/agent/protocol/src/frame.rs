//! The frames of a streaming command: a kind byte, a 32-bit big-endian length, the payload.

use std::io::{self, ErrorKind, Read, Write};

use crate::{Exit, TerminalSize};

pub const MAX_PAYLOAD: usize = 64 << 10;

/// How many `Input` frames a host may send to a process ahead of their `InputTaken`. The agent
/// has room for these, so a signal never waits behind input that the process does not read.
pub const INPUT_WINDOW: usize = 8;

const HEADER: usize = 5;

/// One message of a streaming command, after its JSON reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    // To the guest.
    Input(Vec<u8>),
    EndOfInput,
    Resize(TerminalSize),
    Signal(u8),
    // From the guest.
    Output(Vec<u8>),
    ErrorOutput(Vec<u8>),
    InputTaken,
    Exit(Exit),
    Done,
    Failed(String),
}

impl Frame {
    /// Writes the frame with one call, so that it crosses a socket as one piece.
    pub fn write_to(&self, mut writer: impl Write) -> io::Result<()> {
        let (kind, payload): (u8, &[u8]) = match self {
            Self::Input(bytes) => (0, bytes),
            Self::Output(bytes) => (1, bytes),
            Self::ErrorOutput(bytes) => (2, bytes),
            Self::EndOfInput => (3, &[]),
            Self::InputTaken => (4, &[]),
            Self::Resize(size) => (
                5,
                &(u32::from(size.rows) << 16 | u32::from(size.columns)).to_be_bytes(),
            ),
            Self::Signal(number) => (6, &[*number]),
            Self::Exit(Exit::ExitCode(code)) => (7, &code.to_be_bytes()),
            Self::Exit(Exit::Signal(number)) => (8, &number.to_be_bytes()),
            Self::Done => (9, &[]),
            Self::Failed(reason) => (10, reason.as_bytes()),
        };
        if payload.len() > MAX_PAYLOAD {
            return Err(too_long(payload.len()));
        }
        let length = (payload.len() as u32).to_be_bytes();
        writer.write_all(&[&[kind][..], &length, payload].concat())
    }

    /// Reads the next frame. The end of the stream is an error of kind `UnexpectedEof`.
    pub fn read_from(mut reader: impl Read) -> io::Result<Self> {
        let mut header = [0; HEADER];
        reader.read_exact(&mut header)?;
        let [kind, length @ ..] = header;
        let length = u32::from_be_bytes(length) as usize;
        if length > MAX_PAYLOAD {
            return Err(too_long(length));
        }
        let mut payload = vec![0; length];
        reader.read_exact(&mut payload)?;
        Ok(match (kind, payload.as_slice()) {
            (0, _) => Self::Input(payload),
            (1, _) => Self::Output(payload),
            (2, _) => Self::ErrorOutput(payload),
            (3, []) => Self::EndOfInput,
            (4, []) => Self::InputTaken,
            (5, &[a, b, c, d]) => Self::Resize(TerminalSize {
                rows: u16::from_be_bytes([a, b]),
                columns: u16::from_be_bytes([c, d]),
            }),
            (6, &[number]) => Self::Signal(number),
            (7, &[a, b, c, d]) => Self::Exit(Exit::ExitCode(i32::from_be_bytes([a, b, c, d]))),
            (8, &[a, b, c, d]) => Self::Exit(Exit::Signal(i32::from_be_bytes([a, b, c, d]))),
            (9, []) => Self::Done,
            (10, reason) => Self::Failed(String::from_utf8_lossy(reason).into_owned()),
            _ => {
                let message = format!("no frame has kind {kind} and {length} bytes");
                return Err(io::Error::new(ErrorKind::InvalidData, message));
            }
        })
    }
}

/// Reads one frame's worth of bytes, or `None` at the end of the source.
pub fn read_payload(mut source: impl Read) -> io::Result<Option<Vec<u8>>> {
    let mut payload = vec![0; MAX_PAYLOAD];
    loop {
        match source.read(&mut payload) {
            Ok(0) => return Ok(None),
            Ok(count) => {
                payload.truncate(count);
                return Ok(Some(payload));
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

fn too_long(length: usize) -> io::Error {
    let message = format!("a frame of {length} bytes is over the limit of {MAX_PAYLOAD}");
    io::Error::new(ErrorKind::InvalidData, message)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn every_kind_survives_the_wire() {
        let frames = [
            Frame::Input(vec![0xff; MAX_PAYLOAD]),
            Frame::EndOfInput,
            Frame::Resize(TerminalSize {
                rows: 300,
                columns: 80,
            }),
            Frame::Signal(15),
            Frame::Output(b"out".to_vec()),
            Frame::ErrorOutput(b"err".to_vec()),
            Frame::InputTaken,
            Frame::Exit(Exit::ExitCode(3)),
            Frame::Exit(Exit::Signal(9)),
            Frame::Done,
            Frame::Failed("no space".into()),
        ];
        let mut wire = Vec::new();
        frames
            .iter()
            .for_each(|frame| frame.write_to(&mut wire).unwrap());
        let mut reader = wire.as_slice();
        for frame in frames {
            assert_eq!(Frame::read_from(&mut reader).unwrap(), frame);
        }
        assert_eq!(
            Frame::read_from(reader).unwrap_err().kind(),
            ErrorKind::UnexpectedEof
        );
    }

    #[test]
    fn a_peer_cannot_size_an_allocation() {
        let error = Frame::read_from(&[1, 0xff, 0xff, 0xff, 0xff][..]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidData);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn what_parses_is_written_back_alike(kind in 0..10u8, payload in prop::collection::vec(any::<u8>(), 0..6)) {
            let wire = [&[kind, 0, 0, 0, payload.len() as u8][..], &payload].concat();
            if let Ok(frame) = Frame::read_from(wire.as_slice()) {
                let mut again = Vec::new();
                frame.write_to(&mut again).unwrap();
                prop_assert_eq!(again, wire);
            }
        }
    }
}

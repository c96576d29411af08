//! What a VNC client says, after RFC 6143.

use std::io;

use crate::legacy::Key;

pub const RAW: i32 = 0;
pub const ZRLE: i32 = 16;
// A client lists these among its encodings to say that it knows an extension.
pub const DESKTOP_SIZE: i32 = -223;
pub const QEMU_KEY_EVENTS: i32 = -258;

pub fn invalid(problem: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem.to_string())
}

/// How a client wants its pixels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PixelFormat {
    bits: u8,
    depth: u8,
    is_big_endian: bool,
    /// The largest value and the shift of red, green and blue.
    channels: [(u16, u8); 3],
    /// The pixels are indices into a palette, which the server must send.
    pub has_palette: bool,
}

impl PixelFormat {
    /// That of a [`Frame`](crate::display::Frame).
    pub const NATIVE: Self = Self {
        bits: 32,
        depth: 24,
        is_big_endian: false,
        channels: [(255, 16), (255, 8), (255, 0)],
        has_palette: false,
    };

    /// The palette is laid out so that its indices can be made like any other pixel.
    const PALETTE_CHANNELS: [(u16, u8); 3] = [(7, 0), (7, 3), (3, 6)];

    fn parse(bytes: [u8; 16]) -> io::Result<Self> {
        let [bits, depth, is_big_endian, is_true_color, ..] = bytes;
        let channel = |at: usize| {
            let max = u16::from_be_bytes([bytes[4 + 2 * at], bytes[5 + 2 * at]]);
            (max, bytes[10 + at])
        };
        let has_palette = is_true_color == 0;
        let channels = match has_palette {
            true => Self::PALETTE_CHANNELS,
            false => [0, 1, 2].map(channel),
        };
        if !matches!(bits, 8 | 16 | 32) || channels.iter().any(|(_, shift)| *shift >= bits) {
            return Err(invalid("its pixel format is impossible"));
        }
        Ok(Self {
            bits,
            depth,
            is_big_endian: is_big_endian != 0,
            channels,
            has_palette,
        })
    }

    pub fn to_bytes(self) -> [u8; 16] {
        let mut bytes = [0; 16];
        bytes[..4].copy_from_slice(&[self.bits, self.depth, self.is_big_endian.into(), 1]);
        for (at, (max, shift)) in self.channels.into_iter().enumerate() {
            bytes[4 + 2 * at..][..2].copy_from_slice(&max.to_be_bytes());
            bytes[10 + at] = shift;
        }
        bytes
    }

    /// Red, green and blue of each of the palette's 256 colors.
    pub fn palette() -> impl Iterator<Item = u16> {
        (0..=255).flat_map(|index: u16| {
            Self::PALETTE_CHANNELS.map(|(max, shift)| (index >> shift & max) * (u16::MAX / max))
        })
    }

    /// Appends a pixel of a frame. ZRLE wants it `compact`: without a byte that no color uses.
    pub fn append(&self, rgb: u32, compact: bool, out: &mut Vec<u8>) {
        let value = self.value(rgb);
        let (mut low, mut high) = (0, usize::from(self.bits / 8));
        if compact && self.bits == 32 && self.depth <= 24 && !self.has_palette {
            match self.value(0xff_ffff).to_le_bytes() {
                [.., 0] => high = 3,
                [0, ..] => low = 1,
                _ => {}
            }
        }
        let bytes = &value.to_le_bytes()[low..high];
        match self.is_big_endian {
            true => out.extend(bytes.iter().rev()),
            false => out.extend(bytes),
        }
    }

    fn value(&self, rgb: u32) -> u32 {
        let levels = [rgb >> 16, rgb >> 8, rgb].map(|level| level & 0xff);
        let place = |(level, (max, shift)): (u32, (u16, u8))| {
            ((level * u32::from(max) + 127) / 255) << shift
        };
        let channels = levels.into_iter().zip(self.channels).map(place);
        channels.fold(0, |value, channel| value | channel)
    }
}

/// A message from a client that has finished the handshake.
#[derive(Debug, PartialEq)]
pub enum Message {
    SetPixelFormat(PixelFormat),
    SetEncodings(Vec<i32>),
    /// The area that it names is ignored, since clients show the whole screen.
    RequestUpdate {
        is_incremental: bool,
    },
    Key {
        is_down: bool,
        keysym: u32,
        key: Option<Key>,
    },
    Pointer {
        buttons: u8,
        x: u16,
        y: u16,
    },
    /// This many bytes of the client's clipboard follow.
    Clipboard(u32),
}

impl Message {
    /// The first message of `input` and its length, once all of it has come.
    pub fn parse(input: &[u8]) -> io::Result<Option<(Self, usize)>> {
        let len = match *input {
            [0, ..] => 20,
            [2, _, high, low, ..] => 4 + 4 * usize::from(u16::from_be_bytes([high, low])),
            [3, ..] => 10,
            [4 | 6, ..] => 8,
            [5, ..] => 6,
            [255, 0, ..] => 12,
            [] | [2, ..] | [255] => return Ok(None),
            [kind, ..] => return Err(invalid(format_args!("its message {kind} is unknown"))),
        };
        let Some(bytes) = input.get(..len) else {
            return Ok(None);
        };
        let short = |at: usize| u16::from_be_bytes([bytes[at], bytes[at + 1]]);
        let long = |at: usize| u32::from(short(at)) << 16 | u32::from(short(at + 2));
        let message = match bytes[0] {
            0 => Self::SetPixelFormat(PixelFormat::parse(bytes[4..].as_chunks().0[0])?),
            2 => Self::SetEncodings((4..len).step_by(4).map(|at| long(at) as i32).collect()),
            3 => Self::RequestUpdate {
                is_incremental: bytes[1] != 0,
            },
            4 => Self::Key {
                is_down: bytes[1] != 0,
                keysym: long(4),
                key: None,
            },
            5 => Self::Pointer {
                buttons: bytes[1],
                x: short(2),
                y: short(4),
            },
            6 => Self::Clipboard(long(4)),
            _ => Self::Key {
                is_down: short(2) != 0,
                keysym: long(4),
                key: long(8).try_into().ok().filter(|code| *code != 0).map(Key),
            },
        };
        Ok(Some((message, len)))
    }
}

//! The conversation with one VNC client, as bytes in and bytes out.

use std::io;

use super::protocol::*;
use super::zrle::{TILE, Zrle};
use crate::display::frame::{Frame, Rectangle};
use crate::display::keymap::HeldKeys;
use crate::legacy::Key;
use crate::virtio::tablet::PointerState;

/// Whoever can open the socket may use the screen, so there is no password.
const NO_AUTHENTICATION: u8 = 1;
const FRAMEBUFFER_UPDATE: u8 = 0;
const SET_PALETTE: u8 = 1;
const DESKTOP_NAME: &[u8] = b"Husk";

/// What the user of a client has done.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Input {
    Key(Key, bool),
    Pointer(PointerState),
}

/// What the client is to send next.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Version,
    Security { wants_result: bool },
    Init,
    Messages,
}

/// The server's side of one connection.
pub struct VncSession {
    phase: Phase,
    /// What has come and is not yet understood.
    pub received: Vec<u8>,
    pub unsent: Vec<u8>,
    /// How much of a clipboard is still to come. The guest has nowhere to take it.
    to_skip: usize,
    format: PixelFormat,
    encodings: Vec<i32>,
    zrle: Option<Zrle>,
    /// What the client shows, unless it has asked for everything again.
    shown: Option<Frame>,
    /// The size that the client believes the screen to have.
    size: (u16, u16),
    has_asked: bool,
    held_keys: HeldKeys,
}

impl Default for VncSession {
    fn default() -> Self {
        Self {
            phase: Phase::Version,
            received: Vec::new(),
            unsent: b"RFB 003.008\n".into(),
            to_skip: 0,
            format: PixelFormat::NATIVE,
            encodings: Vec::new(),
            zrle: None,
            shown: None,
            size: (1, 1),
            has_asked: false,
            held_keys: HeldKeys::default(),
        }
    }
}

impl VncSession {
    /// Acts on all that has been received, and gives what is meant for the guest.
    pub fn process(&mut self, screen: impl Fn() -> Frame) -> io::Result<Vec<Input>> {
        let (received, mut inputs) = (std::mem::take(&mut self.received), Vec::new());
        let mut rest = received.as_slice();
        loop {
            let len = match self.phase {
                _ if self.to_skip > 0 => {
                    let len = self.to_skip.min(rest.len());
                    self.to_skip -= len;
                    len
                }
                Phase::Messages => Message::parse(rest)?.map_or(0, |(message, len)| {
                    self.act_on(message, &mut inputs);
                    len
                }),
                _ => self.shake_hands(rest, &screen)?,
            };
            if len == 0 {
                self.received = rest.into();
                return Ok(inputs);
            }
            rest = &rest[len..];
        }
    }

    /// Returns how many bytes it has used.
    fn shake_hands(&mut self, input: &[u8], screen: impl Fn() -> Frame) -> io::Result<usize> {
        match (self.phase, input) {
            (Phase::Version, _) if let Some(version) = input.get(..12) => {
                self.phase = match version.strip_prefix(b"RFB 003.") {
                    None => return Err(invalid("it does not speak RFB")),
                    Some(minor @ (b"007\n" | b"008\n")) => {
                        self.unsent.extend([1, NO_AUTHENTICATION]);
                        let wants_result = minor == b"008\n";
                        Phase::Security { wants_result }
                    }
                    // Any other version counts as 3.3, in which the server chooses.
                    Some(_) => {
                        self.unsent.extend([0, 0, 0, NO_AUTHENTICATION]);
                        Phase::Init
                    }
                };
                return Ok(version.len());
            }
            (Phase::Security { wants_result }, [NO_AUTHENTICATION, ..]) => {
                self.unsent
                    .extend(&[0; 4][..if wants_result { 4 } else { 0 }]);
                self.phase = Phase::Init;
            }
            (Phase::Security { .. }, [_, ..]) => return Err(invalid("it insists on a password")),
            // Its one byte says whether others may stay connected. They always may.
            (Phase::Init, [_, ..]) => {
                self.size = screen().size();
                self.send_shorts([self.size.0, self.size.1]);
                self.unsent.extend(self.format.to_bytes());
                self.send_shorts([0, DESKTOP_NAME.len() as u16]);
                self.unsent.extend(DESKTOP_NAME);
                self.phase = Phase::Messages;
            }
            _ => return Ok(0),
        }
        Ok(1)
    }

    fn act_on(&mut self, message: Message, inputs: &mut Vec<Input>) {
        match message {
            Message::SetPixelFormat(format) => {
                // A client forgets its palette whenever it sends this.
                if format.has_palette {
                    self.unsent.extend([SET_PALETTE, 0]);
                    self.send_shorts([0, 256].into_iter().chain(PixelFormat::palette()));
                }
                (self.format, self.shown) = (format, None);
            }
            Message::SetEncodings(encodings) => {
                if encodings.contains(&QEMU_KEY_EVENTS) && !self.knows(QEMU_KEY_EVENTS) {
                    self.announce(QEMU_KEY_EVENTS);
                }
                self.encodings = encodings;
            }
            Message::RequestUpdate { is_incremental } => {
                self.shown.take_if(|_| !is_incremental);
                self.has_asked = true;
            }
            Message::Key {
                is_down,
                keysym,
                key,
            } => {
                let keys = match key {
                    Some(key) => vec![self.held_keys.key(key, is_down)],
                    None => self.held_keys.keysym(keysym, is_down),
                };
                inputs.extend(keys.into_iter().map(|(key, down)| Input::Key(key, down)));
            }
            Message::Pointer { buttons, x, y } => {
                let position = [(x, self.size.0), (y, self.size.1)].map(|(at, len)| {
                    let last = u32::from(len - 1).max(1);
                    (u32::from(at).min(last) * PointerState::MAX / last) as u16
                });
                inputs.push(Input::Pointer(PointerState { position, buttons }));
            }
            Message::Clipboard(len) => self.to_skip = len as usize,
        }
    }

    /// A slow client gets fewer pictures, so that nothing piles up for it.
    pub fn wants_picture(&self) -> bool {
        self.has_asked && self.unsent.is_empty()
    }

    /// Answers the client's request, unless it shows `frame` already. Returns whether it did.
    pub fn update(&mut self, frame: &Frame) -> bool {
        if frame.size() != self.size && self.knows(DESKTOP_SIZE) {
            (self.size, self.shown, self.has_asked) = (frame.size(), None, false);
            self.announce(DESKTOP_SIZE);
            return true;
        }
        if self.shown.as_ref() == Some(frame) {
            return false;
        }
        let frame = frame.fitted(self.size.0, self.size.1);
        let differs = |tile: &Rectangle| {
            (self.shown.as_ref()).is_none_or(|shown| shown.rows(*tile).ne(frame.rows(*tile)))
        };
        let tiles = Vec::from_iter(frame.tiles(TILE).filter(differs));
        if tiles.is_empty() {
            return false;
        }

        let is_ours = |encoding: &&i32| matches!(**encoding, RAW | ZRLE);
        let encoding = *self.encodings.iter().find(is_ours).unwrap_or(&RAW);
        self.begin_update(tiles.len() as u16);
        for tile in tiles {
            self.begin_rectangle(tile, encoding);
            let (format, out) = (&self.format, &mut self.unsent);
            if encoding == ZRLE {
                let zrle = self.zrle.get_or_insert_with(Zrle::new);
                zrle.append(&frame, tile, format, out);
            } else {
                let pixels = frame.rows(tile).flatten();
                pixels.for_each(|pixel| format.append(*pixel, false, out));
            }
        }
        (self.shown, self.has_asked) = (Some(frame), false);
        true
    }

    /// Lets go of the keys that the client still held.
    pub fn close(self) -> impl Iterator<Item = Input> {
        (self.held_keys.release_all()).map(|(key, down)| Input::Key(key, down))
    }

    fn knows(&self, encoding: i32) -> bool {
        self.encodings.contains(&encoding)
    }

    /// An extension speaks through an update whose one rectangle has no pixels.
    fn announce(&mut self, extension: i32) {
        let (width, height) = self.size;
        self.begin_update(1);
        let screen = Rectangle {
            x: 0,
            y: 0,
            width,
            height,
        };
        self.begin_rectangle(screen, extension);
    }

    fn begin_update(&mut self, rectangles: u16) {
        self.unsent.extend([FRAMEBUFFER_UPDATE, 0]);
        self.send_shorts([rectangles]);
    }

    fn begin_rectangle(&mut self, area: Rectangle, encoding: i32) {
        self.send_shorts([area.x, area.y, area.width, area.height]);
        self.unsent.extend(encoding.to_be_bytes());
    }

    fn send_shorts(&mut self, values: impl IntoIterator<Item = u16>) {
        (self.unsent).extend(values.into_iter().flat_map(u16::to_be_bytes));
    }
}

#[test]
fn a_client_gets_the_palette_each_time_that_it_chooses_one() {
    let mut session = VncSession::default();
    let mut exchange = |bytes: &[u8]| {
        session.received.extend(bytes);
        session.process(|| Frame::black(1, 1)).unwrap();
        std::mem::take(&mut session.unsent)
    };
    exchange(b"RFB 003.003\n\x01");
    let set_eight_bit_palette = [&[0, 0, 0, 0, 8, 8][..], &[0; 14]].concat();
    for _ in 0..2 {
        let answer = exchange(&set_eight_bit_palette);
        assert_eq!(answer[..6], [SET_PALETTE, 0, 0, 0, 1, 0]);
        assert_eq!(answer.len(), 6 + 256 * 6);
    }
}

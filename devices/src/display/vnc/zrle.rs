//! ZRLE, the compressed encoding that every VNC client knows.

use miniz_oxide::deflate::core::{
    CompressorOxide, TDEFLFlush, compress_to_output, create_comp_flags_from_zip_params,
};

use super::protocol::PixelFormat;
use crate::display::frame::{Frame, Rectangle};

/// The side of the squares that ZRLE works in.
pub const TILE: u16 = 64;

const RAW_TILE: u8 = 0;
const SOLID_TILE: u8 = 1;

/// One client's zlib stream, which goes on from rectangle to rectangle.
pub struct Zrle(Box<CompressorOxide>);

impl Zrle {
    pub fn new() -> Self {
        let (quickest, window_bits, default_strategy) = (1, 15, 0);
        let flags = create_comp_flags_from_zip_params(quickest, window_bits, default_strategy);
        Self(Box::new(CompressorOxide::new(flags)))
    }

    /// Appends an area of at most one tile. Its palettes and runs are left out, since zlib finds
    /// nearly as much by itself.
    pub fn append(
        &mut self,
        frame: &Frame,
        tile: Rectangle,
        format: &PixelFormat,
        out: &mut Vec<u8>,
    ) {
        let mut pixels = Vec::from_iter(frame.rows(tile).flatten().copied());
        let mut plain = vec![RAW_TILE];
        if pixels.iter().all(|pixel| *pixel == pixels[0]) {
            pixels.truncate(1);
            plain = vec![SOLID_TILE];
        }
        for pixel in pixels {
            format.append(pixel, true, &mut plain);
        }
        let mut packed = Vec::new();
        compress_to_output(&mut self.0, &plain, TDEFLFlush::Sync, |bytes| {
            packed.extend_from_slice(bytes);
            true
        });
        out.extend((packed.len() as u32).to_be_bytes());
        out.extend(packed);
    }
}

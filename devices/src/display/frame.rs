//! One picture of the screen.

/// A picture, row by row. Each pixel is `0x00RRGGBB`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Frame {
    pub width: u16,
    pub height: u16,
    pub pixels: Vec<u32>,
}

/// A part of a [`Frame`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Rectangle {
    pub x: u16,
    pub y: u16,
    pub width: u16,
    pub height: u16,
}

impl Frame {
    pub fn black(width: u16, height: u16) -> Self {
        Self {
            width,
            height,
            pixels: vec![0; usize::from(width) * usize::from(height)],
        }
    }

    /// What is shown while the guest has not turned the screen on.
    pub(super) fn switched_off() -> Self {
        Self::black(640, 480)
    }

    /// Three bytes for each pixel: red, green and blue.
    pub fn to_rgb(&self) -> Vec<u8> {
        let rgb = |pixel: &u32| [(pixel >> 16) as u8, (pixel >> 8) as u8, *pixel as u8];
        self.pixels.iter().flat_map(rgb).collect()
    }

    pub(super) fn size(&self) -> (u16, u16) {
        (self.width, self.height)
    }

    /// The pixels of `area`, which must lie inside the frame.
    pub(super) fn rows(&self, area: Rectangle) -> impl Iterator<Item = &[u32]> {
        (self.pixels.chunks_exact(self.width.into()))
            .skip(area.y.into())
            .take(area.height.into())
            .map(move |row| &row[area.x.into()..][..area.width.into()])
    }

    /// The frame in squares, row by row. Those at its edges are smaller.
    pub(super) fn tiles(&self, side: u16) -> impl Iterator<Item = Rectangle> + use<> {
        let (width, height) = self.size();
        (0..height).step_by(side.into()).flat_map(move |y| {
            (0..width).step_by(side.into()).map(move |x| Rectangle {
                x,
                y,
                width: side.min(width - x),
                height: side.min(height - y),
            })
        })
    }

    /// The frame cut or padded to another size.
    pub(super) fn fitted(&self, width: u16, height: u16) -> Self {
        let mut fitted = Self::black(width, height);
        let targets = fitted.pixels.chunks_exact_mut(width.into());
        for (target, source) in targets.zip(self.pixels.chunks_exact(self.width.into())) {
            let len = target.len().min(source.len());
            target[..len].copy_from_slice(&source[..len]);
        }
        fitted
    }
}

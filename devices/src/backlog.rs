//! Bytes that wait for a slow reader.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};

use crate::Buffers;

/// A queue of bytes that the host has not read yet.
pub struct Backlog {
    bytes: VecDeque<u8>,
    /// The capacity that it keeps when it is empty.
    kept: usize,
}

impl Default for Backlog {
    /// A burst should not cost memory for good.
    fn default() -> Self {
        Self::keeping(4096)
    }
}

impl Backlog {
    /// For one that fills and empties so often that its memory is not worth giving back.
    pub fn keeping(kept: usize) -> Self {
        let bytes = VecDeque::new();
        Self { bytes, kept }
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
    }

    pub fn push_buffers(&mut self, buffers: &Buffers<'_>) {
        let mut piece = [0; 4096];
        for offset in (0..buffers.len()).step_by(piece.len()) {
            let len = buffers.read(offset, &mut piece);
            self.push(&piece[..len]);
        }
    }

    /// Adds `bytes`, and drops the oldest of what does not fit in `limit`.
    pub fn push_lossy(&mut self, bytes: &[u8], limit: usize) {
        let bytes = &bytes[bytes.len().saturating_sub(limit)..];
        self.bytes
            .drain(..(self.bytes.len() + bytes.len()).saturating_sub(limit));
        self.push(bytes);
    }

    pub fn take(&mut self, most: usize) -> Vec<u8> {
        self.bytes.drain(..most.min(self.bytes.len())).collect()
    }

    /// Writes until nothing is left or `write` would block.
    pub fn flush(&mut self, mut write: impl FnMut(&[u8]) -> io::Result<usize>) -> io::Result<()> {
        while !self.bytes.is_empty() {
            match write(self.bytes.as_slices().0) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => drop(self.bytes.drain(..written)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(error) => return Err(error),
            }
        }
        self.bytes.shrink_to(self.kept);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_bytes_are_kept() {
        let mut backlog = Backlog::default();
        backlog.push_lossy(b"abc", 4);
        backlog.push_lossy(b"de", 4);
        assert_eq!(backlog.take(9), b"bcde");
        backlog.push_lossy(b"0123456789", 4);
        assert_eq!(backlog.take(9), b"6789");
    }
}

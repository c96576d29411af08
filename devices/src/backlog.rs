//! Bytes that wait for a slow reader.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};

#[derive(Default)]
pub struct Backlog(VecDeque<u8>);

impl Backlog {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
    }

    /// Adds `bytes`, and drops the oldest of what does not fit in `limit`.
    pub fn push_lossy(&mut self, bytes: &[u8], limit: usize) {
        let bytes = &bytes[bytes.len().saturating_sub(limit)..];
        self.0
            .drain(..(self.0.len() + bytes.len()).saturating_sub(limit));
        self.push(bytes);
    }

    pub fn take(&mut self, most: usize) -> Vec<u8> {
        self.0.drain(..most.min(self.0.len())).collect()
    }

    /// Writes until nothing is left or `write` would block.
    pub fn flush(&mut self, mut write: impl FnMut(&[u8]) -> io::Result<usize>) -> io::Result<()> {
        while !self.0.is_empty() {
            match write(self.0.as_slices().0) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => drop(self.0.drain(..written)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(error) => return Err(error),
            }
        }
        // A burst should not cost memory for good.
        self.0.shrink_to(4096);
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

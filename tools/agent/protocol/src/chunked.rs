//! HTTP's chunked coding, in which files of unknown size cross the API in both directions.

use std::io::{self, BufRead, ErrorKind, Read, Write};

const MAX_LINE: u64 = 256;

/// Writes one chunk. An empty one ends the body.
pub fn write(mut writer: impl Write, bytes: &[u8]) -> io::Result<()> {
    writer.write_all(&[format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat())
}

/// Reads a chunked body. One that is cut short is an error, never a shorter body.
pub struct Reader<R> {
    source: R,
    /// Of the current chunk, or `None` once the last has been read.
    left: Option<u64>,
}

impl<R: BufRead> Reader<R> {
    pub fn new(source: R) -> Self {
        Self {
            source,
            left: Some(0),
        }
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.source.by_ref().take(MAX_LINE).read_line(&mut line)?;
        if line.ends_with('\n') {
            Ok(line)
        } else {
            Err(cut_short())
        }
    }

    fn next_size(&mut self) -> io::Result<u64> {
        let mut line = self.line()?;
        // The end of the previous chunk.
        if line.trim().is_empty() {
            line = self.line()?;
        }
        let digits = line.split(';').next().unwrap_or_default().trim();
        u64::from_str_radix(digits, 16)
            .map_err(|_| io::Error::new(ErrorKind::InvalidData, "a chunk has no size"))
    }
}

impl<R: BufRead> Read for Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == Some(0) {
            self.left = Some(self.next_size()?).filter(|&size| size > 0);
            while self.left.is_none() && !self.line()?.trim().is_empty() {}
        }
        let Some(left) = &mut self.left else {
            return Ok(0);
        };
        let count = self.source.by_ref().take(*left).read(buffer)?;
        *left -= count as u64;
        if count == 0 && !buffer.is_empty() {
            Err(cut_short())
        } else {
            Ok(count)
        }
    }
}

fn cut_short() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the transfer was cut short")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_is_whole_or_an_error() {
        let mut wire = Vec::new();
        for chunk in ["hello\r\n", "0\r\n\r\n", ""] {
            write(&mut wire, chunk.as_bytes()).unwrap();
        }
        assert_eq!(
            io::read_to_string(Reader::new(&wire[..])).unwrap(),
            "hello\r\n0\r\n\r\n"
        );
        for length in 0..wire.len() {
            assert!(
                io::read_to_string(Reader::new(&wire[..length])).is_err(),
                "{length}"
            );
        }
    }
}

//! One client's connection: requests in, replies out.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use protocol::SENTINEL;
use protocol::frame::Frame;
use serde::Serialize;
use serde_json::{Value, json};

use crate::error::Error;

/// Room for 48 MiB of base64, the most that the stock agent reads from a file at once.
const MAX_REQUEST: usize = 65 << 20;

/// A connection from the host.
pub struct Connection {
    pub reader: BufReader<File>,
    pub writer: SharedWriter,
    /// The `id` of the request being served, which its reply repeats.
    pub request_id: Option<Value>,
}

/// The sending side, which the threads of a streaming command share.
#[derive(Clone)]
pub struct SharedWriter(Arc<Mutex<File>>);

impl SharedWriter {
    pub fn send(&self, frame: Frame) -> io::Result<()> {
        frame.write_to(&*self.0.lock().unwrap())
    }

    pub fn write_all(&self, bytes: &[u8]) -> io::Result<()> {
        self.0.lock().unwrap().write_all(bytes)
    }
}

impl Connection {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        let writer = SharedWriter(Arc::new(Mutex::new(socket.try_clone()?.into())));
        Ok(Self {
            reader: BufReader::new(socket.into()),
            writer,
            request_id: None,
        })
    }

    pub fn reply(&self, outcome: Result<impl Serialize, Error>) -> io::Result<()> {
        let mut reply = match outcome {
            Ok(value) => json!({ "return": value }),
            Err(Error(failure)) => json!({ "error": failure }),
        };
        if let Some(id) = &self.request_id {
            reply["id"] = id.clone();
        }
        self.writer.write_all(format!("{reply}\n").as_bytes())
    }

    /// Reads the text of one request. Clients need not end it with a newline.
    pub fn read_request(&mut self) -> io::Result<Vec<u8>> {
        let mut scanner = JsonScanner::default();
        loop {
            let bytes = self.reader.fill_buf()?;
            if bytes.is_empty() {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            let end = bytes.iter().position(|&byte| scanner.completes(byte));
            let used = end.map_or(bytes.len(), |last| last + 1);
            self.reader.consume(used);
            if end.is_some() {
                return Ok(scanner.text);
            }
            if scanner.text.len() > MAX_REQUEST {
                let error = Error::new(format!("the request is over {MAX_REQUEST} bytes"));
                self.reply(Err::<(), _>(error))?;
                return Err(ErrorKind::InvalidData.into());
            }
        }
    }

    /// A streaming command's request must end with a newline, which is no part of the stream.
    pub fn skip_newline(&mut self) -> io::Result<()> {
        self.reader.by_ref().take(16).skip_until(b'\n').map(drop)
    }
}

/// Finds where a JSON object ends, without parsing it.
#[derive(Default)]
struct JsonScanner {
    text: Vec<u8>,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl JsonScanner {
    fn completes(&mut self, byte: u8) -> bool {
        if byte == SENTINEL {
            *self = Self::default();
            return false;
        }
        if self.text.is_empty() && byte.is_ascii_whitespace() {
            return false;
        }
        self.text.push(byte);
        match byte {
            _ if self.escaped => self.escaped = false,
            b'\\' if self.in_string => self.escaped = true,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => {}
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' if self.depth > 1 => self.depth -= 1,
            b'}' | b']' => return true,
            // Text that is no object ends with its line, and the parser says what is wrong.
            b'\n' => return self.depth == 0,
            _ => {}
        }
        false
    }
}

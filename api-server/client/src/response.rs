//! Reads an answer.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::unix::net::UnixStream;

use protocol::chunked;
use serde::de::DeserializeOwned;

use crate::error::{ApiError, Error, Result};

const MAX_HEAD_LEN: u64 = 16 << 10;
const MAX_HEADERS: usize = 32;

/// An answer whose status and headers have been read, but not its body.
pub struct Response {
    status: u16,
    headers: Vec<(String, String)>,
    connection: BufReader<UnixStream>,
}

impl Response {
    pub(crate) fn read(socket: UnixStream) -> Result<Self> {
        let mut connection = BufReader::new(socket);
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            let room = MAX_HEAD_LEN - head.len() as u64;
            match connection.by_ref().take(room).read_until(b'\n', &mut head) {
                Ok(1..) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(Error::TimedOut),
                _ => return Err(Error::Disconnected),
            }
        }
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Response::new(&mut headers);
        parsed.parse(&head).map_err(Error::bad_response)?;
        let to_owned = |header: &httparse::Header| {
            let value = String::from_utf8_lossy(header.value);
            (header.name.into(), value.into())
        };
        Ok(Self {
            status: parsed.code.unwrap_or_default(),
            headers: parsed.headers.iter().map(to_owned).collect(),
            connection,
        })
    }

    pub fn status(&self) -> u16 {
        self.status
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.headers.iter();
        let (_, value) = headers.find(|(found, _)| found.eq_ignore_ascii_case(name))?;
        Some(value)
    }

    /// Turns an error status into [`Error::Api`].
    pub fn error_for_status(self) -> Result<Self> {
        let status = self.status;
        if status < 300 {
            return Ok(self);
        }
        Err(Error::Api(self.json().unwrap_or_else(|_| ApiError {
            fault_message: format!("the VMM answered {status}"),
            kind: None,
        })))
    }

    /// The body, as it arrives. Reading a chunked one that is cut short is an error.
    pub fn body(self) -> Box<dyn Read + Send> {
        if self.header("Transfer-Encoding").is_some() {
            return Box::new(chunked::Reader::new(self.connection));
        }
        let len = self
            .header("Content-Length")
            .and_then(|len| len.parse().ok());
        Box::new(self.connection.take(len.unwrap_or(0)))
    }

    pub fn text(self) -> Result<String> {
        io::read_to_string(self.body()).map_err(Error::bad_response)
    }

    pub fn json<T: DeserializeOwned>(self) -> Result<T> {
        serde_json::from_str(&self.text()?).map_err(Error::bad_response)
    }

    /// The connection, with whatever has been read past the headers still in its buffer.
    pub fn into_connection(self) -> BufReader<UnixStream> {
        self.connection
    }

    pub(crate) fn socket(&self) -> &UnixStream {
        self.connection.get_ref()
    }
}

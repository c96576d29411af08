//! A client for the VMM's API, which shares no code with the server.

use std::io::{BufRead, BufReader, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Value, json};

use crate::{Stream, patience};

/// The API on one socket. Each request has a connection of its own.
#[derive(Clone)]
pub struct Api {
    pub socket: PathBuf,
}

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub body: String,
}

impl Response {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("expected JSON in {self:?}"))
    }

    /// The `fault_message` of a response that must have status 400.
    #[track_caller]
    pub fn fault(&self) -> String {
        assert_eq!(self.status, 400, "{}", self.body);
        self.json()["fault_message"]
            .as_str()
            .expect("a fault_message")
            .into()
    }
}

impl Api {
    #[track_caller]
    pub fn connect(&self) -> UnixStream {
        let stream = UnixStream::connect(&self.socket).expect("the API socket accepts");
        stream.set_read_timeout(Some(patience())).unwrap();
        stream
    }

    /// Any request, whatever comes of it. A `body` of `Value::Null` sends none.
    #[track_caller]
    pub fn request(&self, method: &str, path: &str, body: Value) -> Response {
        self.exchange(method, path, body, &[])
    }

    /// A `GET` that must give JSON with status 200.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.expect(200, "GET", path, Value::Null).json()
    }

    /// A `PUT` that must give status 204.
    #[track_caller]
    pub fn put(&self, path: &str, body: Value) {
        self.expect(204, "PUT", path, body);
    }

    /// A `PATCH` that must give status 204.
    #[track_caller]
    pub fn patch(&self, path: &str, body: Value) {
        self.expect(204, "PATCH", path, body);
    }

    #[track_caller]
    pub fn action(&self, action: &str) {
        self.put("/actions", json!({"action_type": action}));
    }

    /// Lends descriptors that stand in for `name`.
    #[track_caller]
    pub fn lend(&self, name: &str, descriptors: &[BorrowedFd]) {
        let response = self.exchange("PUT", "/descriptors", json!({"name": name}), descriptors);
        assert_eq!(response.status, 204, "lending {name}: {}", response.body);
    }

    /// The raw response to `GET /events`, once its header has come.
    #[track_caller]
    pub fn events(&self) -> Stream {
        let mut stream = self.connect();
        stream
            .write_all(b"GET /events HTTP/1.1\r\nHost: husk\r\n\r\n")
            .unwrap();
        stream.set_read_timeout(None).unwrap();
        let mut events = Stream::new(stream);
        events.expect("\r\n\r\n");
        events
    }

    #[track_caller]
    fn expect(&self, status: u16, method: &str, path: &str, body: Value) -> Response {
        let response = self.request(method, path, body);
        assert_eq!(
            response.status, status,
            "{method} {path}: {}",
            response.body
        );
        response
    }

    #[track_caller]
    fn exchange(
        &self,
        method: &str,
        path: &str,
        body: Value,
        descriptors: &[BorrowedFd],
    ) -> Response {
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let request = format!(
            "{method} {path} HTTP/1.1\r\nHost: husk\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let mut stream = self.connect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(64))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(
            descriptors.is_empty() || control.push(SendAncillaryMessage::ScmRights(descriptors))
        );
        let sent = sendmsg(
            &stream,
            &[IoSlice::new(request.as_bytes())],
            &mut control,
            SendFlags::NOSIGNAL,
        )
        .unwrap();
        // The server may refuse a long request before it has all been sent.
        let _ = stream.write_all(&request.as_bytes()[sent..]);

        let mut reader = BufReader::new(stream);
        let lines = (&mut reader)
            .lines()
            .map(|line| line.unwrap_or_else(|error| panic!("{method} {path}: {error}")));
        let header: Vec<_> = lines
            .take_while(|line| !line.is_empty())
            .map(|line| line.to_lowercase())
            .collect();
        let status = header
            .first()
            .and_then(|line| line.split(' ').nth(1)?.parse().ok());
        let len = header
            .iter()
            .find_map(|line| line.strip_prefix("content-length:")?.trim().parse().ok());
        let body = std::io::read_to_string(reader.take(len.unwrap_or(0))).unwrap();
        Response {
            status: status.unwrap_or_else(|| panic!("{method} {path} got no response")),
            body,
        }
    }
}

//! The VMM's API as tests use it: bodies are plain JSON, and an unexpected answer panics.

use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use client::Client;
use serde_json::{Value, json};

use crate::{Stream, wait_timeout};

/// The API on one socket. Each request has a connection of its own.
#[derive(Clone)]
pub struct Api {
    pub socket: PathBuf,
}

/// An answer, read to its end.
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
    /// A bare connection, for tests that send what no client would.
    #[track_caller]
    pub fn connect(&self) -> UnixStream {
        let stream = UnixStream::connect(&self.socket).expect("the API socket accepts");
        stream.set_read_timeout(Some(wait_timeout())).unwrap();
        stream
    }

    /// Any request, whatever comes of it. A `body` of `Value::Null` sends none.
    #[track_caller]
    pub fn request(&self, method: &str, path: &str, body: Value) -> Response {
        let client = Client::new(&self.socket).with_timeout(wait_timeout());
        let exchange = || {
            let response = match body {
                Value::Null => client.request(method, path).send()?,
                body => client.request(method, path).json(&body)?.send()?,
            };
            client::Result::Ok(Response {
                status: response.status(),
                body: response.text()?,
            })
        };
        exchange().unwrap_or_else(|error| panic!("{method} {path}: {error:?}"))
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
        let client = Client::new(&self.socket).with_timeout(wait_timeout());
        client.lend(name, descriptors).expect(name);
    }

    /// The lines of `GET /events`.
    #[track_caller]
    pub fn events(&self) -> Stream {
        let response = Client::new(&self.socket).request("GET", "/events").call();
        Stream::new(response.unwrap().body())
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
}

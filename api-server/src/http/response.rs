//! Answers.

use std::fmt::Display;

use serde::Serialize;

pub type Outcome = Result<Response, Refusal>;

pub struct Response {
    status: u16,
    content_type: &'static str,
    body: Vec<u8>,
}

impl Response {
    /// No content. It is also what a route returns after it has taken the connection over.
    pub const DONE: Self = Self {
        status: 204,
        content_type: "",
        body: Vec::new(),
    };

    pub fn json(value: &impl Serialize) -> Self {
        Self::new(
            "application/json",
            serde_json::to_vec(value).expect("API types have string keys"),
        )
    }

    pub fn new(content_type: &'static str, body: Vec<u8>) -> Self {
        Self {
            status: 200,
            content_type,
            body,
        }
    }

    pub fn with_status(self, status: u16) -> Self {
        Self { status, ..self }
    }

    pub fn encode(&self, keep_alive: bool) -> Vec<u8> {
        let Self {
            status,
            content_type,
            body,
        } = self;
        let reason = match status {
            200 => "OK",
            204 => "No Content",
            400 => "Bad Request",
            413 => "Payload Too Large",
            503 => "Service Unavailable",
            _ => "",
        };
        let connection = if keep_alive { "keep-alive" } else { "close" };
        let mut head =
            format!("HTTP/1.1 {status} {reason}\r\nServer: Husk\r\nConnection: {connection}\r\n");
        if *status != 204 {
            head += &format!(
                "Content-Type: {content_type}\r\nContent-Length: {}\r\n",
                body.len()
            );
        }
        [head.as_bytes(), b"\r\n", body].concat()
    }
}

/// Any error becomes one, with status 400 as in Firecracker.
pub struct Refusal {
    pub status: u16,
    pub message: String,
}

impl Refusal {
    pub fn new(status: u16, message: impl Display) -> Self {
        Self {
            status,
            message: message.to_string(),
        }
    }
}

impl<E: std::error::Error> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self::new(400, error)
    }
}

impl From<Refusal> for Response {
    fn from(Refusal { status, message }: Refusal) -> Self {
        Self::json(&spec::Fault {
            fault_message: message,
        })
        .with_status(status)
    }
}

//! Responses, and the errors that become responses.

use std::fmt::Display;

use serde::Serialize;
use spec::ErrorKind;

/// What a route returns.
pub type RouteResult = Result<Response, HttpError>;

/// A response whose whole body is in memory.
pub struct Response {
    status: u16,
    content_type: &'static str,
    body: Vec<u8>,
}

impl Response {
    /// A route also returns this after it has hijacked the connection.
    pub const NO_CONTENT: Self = Self {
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
            409 => "Conflict",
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

/// A failed request. Any error converts to one, with status 400 as in Firecracker.
pub struct HttpError {
    pub status: u16,
    pub kind: ErrorKind,
    pub message: String,
}

impl HttpError {
    /// Status 503 means that the server is busy, and any other that the request is invalid.
    pub fn new(status: u16, message: impl Display) -> Self {
        Self {
            status,
            kind: match status {
                503 => ErrorKind::Busy,
                _ => ErrorKind::Invalid,
            },
            message: message.to_string(),
        }
    }

    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }
}

impl<E: std::error::Error + 'static> From<E> for HttpError {
    fn from(error: E) -> Self {
        Self::new(400, &error).with_kind(vmm::kind_of(&error))
    }
}

impl From<HttpError> for Response {
    fn from(error: HttpError) -> Self {
        Self::json(&spec::ErrorResponse {
            fault_message: error.message,
            kind: error.kind,
        })
        .with_status(error.status)
    }
}

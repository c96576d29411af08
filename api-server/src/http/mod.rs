//! As much of HTTP/1.1 as the API needs, on a Unix socket that can carry descriptors.

mod request;
mod response;
mod server;

pub use request::Request;
pub use response::{Outcome, Refusal, Response};
pub use server::Server;

/// Answers requests. Each connection has a thread, so it may block.
pub trait Service: Send + Sync + 'static {
    fn respond(self: &std::sync::Arc<Self>, request: &mut Request<'_>) -> Outcome;
}

//! A blocking client of the VMM's REST API, for Husk's tools, tests and benchmark.
//!
//! [`Client`] has a method for each common call. [`Client::request`] builds any other.
//!
//! It is written here, and not taken from a crate, because a request must be able to carry file
//! descriptors over a Unix socket.

mod agent;
mod client;
mod error;
mod hold;
mod request;
mod response;

pub use agent::{AGENT_TIMEOUT, agent_route};
pub use client::Client;
pub use error::{ApiError, Error, Result};
pub use hold::Hold;
pub use request::{PendingResponse, Request};
pub use response::Response;

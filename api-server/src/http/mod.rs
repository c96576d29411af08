//! As much of HTTP/1.1 as the API needs, on a Unix socket that can carry descriptors.

mod request;
mod response;
mod server;
mod table;

pub use request::Request;
pub use response::{HttpError, Response, RouteResult};
pub use server::{Server, Service};

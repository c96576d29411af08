//! The metadata service: a JSON document that the guest reads over HTTP at a link-local address.

mod service;
mod stack;
mod store;

pub use stack::Stack;
pub use store::{Store, StoreError};

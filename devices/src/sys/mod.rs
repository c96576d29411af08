//! All of this crate's `unsafe`, behind safe interfaces.
#![allow(unsafe_code)]

mod buffers;
mod calls;
mod uring;

pub use buffers::Buffers;
pub use calls::*;
pub use uring::{Direction, Ring};

//! What a VM is made of, and what it reports.
//!
//! These are the bodies of the REST API and the config file. Fields that Firecracker has mean
//! what they mean there. Husk's own fields are left out of the JSON while they hold their default.

mod cpu;
mod device;
mod drive;
mod json;
mod machine;
mod request;
mod status;
mod validate;
mod vm;

pub use cpu::*;
pub use device::*;
pub use drive::*;
pub use json::{ParseError, parse, parse_config};
pub use machine::*;
pub use request::*;
pub use status::*;
pub use validate::{Invalid, limits, validate_id};
pub use vm::*;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

//! What a VM is made of, and what it reports.
//!
//! These are the bodies of the REST API and the config file. Fields that Firecracker has mean
//! what they mean there. Husk's own fields are left out of the JSON while they hold their default.

mod cpu;
mod cpu_template;
mod device;
mod drive;
mod job;
mod json;
mod lenient;
mod machine;
mod migration;
mod request;
mod status;
mod validate;
mod vm;

pub use cpu::*;
pub use cpu_template::{CPU_MODELS, STATIC_CPU_TEMPLATES};
pub use device::*;
pub use drive::*;
pub use job::*;
pub use json::{ParseError, parse, parse_config, parse_config_file};
pub use machine::*;
pub use migration::*;
pub use request::*;
pub use status::*;
pub use validate::{Invalid, limits, validate_id};
pub use vm::*;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

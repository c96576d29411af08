//! The commands other than `run`.

pub mod console;
pub mod control;
pub mod copy;
pub mod doctor;
pub mod exec;
pub mod forward;
pub mod probe;
pub mod render;
pub mod report;

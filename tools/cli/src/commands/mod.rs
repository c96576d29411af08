//! The subcommands. Each has its arguments, and turns them into calls of the libraries.

pub mod background;
pub mod console;
pub mod control;
pub mod copy;
pub mod doctor;
pub mod exec;
pub mod forward;
pub mod freeze;
pub mod hotplug;
pub mod images;
pub mod migrate;
pub mod probe;
pub mod render;
pub mod report;
pub mod run;
pub mod screen;
pub mod snapshot;

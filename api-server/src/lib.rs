//! The parts of `husk-vmm` that read what others send: its HTTP server, and its client of the guest
//! agent. They are a library for the sake of the fuzz targets, and no part of Husk's interface.

pub mod agent;
pub mod http;

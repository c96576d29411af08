//! The VM's counters, for Prometheus and as Firecracker's JSON lines.

mod fields;
mod json;
mod prometheus;

pub use json::JsonLines;
pub use prometheus::prometheus;

/// The kinds of vCPU exit, in the order in which they are counted.
const EXITS: [&str; 4] = ["io_in", "io_out", "mmio_read", "mmio_write"];

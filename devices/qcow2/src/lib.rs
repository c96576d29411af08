//! The header of a qcow2 image, and what can be done with the header alone.
//!
//! The tools use it to make and measure images. The VMM's driver, which reads and writes the
//! clusters, is in `husk-devices`.

mod edit;
mod header;

pub use edit::{CLUSTER, L1_OFFSET, REFCOUNT_BLOCK_OFFSET, REFCOUNT_TABLE_OFFSET, create};
pub use header::{
    Header, MAGIC, MAX_L1_LEN, MAX_REFCOUNT_TABLE_LEN, autoclear, corrupt, incompatible, l1_len,
};

//! Packs and unpacks the tar archives that carry files to and from a guest.
//!
//! `husk cp` and `husk-agent` both use it, one at each end. An archive keeps permissions,
//! modification times and symbolic links. It does not keep owners or set-id bits.

mod file;
mod pack;
#[cfg(test)]
mod tests;
mod unpack;

pub use file::{PendingFile, copy, open_file};
pub use pack::{base_name, pack};
pub use unpack::{Attributes, Unpacker};

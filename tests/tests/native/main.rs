//! Tests that run on any KVM.

mod devices;
mod machine;

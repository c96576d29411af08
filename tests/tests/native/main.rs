//! Tests that run on any KVM.

mod consent;
mod devices;
mod jailer;
mod machine;
mod pod;
mod pod_network;
mod stand_in;

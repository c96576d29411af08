//! Tests that run on any KVM.

mod clones;
mod consent;
mod devices;
mod jailer;
mod kvm;
mod lifecycle;
mod machine;
mod pod;
mod pod_network;
mod run_disks;
mod stand_in;

//! Tests that run on any KVM.

mod api;
mod clones;
mod consent;
mod devices;
mod failing_host;
mod firecracker;
mod hostile;
mod jailer;
mod kvm;
mod leaks;
mod lifecycle;
mod limits;
mod machine;
mod openapi;
mod pod;
mod pod_network;
mod properties;
mod run_disks;
mod snapshots;
mod stand_in;
mod storage;
mod sys;

//! Tests with real Linux guests, which need hardware KVM or the nested host.

mod agent;
mod boot;
mod cgroup;
mod container;
mod devices;
mod pod_network;
mod run;

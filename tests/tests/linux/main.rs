//! Tests with real Linux guests, which need hardware KVM or the nested host.

mod agent;
mod boot;
mod cgroup;
mod container;
mod cpu_config;
mod devices;
mod fctools;
mod firmware;
mod memory;
mod metadata;
mod pod_network;
mod run;
mod snapshots;

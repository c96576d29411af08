//! Tests that take minutes: `tools/dev test --all`.

mod cloud_image;
mod cluster;
mod controller;
mod intel;
mod kubevirt_api;

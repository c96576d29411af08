//! `husk-controller` with a real API server, under `tools/dev cluster --nodes 0`. The tests play
//! the kubelet. Each starts the cluster's one controller, so they run one at a time.

mod admission;
mod eviction;
mod guests;
mod kubelet;
mod lifecycle;
mod resilience;
mod runtime;

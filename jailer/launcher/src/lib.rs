//! The pod's side of a launch.
//!
//! [`launch`] asks `husk-jailer` to start a VMM beside the calling process, which needs no
//! privilege for that. It also serves the guest's DHCP, if the guest was given the pod's network.

mod binding;
mod dns;
mod guest;
mod launch;
mod process;
pub mod protocol;
mod responder;

pub use binding::{Binding, NetworkRequest, Port, Protocol};
pub use dns::Dns;
pub use guest::{GuestInterface, IpRoute, Mac, Neighbour, Router};
pub use ipnet::{IpNet, Ipv4Net};
pub use launch::{Error, LaunchMethod, VmmDescriptors, in_pod, launch};
pub use process::VmmProcess;
pub use protocol::{Confinement, LaunchOptions};
pub use responder::Responder;

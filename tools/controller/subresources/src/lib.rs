//! The requests of `subresources.kubevirt.io`: who calls, what for, and with which options.
//!
//! This is all that the controller parses for that API. It has no client and no runtime, so it is
//! quick to fuzz.

mod caller;
mod options;
mod route;

pub use caller::{Caller, FrontProxy};
pub use options::Options;
pub use route::{Action, Call, GROUP, Protocol, Resource, Route, RouteError, subresource_names};

//! A small blocking netlink client.
//!
//! [`Socket`] and [`Message`] carry any netlink family. [`Routing`] is the typed view of links,
//! addresses, routes and neighbours.

mod message;
mod routing;
mod socket;

pub use message::{Attributes, Message};
pub use routing::{Address, Link, LinkChange, Neighbour, Route, Routing};
pub use socket::Socket;

//! A small blocking netlink client.
//!
//! [`Rtnetlink`] reads and changes links, addresses, routes and neighbours, with the message types
//! of `netlink-packet-route`. [`Socket`] and [`Message`] carry any family, such as nftables.

mod address;
mod link;
mod message;
mod neighbour;
mod route;
mod rtnetlink;
mod socket;

pub use address::Address;
pub use link::{Link, LinkChange};
pub use message::{Message, find_attribute};
pub use neighbour::Neighbour;
pub use netlink_packet_core::Emitable;
pub use netlink_packet_route::tc;
pub use route::Route;
pub use rtnetlink::Rtnetlink;
pub use socket::Socket;

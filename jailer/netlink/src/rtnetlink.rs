//! The connection to the kernel's routing subsystem.

use std::io;
use std::net::IpAddr;

use libc::{NLM_F_ACK, NLM_F_DUMP};
use netlink_packet_core::{DecodeError, Emitable};
use netlink_packet_route::AddressFamily;

use crate::message::Message;
use crate::socket::Socket;

/// An rtnetlink socket. It acts on the network namespace in which it was opened.
#[derive(Debug)]
pub struct Rtnetlink(Socket);

impl Rtnetlink {
    pub fn open() -> io::Result<Self> {
        Socket::route().map(Self)
    }

    /// Sends a request of the type `RTM_*` with the flags `NLM_F_*`, and waits for its outcome.
    pub fn execute(&mut self, kind: u16, flags: i32, request: &impl Emitable) -> io::Result<()> {
        self.0
            .request(Message::with_payload(kind, NLM_F_ACK | flags, request))
            .map(drop)
    }

    /// Lists objects, and keeps those for which `parse` gives a value.
    pub fn dump<T>(
        &mut self,
        kind: u16,
        filter: &impl Emitable,
        parse: impl Fn(&[u8]) -> Result<Option<T>, DecodeError>,
    ) -> io::Result<Vec<T>> {
        let replies = self
            .0
            .request(Message::with_payload(kind, NLM_F_DUMP, filter))?;
        let parsed = replies.iter().filter_map(|reply| parse(reply).transpose());
        parsed
            .collect::<Result<_, _>>()
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error.to_string()))
    }
}

pub(crate) fn family_of(address: IpAddr) -> AddressFamily {
    match address {
        IpAddr::V4(_) => AddressFamily::Inet,
        IpAddr::V6(_) => AddressFamily::Inet6,
    }
}

//! Sends requests and collects their replies.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::message::{HEADER_LEN, Message, u32_at};

/// The kernel never puts more than this in one datagram of a dump.
const DATAGRAM_LEN: usize = 32 * 1024;

/// A netlink socket. It stays in the network namespace in which it was opened.
#[derive(Debug)]
pub struct Socket {
    fd: OwnedFd,
    sequence: u32,
}

impl Socket {
    /// Opens a socket for links, addresses, routes and traffic control.
    pub fn route() -> io::Result<Self> {
        Self::open(None)
    }

    /// Opens a socket for nftables.
    pub fn netfilter() -> io::Result<Self> {
        Self::open(Some(net::netlink::NETFILTER))
    }

    fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        let fd = net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            protocol,
        )?;
        Ok(Self { fd, sequence: 0 })
    }

    /// Sends a request that has `NLM_F_ACK` or `NLM_F_DUMP`, and returns each reply's payload.
    pub fn request(&mut self, message: Message) -> io::Result<Vec<Vec<u8>>> {
        self.batch([message])
    }

    /// Sends requests in one datagram, and reads up to the first acknowledgement or error.
    ///
    /// Only the last request that is to be answered may have `NLM_F_ACK`.
    pub fn batch(
        &mut self,
        messages: impl IntoIterator<Item = Message>,
    ) -> io::Result<Vec<Vec<u8>>> {
        self.sequence += 1;
        let request: Vec<u8> = messages
            .into_iter()
            .flat_map(|message| message.finish(self.sequence))
            .collect();
        if request.len() > DATAGRAM_LEN {
            // Without the privilege the send below reports the failure.
            let _ = net::sockopt::set_socket_send_buffer_size_force(&self.fd, request.len());
        }
        retry_on_intr(|| net::send(&self.fd, &request, SendFlags::empty()))?;

        let mut replies = Vec::new();
        let mut buffer = vec![0; DATAGRAM_LEN];
        loop {
            let (len, _) =
                retry_on_intr(|| net::recv(&self.fd, &mut buffer[..], RecvFlags::empty()))?;
            let mut rest = &buffer[..len];
            while let Some(len) = u32_at(rest, 0) {
                let payload = rest
                    .get(HEADER_LEN..len as usize)
                    .ok_or(io::ErrorKind::InvalidData)?;
                let kind = i32::from(u16::from_ne_bytes([rest[4], rest[5]]));
                // A batch that failed earlier may have left further errors behind.
                if u32_at(rest, 8) == Some(self.sequence) {
                    if kind == libc::NLMSG_ERROR || kind == libc::NLMSG_DONE {
                        return match u32_at(payload, 0).unwrap_or(0) as i32 {
                            0 => Ok(replies),
                            errno => Err(io::Error::from_raw_os_error(-errno)),
                        };
                    }
                    replies.push(payload.to_vec());
                }
                rest = rest
                    .get((len as usize).next_multiple_of(4)..)
                    .unwrap_or_default();
            }
        }
    }
}

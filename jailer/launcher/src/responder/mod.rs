//! Answers a guest's DHCP, DHCPv6, router and neighbour solicitations, and ARP.
//!
//! The jailer diverts those frames, and no others, from the guest's tap to a second tap, and sends
//! what is written to that one back to the guest. So the responder needs no privilege, sees no
//! other machine, and works whether the VMM or vhost-net moves the guest's traffic.

mod dhcp4;
mod dhcp6;
mod discovery;
mod frames;
mod names;
#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use etherparse::{LinkSlice, NetSlice, SlicedPacket, TransportSlice};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use self::frames::{DHCP_SERVER_PORT, DHCPV6_SERVER_PORT, udp6_frame};
use crate::{Dns, GuestInterface};

const ADVERTISEMENT_INTERVAL: Duration = Duration::from_secs(600);

/// The DHCP server of one guest, which also answers its neighbour discovery and ARP.
#[derive(Debug)]
pub struct Responder {
    links: Vec<(GuestInterface, OwnedFd)>,
    dns: Dns,
}

impl Responder {
    /// `taps` has one tap for each interface that has addresses.
    pub fn new(
        interfaces: &[GuestInterface],
        taps: impl IntoIterator<Item = OwnedFd>,
        dns: Dns,
    ) -> Self {
        let served = interfaces
            .iter()
            .filter(|interface| !interface.addresses.is_empty());
        Self {
            links: served.cloned().zip(taps).collect(),
            dns,
        }
    }

    /// Whether there is nothing to serve.
    pub fn is_idle(&self) -> bool {
        self.links.is_empty()
    }

    /// Serves until `stop` is readable. The thread gets a seccomp filter, and is fit for nothing else
    /// afterwards.
    pub fn serve(mut self, stop: BorrowedFd) -> io::Result<()> {
        seccomp::confine_thread(&[])?;
        let mut frame = vec![0; 9216];
        let mut next_advertisement = Instant::now() + ADVERTISEMENT_INTERVAL;
        loop {
            let mut waits: Vec<_> = self
                .links
                .iter()
                .map(|(_, tap)| PollFd::new(tap, PollFlags::IN))
                .collect();
            waits.push(PollFd::new(&stop, PollFlags::IN));
            let timeout =
                Timespec::try_from(next_advertisement.saturating_duration_since(Instant::now()))
                    .ok();
            match poll(&mut waits, timeout.as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            if waits.last().is_some_and(|stop| !stop.revents().is_empty()) {
                return Ok(());
            }
            let advertise = Instant::now() >= next_advertisement;
            if advertise {
                next_advertisement = Instant::now() + ADVERTISEMENT_INTERVAL;
            }
            self.links.retain(|(interface, tap)| {
                let mut replies = match rustix::io::read(tap, &mut frame[..]) {
                    Ok(len) => Self::answer(interface, &self.dns, &frame[..len]),
                    Err(Errno::AGAIN | Errno::INTR) => Vec::new(),
                    // The tap was deleted.
                    Err(_) => return false,
                };
                if advertise {
                    replies.extend(discovery::advertise(interface, &self.dns));
                }
                for reply in replies {
                    // A lost reply is a lost packet: the guest asks again.
                    let _ = rustix::io::write(tap, &reply);
                }
                true
            });
        }
    }

    /// The Ethernet frames that answer one from the guest.
    pub fn answer(interface: &GuestInterface, dns: &Dns, frame: &[u8]) -> Vec<Vec<u8>> {
        let Ok(SlicedPacket {
            link: Some(LinkSlice::Ethernet2(ethernet)),
            net: Some(net),
            transport,
            ..
        }) = SlicedPacket::from_ethernet(frame)
        else {
            return Vec::new();
        };
        let guest = ethernet.source();
        let reply = match (net, transport) {
            (NetSlice::Arp(arp), _) => discovery::answer_arp(interface, guest, &arp),
            (NetSlice::Ipv4(_), Some(TransportSlice::Udp(udp)))
                if udp.destination_port() == DHCP_SERVER_PORT =>
            {
                dhcp4::answer(interface, dns, guest, udp.payload())
            }
            (NetSlice::Ipv6(ip), Some(TransportSlice::Udp(udp)))
                if udp.destination_port() == DHCPV6_SERVER_PORT =>
            {
                dhcp6::answer(interface, dns, udp.payload())
                    .and_then(|reply| udp6_frame(guest, ip.header().source_addr(), &reply))
            }
            (NetSlice::Ipv6(ip), Some(TransportSlice::Icmpv6(icmp))) => match icmp.type_u8() {
                discovery::ROUTER_SOLICITATION => return discovery::advertise(interface, dns),
                discovery::NEIGHBOUR_SOLICITATION => discovery::answer_solicitation(
                    interface,
                    guest,
                    ip.header().source_addr(),
                    icmp.payload(),
                ),
                _ => None,
            },
            _ => None,
        };
        reply.into_iter().collect()
    }
}

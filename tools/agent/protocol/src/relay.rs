//! Joins two sockets.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send, shutdown};

/// Copies bytes both ways between two stream sockets until neither has more to deliver.
///
/// A half-close is passed on. Once one side has gone, what it sent is still delivered, but the
/// relay does not wait for the other side to finish too.
pub fn relay(first: impl AsFd, second: impl AsFd) -> io::Result<()> {
    let sockets = [first.as_fd(), second.as_fd()];
    // Each is read from the socket of the same index.
    let mut flows = [Flow::new(), Flow::new()];
    while flows.iter().any(|flow| flow.open) {
        let sides = [0, 1].map(|side| {
            let (from, to) = (&flows[side], &flows[1 - side]);
            let mut events = PollFlags::empty();
            events.set(PollFlags::IN, from.open && from.pending.is_empty());
            events.set(PollFlags::OUT, to.open && !to.pending.is_empty());
            // `poll` reports a hang-up on every call, so a side that has hung up is left out.
            (to.open || !events.is_empty()).then_some((side, events))
        });
        let watched = || sides.iter().flatten();
        let mut fds: Vec<_> = watched()
            .map(|&(side, events)| PollFd::new(&sockets[side], events))
            .collect();
        match poll(&mut fds, None) {
            Err(Errno::INTR) => continue,
            result => result?,
        };
        for (&(side, _), fd) in watched().zip(&fds) {
            if fd.revents().intersects(PollFlags::HUP | PollFlags::ERR) {
                flows[1 - side].open = false;
            }
        }
        flows[0].advance(sockets[0], sockets[1]);
        flows[1].advance(sockets[1], sockets[0]);
    }
    Ok(())
}

/// One direction of a relay, with the bytes that were read and are not yet written.
struct Flow {
    buffer: Vec<u8>,
    pending: Range<usize>,
    open: bool,
}

impl Flow {
    fn new() -> Self {
        Self {
            buffer: vec![0; 64 << 10],
            pending: 0..0,
            open: true,
        }
    }

    fn advance(&mut self, from: BorrowedFd, to: BorrowedFd) {
        if self.open && self.pending.is_empty() {
            match recv(from, &mut self.buffer[..], RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                Ok((0, _)) | Err(_) => {
                    self.open = false;
                    // This fails only if the other side has gone already.
                    let _ = shutdown(to, Shutdown::Write);
                }
                Ok((count, _)) => self.pending = 0..count,
            }
        }
        if self.open && !self.pending.is_empty() {
            let bytes = &self.buffer[self.pending.clone()];
            match send(to, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(count) => self.pending.start += count,
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(_) => self.open = false,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;
    use std::thread::{self, JoinHandle};

    use super::*;

    fn relayed_pair() -> (UnixStream, UnixStream, JoinHandle<io::Result<()>>) {
        let (client, near) = UnixStream::pair().unwrap();
        let (far, server) = UnixStream::pair().unwrap();
        (client, server, thread::spawn(move || relay(near, far)))
    }

    #[test]
    fn an_answer_can_follow_a_half_close() {
        let (mut client, mut server, relay) = relayed_pair();
        let echo = thread::spawn(move || {
            let mut question = Vec::new();
            server.read_to_end(&mut question).unwrap();
            server.write_all(&question).unwrap();
        });
        let question: Vec<u8> = (0..3_000_000u32).map(|index| (index % 251) as u8).collect();
        client.write_all(&question).unwrap();
        client.shutdown(std::net::Shutdown::Write).unwrap();
        let mut answer = Vec::new();
        client.read_to_end(&mut answer).unwrap();
        assert!(answer == question);
        echo.join().unwrap();
        relay.join().unwrap().unwrap();
    }

    #[test]
    fn a_silent_side_does_not_hold_the_relay_when_the_other_has_gone() {
        let (mut client, mut server, relay) = relayed_pair();
        client.write_all(b"last words").unwrap();
        drop(client);
        relay.join().unwrap().unwrap();
        let mut received = String::new();
        server.read_to_string(&mut received).unwrap();
        assert_eq!(received, "last words");
    }
}

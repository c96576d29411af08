//! One stream between a guest socket and a host socket, with credit in both directions.

use std::io::{ErrorKind, Write};
use std::net::Shutdown;
use std::num::Wrapping;
use std::ops::Range;
use std::os::unix::net::UnixStream;

use event_manager::EventSet;

use super::packet::*;
use crate::Buffers;
use crate::backlog::Backlog;

/// Linux drops a packet that carries more.
const MAX_PAYLOAD: usize = 64 << 10;

/// How far a connection has come in its life.
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// The guest is to be told that the host wants a connection.
    Requesting,
    AwaitingResponse,
    /// The guest is to be told that its request is granted.
    Responding,
    Open,
    /// The guest is to be told that the connection is over.
    Resetting,
    /// The guest is done with it. It lasts until the host has all that the guest sent.
    Draining,
}

/// A guest's socket, joined to a Unix socket on the host.
pub struct Connection {
    pub stream: UnixStream,
    pub ports: PortPair,
    pub phase: Phase,
    /// From the guest, for the host.
    pub backlog: Backlog,
    /// The most that it may hold.
    pub window: u32,
    forwarded: Wrapping<u32>,
    /// The value of `forwarded` that the guest knows.
    announced: Wrapping<u32>,
    credit_requested: bool,
    sent: Wrapping<u32>,
    guest_buffer_len: u32,
    guest_forwarded: Wrapping<u32>,
    readable: bool,
    /// From the host, for the guest: a buffer, and the part of it that is still to go.
    ahead: Option<(Vec<u8>, Range<usize>)>,
    /// Shutdown flags of each side, and those of the host that the guest has been told.
    guest_shut: u32,
    host_shut: u32,
    told_shut: u32,
}

impl Connection {
    pub fn new(stream: UnixStream, ports: PortPair, phase: Phase, window: u32) -> Self {
        // The kernel doubles it. What fits there needs no copy into the backlog.
        let _ = rustix::net::sockopt::set_socket_send_buffer_size(&stream, window as usize);
        Self {
            stream,
            ports,
            phase,
            backlog: Backlog::keeping(window as usize),
            window,
            forwarded: Wrapping(0),
            announced: Wrapping(0),
            credit_requested: false,
            sent: Wrapping(0),
            guest_buffer_len: 0,
            guest_forwarded: Wrapping(0),
            readable: true,
            ahead: None,
            guest_shut: 0,
            host_shut: 0,
            told_shut: 0,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.phase == Phase::Draining && self.backlog.is_empty()
    }

    pub fn host_event(&mut self, events: EventSet) {
        self.readable |=
            events.intersects(EventSet::IN | EventSet::READ_HANG_UP | EventSet::HANG_UP);
        if events.intersects(EventSet::HANG_UP | EventSet::ERROR) {
            self.host_shut |= NO_RECEIVE;
            // Without this, a guest that never answers would keep the slot.
            if matches!(self.phase, Phase::Requesting | Phase::AwaitingResponse) {
                self.phase = Phase::Resetting;
            }
        }
        self.flush();
    }

    pub fn guest_packet(&mut self, header: &Header, payload: &Buffers<'_>) {
        self.guest_buffer_len = header.buffer_len;
        self.guest_forwarded = Wrapping(header.forwarded);
        match (self.phase, header.op) {
            (_, RESET) => self.phase = Phase::Draining,
            (Phase::Responding, REQUEST) | (Phase::Resetting | Phase::Draining, _) => {}
            (Phase::AwaitingResponse, RESPONSE) => {
                // A fresh socket has room for one line.
                let greeted = self
                    .stream
                    .write_all(format!("OK {}\n", self.ports.host).as_bytes());
                self.phase = if greeted.is_ok() {
                    Phase::Open
                } else {
                    Phase::Resetting
                };
            }
            (Phase::Open, DATA) if self.guest_shut & NO_SEND == 0 => self.forward(payload),
            (Phase::Open, CREDIT_UPDATE) => {}
            (Phase::Open, CREDIT_REQUEST) => self.credit_requested = true,
            (Phase::Open, SHUTDOWN) => {
                self.guest_shut |= header.flags & CLOSED;
                if self.guest_shut == CLOSED {
                    self.phase = Phase::Resetting;
                }
                if self.guest_shut & NO_RECEIVE != 0 {
                    let _ = self.stream.shutdown(Shutdown::Read);
                }
                self.flush();
            }
            _ => self.phase = Phase::Resetting,
        }
    }

    fn forward(&mut self, payload: &Buffers<'_>) {
        if self.backlog.len() + payload.len() > self.window as usize {
            log::warn!("the guest sent past its vsock credit, so the connection is reset");
            self.phase = Phase::Resetting;
            return;
        }
        let mut written = 0;
        if self.backlog.is_empty() {
            // An error comes up again in `flush`.
            written = payload.write_to(&self.stream, None).unwrap_or(0);
            self.forwarded += written as u32;
        }
        if written < payload.len() {
            // A socket that was full before says so when it has room again.
            let was_full = !self.backlog.is_empty();
            self.backlog
                .push_buffers(&payload.slice(written..payload.len()));
            if !was_full {
                self.flush();
            }
        }
    }

    fn flush(&mut self) {
        let waiting = self.backlog.len();
        if self
            .backlog
            .flush(|bytes| self.stream.write(bytes))
            .is_err()
        {
            self.backlog = Backlog::default();
            self.host_shut |= NO_RECEIVE;
        }
        self.forwarded += (waiting - self.backlog.len()) as u32;
        if self.backlog.is_empty() && self.guest_shut & NO_SEND != 0 {
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }

    fn credit(&self) -> usize {
        self.guest_buffer_len
            .saturating_sub((self.sent - self.guest_forwarded).0) as usize
    }

    fn has_data(&self) -> bool {
        let open = self.host_shut & NO_SEND == 0 && self.guest_shut & NO_RECEIVE == 0;
        open && self.readable && self.credit() > 0
    }

    fn owes_credit(&self) -> bool {
        // Linux sends no further ahead than its own buffer is long, however much it is offered.
        let usable = self.window.min(self.guest_buffer_len);
        self.credit_requested || (self.forwarded - self.announced).0 > usable / 4
    }

    /// Whether `next_packet` may have something.
    pub fn wants_buffer(&self) -> bool {
        match self.phase {
            Phase::Requesting | Phase::Responding | Phase::Resetting => true,
            Phase::AwaitingResponse | Phase::Draining => false,
            Phase::Open => {
                self.has_data() || self.host_shut != self.told_shut || self.owes_credit()
            }
        }
    }

    /// Puts the next packet's data in `payload`, and returns its header, without addresses.
    pub fn next_packet(&mut self, payload: &Buffers<'_>) -> Option<Header> {
        let mut len = 0;
        let (op, phase) = match self.phase {
            Phase::Requesting => (REQUEST, Phase::AwaitingResponse),
            Phase::Responding => (RESPONSE, Phase::Open),
            Phase::Resetting => (RESET, Phase::Draining),
            Phase::AwaitingResponse | Phase::Draining => return None,
            Phase::Open => {
                len = self.read(payload);
                let op = match len {
                    1.. => DATA,
                    0 if self.host_shut != self.told_shut => SHUTDOWN,
                    0 if self.owes_credit() => CREDIT_UPDATE,
                    0 => return None,
                };
                (op, Phase::Open)
            }
        };
        let flags = if op == SHUTDOWN { self.host_shut } else { 0 };
        self.told_shut |= flags;
        (self.phase, self.announced, self.credit_requested) = (phase, self.forwarded, false);
        Some(Header {
            op,
            len,
            flags,
            buffer_len: self.window,
            forwarded: self.forwarded.0,
            ..Header::default()
        })
    }

    fn read(&mut self, payload: &Buffers<'_>) -> u32 {
        if !self.has_data() {
            return 0;
        }
        let payload = payload.slice(0..self.credit().min(MAX_PAYLOAD));
        let len = match &mut self.ahead {
            Some((bytes, unsent)) if unsent.start < unsent.end => {
                let len = payload.write(0, &bytes[unsent.clone()]);
                unsent.start += len;
                len
            }
            _ => self.read_stream(&payload),
        };
        self.sent += len as u32;
        len as u32
    }

    /// Linux offers 4 KiB at a time, so a busy stream is read further ahead in the same call.
    fn read_stream(&mut self, payload: &Buffers<'_>) -> usize {
        let spare = Buffers::from(self.ahead.as_mut().map_or(&mut [][..], |(bytes, _)| bytes));
        let mut both = payload.slice(0..payload.len());
        both.extend(&spare);
        let read = both.fill_from(&self.stream, None, 0);
        drop(both);
        drop(spare);
        match read {
            Ok(len) if len >= payload.len() => {
                let room = self.window as usize / 4;
                self.ahead.get_or_insert_with(|| (vec![0; room], 0..0)).1 = 0..len - payload.len();
                return payload.len();
            }
            Ok(len @ 1..) => return len,
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
            Ok(0) | Err(_) => self.host_shut |= NO_SEND,
        }
        0
    }
}

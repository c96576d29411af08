//! Accepts connections, and sees to it that slow or idle clients cannot lock others out.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use vmm::lock;

use super::request::Connection;
use super::{Refusal, Response, Service};

/// One more pushes out the connection that has kept the server waiting the longest.
const MAX_CONNECTIONS: usize = 128;
/// Event streams and agent sessions, which are never pushed out.
const MAX_STREAMS: usize = 96;
/// For a client that does not read its answer.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    /// For the client.
    Waiting,
    Working,
    Streaming,
}

struct Client {
    stream: Arc<UnixStream>,
    phase: Phase,
    since: Instant,
}

pub struct Server {
    max_body_len: usize,
    clients: Mutex<BTreeMap<u64, Client>>,
    changed: Condvar,
}

/// A connection's place on the server.
pub(super) struct Ticket {
    server: Arc<Server>,
    number: u64,
    stream: Arc<UnixStream>,
}

impl Ticket {
    pub fn stream(&self) -> &UnixStream {
        &self.stream
    }

    pub fn max_body_len(&self) -> usize {
        self.server.max_body_len
    }

    pub fn enter(&self, phase: Phase) -> Result<(), Refusal> {
        let mut clients = lock(&self.server.clients);
        if phase == Phase::Streaming
            && clients
                .values()
                .filter(|client| client.phase == phase)
                .count()
                >= MAX_STREAMS
        {
            return Err(Refusal::new(
                503,
                format_args!("{MAX_STREAMS} streams are open already"),
            ));
        }
        let client = clients
            .get_mut(&self.number)
            .ok_or_else(|| Refusal::new(503, "the connection was idle for too long"))?;
        (client.phase, client.since) = (phase, Instant::now());
        self.server.changed.notify_all();
        Ok(())
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        lock(&self.server.clients).remove(&self.number);
        self.server.changed.notify_all();
    }
}

impl Server {
    pub fn new(max_body_len: usize) -> Self {
        Self {
            max_body_len,
            clients: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    /// Never returns. `listener` is non-blocking.
    pub fn serve(self: &Arc<Self>, listener: &UnixListener, service: &Arc<impl Service>) {
        for number in 0.. {
            let _ = rustix::event::poll(&mut [PollFd::new(listener, PollFlags::IN)], None);
            match listener.accept() {
                Ok((stream, _)) => self.admit(number, Arc::new(stream), service.clone()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => {
                    log::warn!("cannot accept an API connection: {error}");
                    push_out_one(&mut lock(&self.clients));
                    thread::sleep(Duration::from_millis(50));
                }
            }
        }
    }

    /// Waits for the requests in progress to be answered.
    pub fn wait_until_idle(&self, patience: Duration) {
        let busy = |clients: &mut BTreeMap<u64, Client>| {
            clients
                .values()
                .any(|client| client.phase != Phase::Waiting)
        };
        drop(
            self.changed
                .wait_timeout_while(lock(&self.clients), patience, busy),
        );
    }

    fn admit(self: &Arc<Self>, number: u64, stream: Arc<UnixStream>, service: Arc<impl Service>) {
        let mut clients = lock(&self.clients);
        let has_room = clients.len() < MAX_CONNECTIONS || push_out_one(&mut clients);
        clients.insert(
            number,
            Client {
                stream: stream.clone(),
                phase: Phase::Waiting,
                since: Instant::now(),
            },
        );
        drop(clients);
        let ticket = Ticket {
            server: self.clone(),
            number,
            stream: stream.clone(),
        };
        let talk = move || converse(Connection::new(ticket), &service);
        if !has_room
            || thread::Builder::new()
                .name("api-client".into())
                .spawn(talk)
                .is_err()
        {
            let busy = Response::from(Refusal::new(
                503,
                "the VMM is serving all the requests that it can",
            ));
            let _ = stream.as_ref().write(&busy.encode(false));
        }
    }
}

/// Returns whether there was one.
fn push_out_one(clients: &mut BTreeMap<u64, Client>) -> bool {
    let waiting = clients
        .iter()
        .filter(|(_, client)| client.phase == Phase::Waiting);
    let oldest = waiting
        .min_by_key(|(_, client)| client.since)
        .map(|(number, _)| *number);
    oldest
        .and_then(|number| clients.remove(&number))
        .map(|client| client.stream.shutdown(Shutdown::Both))
        .is_some()
}

fn converse(mut connection: Connection, service: &Arc<impl Service>) {
    loop {
        let (outcome, keep_alive) = match connection.next_request() {
            Ok(None) => return,
            Ok(Some(mut request)) => {
                let outcome = service.respond(&mut request);
                let Some(keep_alive) = request.finish() else {
                    return;
                };
                (outcome, keep_alive)
            }
            Err(refusal) => (Err(refusal), false),
        };
        let answer = outcome.unwrap_or_else(Response::from).encode(keep_alive);
        let mut stream = connection.ticket.stream();
        let sent = stream
            .set_write_timeout(Some(WRITE_TIMEOUT))
            .and_then(|()| stream.write_all(&answer));
        let reusable = keep_alive && sent.and_then(|()| stream.set_write_timeout(None)).is_ok();
        if !reusable || connection.ticket.enter(Phase::Waiting).is_err() {
            return;
        }
    }
}

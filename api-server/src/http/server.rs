//! Accepts connections, and serves each on a thread of its own.

use std::io::{ErrorKind, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

use super::request::{Connection, Request};
use super::response::{HttpError, Response, RouteResult};
use super::table::{ConnectionState, ConnectionTable};

/// How long a client may take to read its response.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

/// Answers requests. Each connection has a thread, so it may block.
pub trait Service: Send + Sync + 'static {
    fn respond(self: &Arc<Self>, request: &mut Request<'_>) -> RouteResult;
}

/// An HTTP server with a bounded number of connections.
pub struct Server {
    max_body_len: usize,
    connections: Arc<ConnectionTable>,
}

impl Server {
    pub fn new(max_body_len: usize) -> Self {
        Self {
            max_body_len,
            connections: Arc::default(),
        }
    }

    /// Never returns. `listener` is non-blocking.
    pub fn serve(&self, listener: &UnixListener, service: &Arc<impl Service>) {
        for number in 0.. {
            let _ = rustix::event::poll(&mut [PollFd::new(listener, PollFlags::IN)], None);
            match listener.accept() {
                Ok((stream, _)) => self.spawn_connection(number, Arc::new(stream), service.clone()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => {
                    // The usual cause is a lack of descriptors, and an eviction frees one.
                    log::warn!("cannot accept an API connection: {error}");
                    self.connections.evict_one();
                    thread::sleep(Duration::from_millis(50));
                }
            }
        }
    }

    /// Waits for the requests in progress to be answered.
    pub fn wait_until_idle(&self, timeout: Duration) {
        self.connections.wait_until_idle(timeout);
    }

    fn spawn_connection(&self, number: u64, stream: Arc<UnixStream>, service: Arc<impl Service>) {
        let is_served =
            self.connections
                .insert(number, stream.clone())
                .is_some_and(|registration| {
                    let connection = Connection::new(registration, self.max_body_len);
                    let thread = thread::Builder::new().name("api-client".into());
                    thread
                        .spawn(move || serve_connection(connection, &service))
                        .is_ok()
                });
        if !is_served {
            let busy = HttpError::new(503, "the VMM is serving all the requests that it can");
            let _ = stream.as_ref().write(&Response::from(busy).encode(false));
        }
    }
}

fn serve_connection(mut connection: Connection, service: &Arc<impl Service>) {
    loop {
        let (result, keep_alive) = match connection.next_request() {
            Ok(None) => return,
            Ok(Some(mut request)) => {
                let result = service.respond(&mut request);
                let Some(keep_alive) = request.finish() else {
                    return;
                };
                (result, keep_alive)
            }
            Err(error) => (Err(error), false),
        };
        let answer = result.unwrap_or_else(Response::from).encode(keep_alive);
        let mut stream = connection.registration.stream();
        let sent = stream
            .set_write_timeout(Some(WRITE_TIMEOUT))
            .and_then(|()| stream.write_all(&answer));
        let reusable = keep_alive && sent.and_then(|()| stream.set_write_timeout(None)).is_ok();
        if !reusable
            || connection
                .registration
                .set_state(ConnectionState::Idle)
                .is_err()
        {
            return;
        }
    }
}

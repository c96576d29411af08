//! The host's end of one port.
//!
//! A terminal's output is always taken, since Linux spins until it is: what nobody reads is kept up
//! to a limit, for the next client. Any other port loses nothing, and makes its writer wait.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use event_manager::EventSet;

use crate::backlog::Backlog;
use crate::virtio::poller::Poller;
use crate::virtio::{DeviceError, Virtqueue};

const BACKLOG_LIMIT: usize = 256 << 10;

/// What a port's data goes to on the host.
pub enum Endpoint {
    Socket(UnixListener),
    /// Non-blocking.
    File(File),
    /// Clients come through `Console::attach`.
    None,
}

struct Client {
    stream: UnixStream,
    readable: bool,
    /// It can take no more output, though its input may not have been read yet.
    hung_up: bool,
    /// It goes once it has all the output.
    dismissed: bool,
}

/// One stream of the console, with the client that is connected to it.
pub struct Port {
    pub(super) name: Option<String>,
    pub(super) is_terminal: bool,
    pub(super) endpoint: Endpoint,
    client: Option<Client>,
    backlog: Backlog,
    pub(super) driver_ready: bool,
    pub(super) guest_open: bool,
    /// What the guest was last told of `is_connected`.
    pub(super) announced: Option<bool>,
}

impl Port {
    pub fn new(config: &spec::ConsolePort, endpoint: Endpoint) -> Self {
        Self {
            name: config.name.clone(),
            is_terminal: config.console,
            endpoint,
            client: None,
            backlog: Backlog::default(),
            driver_ready: false,
            guest_open: false,
            announced: None,
        }
    }

    pub(super) fn is_connected(&self) -> bool {
        self.is_terminal || self.client.is_some() || matches!(self.endpoint, Endpoint::File(_))
    }

    pub(super) fn watch(&self, poller: &mut Poller) -> io::Result<()> {
        match &self.endpoint {
            Endpoint::Socket(listener) => poller.watch(listener, Poller::WAKE, EventSet::IN),
            // A regular file cannot be watched, and is always ready.
            Endpoint::File(file) => poller.watch(file, Poller::WAKE, EventSet::OUT).or(Ok(())),
            Endpoint::None => Ok(()),
        }
    }

    pub(super) fn connect(&mut self, stream: UnixStream, token: u32, poller: &mut Poller) {
        self.disconnect(poller);
        match stream
            .set_nonblocking(true)
            .and_then(|()| poller.watch(&stream, token, Poller::STREAM))
        {
            Ok(()) => {
                self.client = Some(Client {
                    stream,
                    readable: true,
                    hung_up: false,
                    dismissed: false,
                })
            }
            Err(error) => log::warn!("cannot serve a console client: {error}"),
        }
    }

    pub(super) fn has_unsent(&self) -> bool {
        !self.backlog.is_empty()
            && (self.client.is_some() || matches!(self.endpoint, Endpoint::File(_)))
    }

    pub(super) fn dismiss_client(&mut self) {
        self.client
            .iter_mut()
            .for_each(|client| client.dismissed = true);
    }

    /// Returns whether the port is free.
    pub(super) fn drop_finished_client(&mut self, input_wanted: bool, poller: &mut Poller) -> bool {
        let finished = |client: &Client| {
            (client.hung_up && !(input_wanted && client.readable))
                || (client.dismissed && self.backlog.is_empty())
        };
        if self.client.as_ref().is_some_and(finished) {
            self.disconnect(poller);
        }
        self.client.is_none()
    }

    fn disconnect(&mut self, poller: &mut Poller) {
        if let Some(client) = self.client.take() {
            poller.unwatch(&client.stream);
            if !self.is_terminal {
                self.backlog = Backlog::default();
            }
        }
    }

    pub(super) fn record_events(&mut self, events: EventSet) {
        if let Some(client) = &mut self.client {
            client.readable = true;
            client.hung_up |= events.intersects(EventSet::HANG_UP | EventSet::ERROR);
        }
    }

    /// Moves the client's input to the guest, and lets the next client in once this one is done.
    pub(super) fn receive(
        &mut self,
        queue: &mut Virtqueue,
        token: u32,
        poller: &mut Poller,
    ) -> Result<(), DeviceError> {
        // Linux throws away what comes while nobody has the port open.
        let wanted = self.guest_open || (self.is_terminal && self.driver_ready);
        loop {
            if let Some(client) = self.client.as_mut().filter(|_| wanted) {
                client.pass_input(queue)?;
            }
            if !self.drop_finished_client(wanted, poller) {
                return Ok(());
            }
            let Endpoint::Socket(listener) = &self.endpoint else {
                return Ok(());
            };
            let Ok((stream, _)) = listener.accept() else {
                return Ok(());
            };
            self.connect(stream, token, poller);
        }
    }

    pub(super) fn transmit(&mut self, queue: &mut Virtqueue) -> Result<(), DeviceError> {
        loop {
            self.flush();
            let must_wait = !self.is_terminal && self.is_connected() && !self.backlog.is_empty();
            let Some(chain) = (if must_wait { None } else { queue.pop()? }) else {
                return Ok(());
            };
            let len = chain.readable.len();
            if self.is_terminal {
                let tail = chain.readable.slice(len.saturating_sub(BACKLOG_LIMIT)..len);
                self.backlog
                    .push_lossy(&tail.to_vec(BACKLOG_LIMIT), BACKLOG_LIMIT);
            } else if len > 16 * BACKLOG_LIMIT {
                return Err(DeviceError::guest(
                    "a write to a console port is over 4 MiB",
                ));
            } else if self.is_connected() {
                self.backlog.push(&chain.readable.to_vec(len));
            }
            queue.complete(chain.head, 0)?;
        }
    }

    pub(super) fn flush(&mut self) {
        let flushed = match (&mut self.client, &mut self.endpoint) {
            (Some(client), _) => self.backlog.flush(|bytes| client.stream.write(bytes)),
            (None, Endpoint::File(file)) => self.backlog.flush(|bytes| file.write(bytes)),
            (None, _) => Ok(()),
        };
        if flushed.is_err() && !self.is_terminal {
            self.backlog = Backlog::default();
        }
    }
}

impl Client {
    fn pass_input(&mut self, queue: &mut Virtqueue) -> Result<(), DeviceError> {
        while self.readable
            && let Some(chain) = queue.pop()?
        {
            if chain.writable.is_empty() {
                return Err(DeviceError::guest("a console receive buffer is empty"));
            }
            match chain.writable.fill_from(&self.stream, None, 0) {
                Ok(len @ 1..) => queue.complete(chain.head, len)?,
                // After the end of its input, a client may still be listening.
                _ => {
                    queue.put_back(1);
                    self.readable = false;
                }
            }
        }
        Ok(())
    }
}

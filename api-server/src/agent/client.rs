//! Finds the guest's agent, on vsock or on the console port, and calls it.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use protocol::api::{AgentStatus, FaultKind};
use protocol::command::{self, AgentInfo, Command, ExecStream, ShutdownMode};
use spec::EventKind;

use super::connection::AgentConnection;
use super::error::{Error, Result, sanitize};
use super::freeze::Freezer;

/// A guest that has just announced its agent may still be busy booting.
const NEW_AGENT_TIMEOUT: Duration = Duration::from_secs(30);

/// The device through which an agent is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// A connection for each call, so calls run side by side and may turn into streams.
    Vsock,
    /// One channel, which calls take in turn.
    Port,
}

/// What the client needs from the VM.
pub trait Guest: Send + Sync {
    /// Why the guest cannot answer at all just now, if that is so.
    fn unavailable_reason(&self) -> Option<&'static str>;
    /// Does not wait for the guest. On vsock, the stream starts with the line that accepts it.
    fn connect(&self, transport: Transport) -> io::Result<UnixStream>;
    fn emit(&self, event: EventKind);
}

/// The client of the guest's agent. All threads of the API share it.
pub struct Agent {
    guest: Box<dyn Guest>,
    /// Whether the last event said that an agent is connected.
    connected: AtomicBool,
    port: Mutex<PortState>,
    port_freed: Condvar,
    pub(super) freezer: Freezer,
}

/// Whether a call is using the console port, and the connection to it between calls.
#[derive(Default)]
struct PortState {
    taken: bool,
    /// Kept between calls: while the host's end is closed, the stock agent only polls.
    connection: Option<AgentConnection>,
}

/// The console port, held by one call. Dropping it lets the next call have the port.
struct PortGuard<'a> {
    agent: &'a Agent,
    connection: Option<AgentConnection>,
}

impl Drop for PortGuard<'_> {
    fn drop(&mut self) {
        *self.agent.port.lock().unwrap() = PortState {
            taken: false,
            connection: self.connection.take(),
        };
        self.agent.port_freed.notify_one();
    }
}

impl Agent {
    pub fn new(guest: impl Guest + 'static) -> Self {
        let (connected, port, port_freed, freezer) = Default::default();
        Self {
            guest: Box::new(guest),
            connected,
            port,
            port_freed,
            freezer,
        }
    }

    /// Whether the VM is paused, or has not started.
    pub(super) fn is_guest_unavailable(&self) -> bool {
        self.guest.unavailable_reason().is_some()
    }

    pub fn call<C: Command>(&self, command: &C, deadline: Instant) -> Result<C::Reply> {
        self.with_connection(deadline, |connection| connection.call(command))
    }

    /// Calls one of `husk-agent`'s streaming commands, and gives the connection that it goes on in.
    pub fn open<C: Command>(
        &self,
        command: &C,
        deadline: Instant,
    ) -> Result<(C::Reply, AgentConnection)> {
        let Some(mut connection) = self.over_vsock(deadline)? else {
            self.over_port(deadline, |_| Ok(()))?;
            let message = format_args!(
                "{} needs husk-agent, and the guest has another agent",
                C::NAME
            );
            return Err(Error::new(FaultKind::Unsupported, message));
        };
        Ok((connection.call(command)?, connection))
    }

    pub fn status(&self, deadline: Instant) -> AgentStatus {
        let status = match self.call(&command::Info {}, deadline) {
            Ok(info) => status_from_info(&info),
            // An agent that refuses `guest-info` is connected all the same.
            Err(error) if error.allows_fallback() => AgentStatus {
                connected: true,
                ..AgentStatus::default()
            },
            Err(error) => AgentStatus {
                reason: Some(error.message),
                ..AgentStatus::default()
            },
        };
        // A paused guest has not lost its agent.
        let has_changed = self.guest.unavailable_reason().is_none()
            && self.connected.swap(status.connected, Ordering::Relaxed) != status.connected;
        if has_changed {
            self.guest.emit(if status.connected {
                EventKind::AgentConnected {
                    agent: status.agent.clone().unwrap_or_default(),
                }
            } else {
                EventKind::AgentDisconnected
            });
        }
        status
    }

    /// Asks an agent that has just announced itself for its status, which emits `agent_connected`.
    pub fn probe_new_agent(&self) {
        self.connected.store(false, Ordering::Relaxed);
        self.status(Instant::now() + NEW_AGENT_TIMEOUT);
    }

    /// Succeeds once the agent has taken the request. The guest acts on it in its own time.
    pub fn shut_down(&self, mode: ShutdownMode, deadline: Instant) -> Result<()> {
        self.with_connection(deadline, |connection| {
            connection.call(&command::Sync { id: 0 })?;
            connection.request(&command::Shutdown { mode })?;
            // Success has no reply. What comes next is a refusal, or the answer to this, or
            // nothing, because the agent is gone already.
            let next = connection.request(&command::Sync { id: 0 });
            match next.and_then(|()| connection.reply::<i64>(command::Shutdown::NAME)) {
                Err(error) if error.kind != FaultKind::Unreachable => Err(error),
                _ => Ok(()),
            }
        })
    }

    fn with_connection<T>(
        &self,
        deadline: Instant,
        work: impl FnOnce(&mut AgentConnection) -> Result<T>,
    ) -> Result<T> {
        match self.over_vsock(deadline)? {
            Some(mut connection) => work(&mut connection),
            None => self.over_port(deadline, work),
        }
    }

    /// Gives `None` if nothing listens there.
    fn over_vsock(&self, deadline: Instant) -> Result<Option<AgentConnection>> {
        if let Some(unavailable_reason) = self.guest.unavailable_reason() {
            return Err(Error::new(FaultKind::Unreachable, unavailable_reason));
        }
        let Ok(socket) = self.guest.connect(Transport::Vsock) else {
            return Ok(None);
        };
        let mut connection = AgentConnection::new(socket, deadline);
        Ok(connection.is_accepted()?.then_some(connection))
    }

    fn over_port<T>(
        &self,
        deadline: Instant,
        work: impl FnOnce(&mut AgentConnection) -> Result<T>,
    ) -> Result<T> {
        let mut guard = self.lock_port(deadline)?;
        // The connection is dead if the guest has rebooted since.
        if let Some(connection) = &mut guard.connection {
            connection.set_deadline(deadline);
            if connection.resync().is_ok() {
                return work(connection);
            }
            if Instant::now() >= deadline {
                return Err(io::Error::from(io::ErrorKind::TimedOut).into());
            }
        }
        guard.connection = None;
        let absent = || Error::new(FaultKind::Unreachable, "no agent is running in the guest");
        let socket = self.guest.connect(Transport::Port).map_err(|_| absent())?;
        let connection = guard
            .connection
            .insert(AgentConnection::new(socket, deadline));
        connection.resync().map_err(|error| {
            if Instant::now() < deadline {
                absent()
            } else {
                error
            }
        })?;
        work(connection)
    }

    fn lock_port(&self, deadline: Instant) -> Result<PortGuard<'_>> {
        let timeout = deadline.saturating_duration_since(Instant::now());
        let port = self.port.lock().unwrap();
        let (mut port, _) = self
            .port_freed
            .wait_timeout_while(port, timeout, |port| port.taken)
            .unwrap();
        if std::mem::replace(&mut port.taken, true) {
            let message = "the guest agent has not answered an earlier call";
            return Err(Error::new(FaultKind::Unreachable, message));
        }
        Ok(PortGuard {
            agent: self,
            connection: port.connection.take(),
        })
    }
}

fn status_from_info(info: &AgentInfo) -> AgentStatus {
    let names = |enabled| {
        let commands = info
            .supported_commands
            .iter()
            .filter(|command| command.enabled == enabled);
        commands.map(|command| sanitize(&command.name)).collect()
    };
    let is_ours = info
        .supported_commands
        .iter()
        .any(|command| command.name == ExecStream::NAME);
    AgentStatus {
        connected: true,
        reason: None,
        agent: Some(
            if is_ours {
                "husk-agent"
            } else {
                "qemu-guest-agent"
            }
            .into(),
        ),
        version: Some(sanitize(&info.version)),
        commands: names(true),
        disabled_commands: names(false),
    }
}

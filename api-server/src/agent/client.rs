//! Finds the guest's agent, on vsock or on the console port, and calls it.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use protocol::api::{AgentStatus, FaultKind};
use protocol::command::{self, AgentInfo, Command, ExecStream, ShutdownMode};
use spec::EventKind;

use super::error::{Error, Result, tame};
use super::link::Link;

/// A guest that has just announced its agent may still be busy booting.
const GREETING_TIMEOUT: Duration = Duration::from_secs(30);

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
    fn obstacle(&self) -> Option<&'static str>;
    /// Does not wait for the guest. On vsock, the stream starts with the line that accepts it.
    fn connect(&self, transport: Transport) -> io::Result<UnixStream>;
    fn emit(&self, event: EventKind);
}

pub struct Agent {
    guest: Box<dyn Guest>,
    /// Whether the last event said that an agent is connected.
    connected: AtomicBool,
    port: Mutex<Port>,
    port_freed: Condvar,
}

#[derive(Default)]
struct Port {
    taken: bool,
    /// Kept between calls: while the host's end is closed, the stock agent only polls.
    link: Option<Link>,
}

/// One call's turn on the console port.
struct Turn<'a> {
    agent: &'a Agent,
    link: Option<Link>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *self.agent.port.lock().unwrap() = Port {
            taken: false,
            link: self.link.take(),
        };
        self.agent.port_freed.notify_one();
    }
}

impl Agent {
    pub fn new(guest: impl Guest + 'static) -> Self {
        let (connected, port, port_freed) = Default::default();
        Self {
            guest: Box::new(guest),
            connected,
            port,
            port_freed,
        }
    }

    pub fn call<C: Command>(&self, command: &C, deadline: Instant) -> Result<C::Reply> {
        self.with_link(deadline, |link| link.call(command))
    }

    /// Calls one of `husk-agent`'s streaming commands, and gives the connection that it goes on in.
    pub fn open<C: Command>(&self, command: &C, deadline: Instant) -> Result<(C::Reply, Link)> {
        let Some(mut link) = self.over_vsock(deadline)? else {
            self.over_port(deadline, |_| Ok(()))?;
            let message = format_args!(
                "{} needs husk-agent, and the guest has another agent",
                C::NAME
            );
            return Err(Error::new(FaultKind::Unsupported, message));
        };
        Ok((link.call(command)?, link))
    }

    pub fn status(&self, deadline: Instant) -> AgentStatus {
        let status = match self.call(&command::Info {}, deadline) {
            Ok(info) => describe(&info),
            // It answered, which is what counts.
            Err(error) if error.calls_for_fallback() => AgentStatus {
                connected: true,
                ..AgentStatus::default()
            },
            Err(error) => AgentStatus {
                reason: Some(error.message),
                ..AgentStatus::default()
            },
        };
        // A paused guest has not lost its agent.
        let is_news = self.guest.obstacle().is_none()
            && self.connected.swap(status.connected, Ordering::Relaxed) != status.connected;
        if is_news {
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

    /// The guest has shown a sign of an agent starting.
    pub fn greet(&self) {
        self.connected.store(false, Ordering::Relaxed);
        self.status(Instant::now() + GREETING_TIMEOUT);
    }

    /// Succeeds once the agent has taken the request. The guest acts on it in its own time.
    pub fn shut_down(&self, mode: ShutdownMode, deadline: Instant) -> Result<()> {
        self.with_link(deadline, |link| {
            link.call(&command::Sync { id: 0 })?;
            link.request(&command::Shutdown { mode })?;
            // Success has no reply. What comes next is a refusal, or the answer to this, or
            // nothing, because the agent is gone already.
            let next = link.request(&command::Sync { id: 0 });
            match next.and_then(|()| link.reply::<i64>(command::Shutdown::NAME)) {
                Err(error) if error.kind != FaultKind::Unreachable => Err(error),
                _ => Ok(()),
            }
        })
    }

    fn with_link<T>(
        &self,
        deadline: Instant,
        work: impl FnOnce(&mut Link) -> Result<T>,
    ) -> Result<T> {
        match self.over_vsock(deadline)? {
            Some(mut link) => work(&mut link),
            None => self.over_port(deadline, work),
        }
    }

    /// Gives `None` if nothing listens there.
    fn over_vsock(&self, deadline: Instant) -> Result<Option<Link>> {
        if let Some(obstacle) = self.guest.obstacle() {
            return Err(Error::new(FaultKind::Unreachable, obstacle));
        }
        let Ok(socket) = self.guest.connect(Transport::Vsock) else {
            return Ok(None);
        };
        let mut link = Link::new(socket, deadline);
        Ok(link.is_accepted()?.then_some(link))
    }

    fn over_port<T>(
        &self,
        deadline: Instant,
        work: impl FnOnce(&mut Link) -> Result<T>,
    ) -> Result<T> {
        let mut turn = self.take_turn(deadline)?;
        // The link is dead if the guest has rebooted since.
        if let Some(link) = &mut turn.link {
            link.set_deadline(deadline);
            if link.synchronise().is_ok() {
                return work(link);
            }
            if Instant::now() >= deadline {
                return Err(io::Error::from(io::ErrorKind::TimedOut).into());
            }
        }
        turn.link = None;
        let absent = || Error::new(FaultKind::Unreachable, "no agent is running in the guest");
        let socket = self.guest.connect(Transport::Port).map_err(|_| absent())?;
        let link = turn.link.insert(Link::new(socket, deadline));
        link.synchronise().map_err(|error| {
            if Instant::now() < deadline {
                absent()
            } else {
                error
            }
        })?;
        work(link)
    }

    fn take_turn(&self, deadline: Instant) -> Result<Turn<'_>> {
        let patience = deadline.saturating_duration_since(Instant::now());
        let port = self.port.lock().unwrap();
        let (mut port, _) = self
            .port_freed
            .wait_timeout_while(port, patience, |port| port.taken)
            .unwrap();
        if std::mem::replace(&mut port.taken, true) {
            let message = "the guest agent has not answered an earlier call";
            return Err(Error::new(FaultKind::Unreachable, message));
        }
        Ok(Turn {
            agent: self,
            link: port.link.take(),
        })
    }
}

fn describe(info: &AgentInfo) -> AgentStatus {
    let names = |enabled| {
        let commands = info
            .supported_commands
            .iter()
            .filter(|command| command.enabled == enabled);
        commands.map(|command| tame(&command.name)).collect()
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
        version: Some(tame(&info.version)),
        commands: names(true),
        disabled_commands: names(false),
    }
}

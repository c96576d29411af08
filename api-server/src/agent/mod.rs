//! The client of the guest's agent, and the routes under `/agent`.
//!
//! The guest is not trusted: every call has a deadline and a size limit, and runs on its
//! request's own thread.

mod client;
mod error;
mod exec;
mod files;
mod link;
pub mod routes;
#[cfg(test)]
mod tests;

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use protocol::command::ShutdownMode;
use protocol::{CONSOLE_PORT, VSOCK_PORT};
use spec::{EventKind, VmState};
use vmm::{Channel, Handle};

pub use client::{Agent, Guest, Transport};
pub use exec::run;
pub use files::{Download, upload};

/// For the agent's part in the actions `Shutdown` and `Reboot`.
const ACTION_TIMEOUT: Duration = Duration::from_secs(10);
/// Keeps a guest that knocks without end from filling the event log.
const BETWEEN_GREETINGS: Duration = Duration::from_millis(500);

impl Guest for Handle {
    fn obstacle(&self) -> Option<&'static str> {
        match self.state() {
            VmState::NotStarted => Some("the VM has not started"),
            VmState::Paused => Some("the VM is paused"),
            VmState::Running => None,
        }
    }

    fn connect(&self, transport: Transport) -> io::Result<UnixStream> {
        let channel = match transport {
            Transport::Vsock => Channel::Vsock(VSOCK_PORT),
            Transport::Port => Channel::Port(CONSOLE_PORT.into()),
        };
        Handle::connect(self, channel).map_err(io::Error::other)
    }

    fn emit(&self, event: EventKind) {
        Handle::emit(self, event);
    }
}

impl Agent {
    /// Greets each agent that announces itself, on a thread that otherwise sleeps.
    pub fn await_knocks(self: &Arc<Self>, vm: &Handle) {
        let (knock, knocks) = mpsc::sync_channel(1);
        vm.on_knock(move |channel| {
            let is_agent = match channel {
                Channel::Vsock(port) => port == VSOCK_PORT,
                Channel::Port(name) => name == CONSOLE_PORT,
            };
            // One that is waiting already will do for this one too.
            let _ = is_agent.then(|| knock.try_send(()));
        });
        self.in_background(move |agent| {
            for () in knocks {
                agent.greet();
                thread::sleep(BETWEEN_GREETINGS);
            }
        });
    }

    /// Does not wait for the agent, since the power button is pressed too.
    pub fn ask_to_power_off(self: &Arc<Self>) {
        self.in_background(|agent| {
            agent.ask(ShutdownMode::Powerdown);
        });
    }

    /// Tells whether the agent took the request.
    pub fn ask_to_reboot(&self) -> bool {
        self.ask(ShutdownMode::Reboot)
    }

    fn ask(&self, mode: ShutdownMode) -> bool {
        let outcome = self.shut_down(mode, Instant::now() + ACTION_TIMEOUT);
        outcome
            .inspect_err(|error| log::debug!("cannot ask the agent for {mode:?}: {error}"))
            .is_ok()
    }

    fn in_background(self: &Arc<Self>, work: impl FnOnce(&Self) + Send + 'static) {
        let agent = self.clone();
        if let Err(error) = thread::Builder::new()
            .name("agent".into())
            .spawn(move || work(&agent))
        {
            log::warn!("cannot start a thread for the guest agent: {error}");
        }
    }
}

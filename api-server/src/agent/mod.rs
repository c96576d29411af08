//! The client of the guest's agent, and the routes under `/agent`.
//!
//! The guest is not trusted: every call has a deadline and a size limit, and runs on its
//! request's own thread.

mod client;
mod connection;
mod error;
mod exec;
mod files;
mod freeze;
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
/// Keeps a guest that announces an agent over and over from filling the event log.
const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(500);

impl Guest for Handle {
    fn unavailable_reason(&self) -> Option<&'static str> {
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
    /// Starts a thread that asks each agent for its status when it announces itself, so that
    /// `agent_connected` is emitted without polling.
    pub fn watch_announcements(self: &Arc<Self>, vm: &Handle) {
        let (sender, announcements) = mpsc::sync_channel(1);
        vm.on_guest_connected(move |channel| {
            let is_agent = match channel {
                Channel::Vsock(port) => port == VSOCK_PORT,
                Channel::Port(name) => name == CONSOLE_PORT,
            };
            // If an announcement is queued already, its probe covers this one too.
            let _ = is_agent.then(|| sender.try_send(()));
        });
        self.in_background(move |agent| {
            for () in announcements {
                agent.probe_new_agent();
                thread::sleep(MIN_PROBE_INTERVAL);
            }
        });
    }

    /// Does not wait for the agent, since the power button is pressed too.
    pub fn ask_to_power_off(self: &Arc<Self>) {
        self.in_background(|agent| {
            agent.request_shutdown(ShutdownMode::Powerdown);
        });
    }

    /// Tells whether the agent took the request.
    pub fn ask_to_reboot(&self) -> bool {
        self.request_shutdown(ShutdownMode::Reboot)
    }

    fn request_shutdown(&self, mode: ShutdownMode) -> bool {
        // A frozen guest refuses to shut down, and would hang if it tried.
        if self.is_frozen() {
            let _ = self.thaw(Instant::now() + ACTION_TIMEOUT);
        }
        let result = self.shut_down(mode, Instant::now() + ACTION_TIMEOUT);
        result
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

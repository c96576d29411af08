//! Stays with a running VM until it ends: sets its guest up, runs its command, and shuts it down.
//!
//! All decisions are made on one thread, from one queue of events. It sleeps without a timeout
//! unless a deadline is set, so an idle VM costs it nothing.

mod arrival;
mod exit;

use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use client::Client;
use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use protocol::Exit;
use rustix::process::Signal;
use spec::{ActionType, EventKind, ExitReason, VmConfig};

pub use exit::TIMEOUT_STATUS;

use crate::credentials::CredentialSync;
use crate::exec::SpawnError;
use crate::guest::{self, GuestOrigin, GuestSetup};
use crate::registry::Vm;
use crate::resources::VmResources;
use crate::serial::SerialConsole;
use crate::shutdown::{self, FLUSH_TIMEOUT};
use arrival::Arrival;

/// The signals that ask for the VM to end. Any other is only passed on to its command.
pub const TERMINATION_SIGNALS: [i32; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];

/// After this long without an event the supervisor counts as idle, which it may stay for days.
const IDLE_DELAY: Duration = Duration::from_millis(50);
/// Enough of the console to hold a kernel's panic.
const CONSOLE_EXCERPT_LINES: usize = 30;

/// Something that the supervisor has to act on.
pub(crate) enum SupervisorEvent {
    Signal(i32),
    TimeIsUp,
    /// The guest has been set up, or there is no agent to wait for.
    Ready,
    Vmm(EventKind),
    CommandStarted(SignalForwarder),
    CommandEnded(Result<Exit>),
    VmmExited(Option<ExitStatus>),
}

/// Reaches the supervisor from any thread.
#[derive(Clone)]
pub struct SupervisorHandle(pub(crate) Sender<SupervisorEvent>);

impl SupervisorHandle {
    /// Has the supervisor act as `husk run` does on `signal`. Tells whether it is still there.
    pub fn signal(&self, signal: i32) -> bool {
        self.0.send(SupervisorEvent::Signal(signal)).is_ok()
    }
}

/// Passes a signal on to a command in the guest. It may block.
pub type SignalForwarder = Arc<dyn Fn(i32) + Send + Sync>;

/// The command that the VM is there to run. The VM ends when it does.
pub trait GuestCommand: Send {
    /// Runs the command to its end, on a thread of its own, once the guest's agent is up.
    ///
    /// If the command can be signalled, this calls `on_start` as soon as it has started.
    fn run(self: Box<Self>, api: &Client, on_start: &dyn Fn(SignalForwarder)) -> Result<Exit>;
}

/// How far the VM's command has got.
enum CommandState {
    /// The VM has no command.
    None,
    /// For the guest's agent.
    Waiting(Box<dyn GuestCommand>),
    /// It cannot be signalled until it has started, nor at all through the stock agent.
    Running(Option<SignalForwarder>),
    Ended(Result<Exit>),
}

/// What the supervisor does when its deadline passes.
#[derive(Clone, Copy, PartialEq)]
enum DeadlineAction {
    GiveUpOnAgent,
    /// The grace period is over: tell the VMM to flush the disks and end.
    Force,
    /// The VMM has not done that: kill it.
    Kill,
}

/// What the supervisor needs to know about its VM.
pub(crate) struct SupervisorSettings {
    /// How long a command waits for the guest's agent.
    pub agent_timeout: Duration,
    /// Called once the guest has been set up and its command has started.
    pub on_ready: Option<Box<dyn FnOnce()>>,
    pub grace_period: Duration,
    pub guest: GuestSetup,
    pub credentials: CredentialSync,
    /// Without a persistent disk, nothing is lost by stopping at once when the command has ended.
    pub has_persistent_disks: Arc<AtomicBool>,
    /// Absent on a host without `/proc`.
    pub resources: Option<Arc<Mutex<VmResources>>>,
    /// The kernel was told to reset when it panics.
    pub resets_on_panic: bool,
    pub is_quiet: bool,
}

/// The state machine that follows one VM from its start to its end.
pub(crate) struct Supervisor {
    vm: Vm,
    vmm: Arc<launcher::VmmProcess>,
    serial: SerialConsole,
    settings: SupervisorSettings,
    sender: Sender<SupervisorEvent>,
    command: CommandState,
    has_command: bool,
    deadline: Option<(Instant, DeadlineAction)>,
    is_guest_set_up: bool,
    is_interrupted: bool,
    is_out_of_time: bool,
    /// Present while the guest is awaited from another VMM.
    arrival: Option<Arrival>,
    /// The first cause of the VM's end that became known, and a description that follows its name.
    exit_cause: Option<(ExitReason, String)>,
}

impl Supervisor {
    pub fn new(
        vm: Vm,
        vmm: Arc<launcher::VmmProcess>,
        serial: SerialConsole,
        settings: SupervisorSettings,
        command: Option<Box<dyn GuestCommand>>,
        sender: Sender<SupervisorEvent>,
    ) -> Self {
        Self {
            deadline: None,
            has_command: command.is_some(),
            command: command.map_or(CommandState::None, CommandState::Waiting),
            is_guest_set_up: false,
            is_interrupted: false,
            is_out_of_time: false,
            arrival: None,
            exit_cause: None,
            vm,
            vmm,
            serial,
            settings,
            sender,
        }
    }

    /// Asks whether a clone has an agent. Without one, only a command is left to wait for it.
    pub fn find_agent_of_clone(&self) {
        let (api, sender, has_command) =
            (self.vm.api.clone(), self.sender.clone(), self.has_command);
        thread::spawn(move || {
            if !guest::find_agent_of_clone(&api) && !has_command {
                let _ = sender.send(SupervisorEvent::Ready);
            }
        });
    }

    /// Returns when the VMM has ended, with its exit status if that is known.
    pub fn run(&mut self, inbox: &Receiver<SupervisorEvent>) -> Result<Option<ExitStatus>> {
        if self.has_command {
            self.deadline = Some((
                Instant::now() + self.settings.agent_timeout,
                DeadlineAction::GiveUpOnAgent,
            ));
        }
        let status = loop {
            match self.next(inbox) {
                None => self.on_deadline(),
                Some(SupervisorEvent::Signal(signal)) => self.on_signal(signal),
                Some(SupervisorEvent::TimeIsUp) => self.on_time_up(),
                Some(SupervisorEvent::Ready) => self.on_ready(),
                Some(SupervisorEvent::Vmm(event)) => self.on_event(event),
                Some(SupervisorEvent::CommandStarted(forwarder)) => {
                    self.command = CommandState::Running(Some(forwarder));
                    self.on_ready();
                }
                Some(SupervisorEvent::CommandEnded(outcome)) => self.on_command_ended(outcome),
                Some(SupervisorEvent::VmmExited(status)) => break status,
            }
        };
        // The command's last output may still be on its way to a slow reader.
        while matches!(self.command, CommandState::Running(_))
            && self
                .deadline
                .is_none_or(|(_, action)| action != DeadlineAction::Kill)
        {
            match inbox.recv()? {
                SupervisorEvent::CommandEnded(outcome) => {
                    self.command = CommandState::Ended(outcome)
                }
                SupervisorEvent::Signal(signal) if TERMINATION_SIGNALS.contains(&signal) => break,
                _ => {}
            }
        }
        self.serial.drain();
        self.end_arrival();
        Ok(status)
    }

    /// Waits for the next event. Gives `None` if the deadline comes first.
    fn next(&self, inbox: &Receiver<SupervisorEvent>) -> Option<SupervisorEvent> {
        if let Some((time, _)) = self.deadline {
            return inbox
                .recv_timeout(time.saturating_duration_since(Instant::now()))
                .ok();
        }
        inbox.recv_timeout(IDLE_DELAY).ok().or_else(|| {
            crate::sys::trim_heap();
            inbox.recv().ok()
        })
    }

    /// Logs a message, unless the user asked for quiet or is reading a command's output.
    fn notify(&self, message: impl std::fmt::Display) {
        if !self.settings.is_quiet && !self.has_command {
            log::info!("{message}");
        }
    }

    fn has_persistent_disks(&self) -> bool {
        self.settings.has_persistent_disks.load(Ordering::Relaxed)
    }

    fn is_stopping(&self) -> bool {
        matches!(
            self.deadline,
            Some((_, DeadlineAction::Force | DeadlineAction::Kill))
        )
    }

    fn on_signal(&mut self, signal: i32) {
        let forwarder = if let CommandState::Running(forwarder) = &self.command {
            forwarder.clone()
        } else {
            None
        };
        if let Some(forwarder) = forwarder.clone() {
            // On a thread, since this blocks if the guest is paused or hung and the connection is
            // full.
            thread::spawn(move || forwarder(signal));
        }
        if !TERMINATION_SIGNALS.contains(&signal) {
            return;
        }
        let is_forced = signal == SIGQUIT
            || signal == SIGINT && std::mem::replace(&mut self.is_interrupted, true);
        if is_forced {
            self.force("on request");
        } else if self.is_stopping() {
            self.notify(format_args!("{} is shutting down already", self.vm.name));
        } else if forwarder.is_some() {
            self.start_grace_period();
            let api = self.vm.api.clone();
            thread::spawn(move || shutdown::resume_if_paused(&api));
        } else {
            let grace = humantime::format_duration(self.settings.grace_period);
            self.notify(format_args!(
                "asking {} to shut down; it has {grace}",
                self.vm.name
            ));
            self.start_grace_period();
            shutdown::request_repeatedly(&self.vm);
        }
    }

    fn on_time_up(&mut self) {
        // A command that has ended in time keeps its status while the guest shuts down.
        if !self.is_stopping() {
            self.is_out_of_time = true;
            self.on_signal(SIGTERM);
        }
    }

    fn on_ready(&mut self) {
        self.vm.mark_setting_up(false);
        if let Some(on_ready) = self.settings.on_ready.take() {
            on_ready();
        }
    }

    fn start_grace_period(&mut self) {
        self.vm.mark_stopping();
        if !self.is_stopping() {
            self.deadline = Some((
                Instant::now() + self.settings.grace_period,
                DeadlineAction::Force,
            ));
        }
    }

    fn force(&mut self, cause: &str) {
        self.stop_now(
            ExitReason::ForcedStop,
            format!("was stopped by force {cause}"),
        );
    }

    /// Ends a VM whose command is over. With persistent disks the guest must shut down cleanly.
    /// Without, it is stopped at once, which counts as a power-off.
    fn stop_after_command(&mut self) {
        if !self.has_persistent_disks() {
            return self.stop_now(ExitReason::PowerOff, String::new());
        }
        self.start_grace_period();
        shutdown::request_repeatedly(&self.vm);
    }

    /// Tells the VMM to flush the disks and end, and sets a deadline for that.
    fn stop_now(&mut self, reason: ExitReason, description: String) {
        self.exit_cause.get_or_insert((reason, description));
        if self
            .deadline
            .is_none_or(|(_, action)| action != DeadlineAction::Kill)
        {
            self.deadline = Some((Instant::now() + FLUSH_TIMEOUT, DeadlineAction::Kill));
            let api = self.vm.api.clone();
            thread::spawn(move || api.action(ActionType::PowerOff));
        }
    }

    fn on_deadline(&mut self) {
        match self.deadline.take() {
            Some((_, DeadlineAction::GiveUpOnAgent)) => {
                let lines = self.serial.last_lines(CONSOLE_EXCERPT_LINES);
                self.command = CommandState::Ended(Err(anyhow!(
                    "no agent started in the guest within --agent-timeout{lines}"
                )));
                self.stop_after_command();
            }
            Some((_, DeadlineAction::Force)) => self.force("at the end of its grace period"),
            Some((_, DeadlineAction::Kill)) | None => {
                log::error!(
                    "the VMM did not end, and is killed; writes that the guest had not flushed may be lost"
                );
                let _ = self.vmm.signal(Signal::KILL);
            }
        }
    }

    fn on_event(&mut self, event: EventKind) {
        let name = &self.vm.name;
        match event {
            EventKind::AgentConnected { .. } if !self.is_guest_set_up && !self.is_stopping() => {
                self.on_agent_connected()
            }
            EventKind::Rebooted
                if self.settings.resets_on_panic && self.serial.boot_ended_in_panic() =>
            {
                self.stop_now(ExitReason::Panic, String::new());
            }
            EventKind::Rebooted => {
                (self.is_guest_set_up, self.settings.guest.origin) = (false, GuestOrigin::Boot);
                self.notify(format_args!("{name} is rebooting"));
            }
            EventKind::Migration(status) => self.on_migration(&status),
            EventKind::DeviceRemoved { .. } => self.on_device_removed(),
            EventKind::Exited {
                reason, message, ..
            } => {
                // The guest may have finished by itself just as its time ran out.
                let finished_in_time = reason == ExitReason::PowerOff
                    && matches!(self.exit_cause, Some((ExitReason::ForcedStop, _)));
                if self.exit_cause.is_none() || finished_in_time {
                    let description = match reason {
                        ExitReason::ForcedStop => "was stopped by force".into(),
                        ExitReason::Migrated => message,
                        _ => format!("has ended: {message}"),
                    };
                    self.exit_cause = Some((reason, description));
                }
            }
            _ => {}
        }
    }

    /// Frees the files of a device that has gone, and stops setting it up.
    fn on_device_removed(&mut self) {
        if let Ok(config) = self.vm.api.get::<VmConfig>("/vm/config") {
            self.settings.guest.retain_devices(&config);
        }
        if let Some(resources) = self.settings.resources.clone() {
            // On a thread, since an attach may hold the lock for a while.
            thread::spawn(move || resources.lock().unwrap().prune());
        }
    }

    /// Sets the guest up and starts the command, on a thread, since the agent may be slow.
    fn on_agent_connected(&mut self) {
        self.is_guest_set_up = true;
        self.settings.credentials.resync();
        let (api, guest, sender) = (
            self.vm.api.clone(),
            self.settings.guest.clone(),
            self.sender.clone(),
        );
        let command = match std::mem::replace(&mut self.command, CommandState::None) {
            CommandState::Waiting(command) => {
                (self.command, self.deadline) = (CommandState::Running(None), None);
                Some(command)
            }
            other => {
                self.command = other;
                None
            }
        };
        thread::spawn(move || {
            let prepared = guest.apply(&api);
            // Only husk-agent, which is what sets a network up, tells when a command has started.
            if command.is_none() || prepared.is_ok() && !guest.sets_network_at_boot {
                let _ = sender.send(SupervisorEvent::Ready);
            }
            match command {
                Some(command) => {
                    let on_start =
                        |forwarder| drop(sender.send(SupervisorEvent::CommandStarted(forwarder)));
                    let outcome = prepared.and_then(|()| command.run(&api, &on_start));
                    let _ = sender.send(SupervisorEvent::CommandEnded(outcome));
                }
                None => prepared.unwrap_or_else(|error| log::error!("{error:#}")),
            }
        });
    }

    fn on_command_ended(&mut self, outcome: Result<Exit>) {
        // Any other error means that the guest went away under the command. Then the VM is probably
        // ending by itself, and stopping it at once would hide the reason.
        let guest_is_alive = outcome
            .as_ref()
            .err()
            .is_none_or(|error| error.is::<SpawnError>());
        self.command = CommandState::Ended(outcome);
        if guest_is_alive {
            return self.stop_after_command();
        }
        self.start_grace_period();
        shutdown::request_repeatedly(&self.vm);
    }
}

impl Drop for Supervisor {
    /// No VMM is left running without a supervisor, as it would be after a failed start.
    fn drop(&mut self) {
        let _ = self.vmm.signal(Signal::KILL);
    }
}

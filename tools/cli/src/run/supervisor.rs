//! Stays in front of a running VM. All decisions are made on one thread, from one queue of news,
//! and it sleeps without a time-out unless something is due.

use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use protocol::Exit;
use protocol::api::ExecRequest;
use rustix::process::Signal;
use signal_hook::consts::{SIGINT, SIGQUIT};
use spec::{ActionType, EventKind, ExitReason};

use super::guest::GuestSetup;
use super::serial::Serial;
use super::signals;
use crate::api::Api;
use crate::registry::Vm;
use crate::session::{self, Remote, Session};
use crate::shutdown;
use crate::terminal::{self, complain};

/// How long a VMM may take to flush its disks and end, before it is killed.
const FLUSH: Duration = Duration::from_secs(30);
/// After this long without news, there may be none for days.
const SETTLED: Duration = Duration::from_millis(50);
/// Enough of the console to hold a kernel's panic.
const LAST_LINES: usize = 30;

pub enum News {
    Signal(i32),
    Event(EventKind),
    CommandStarted(Remote),
    CommandEnded(Result<Exit>),
    VmmGone(Option<ExitStatus>),
}

/// The command that the VM is there to run.
pub struct Job {
    pub request: ExecRequest,
    /// The stock agent takes input only in one piece, so for it the user has to ask.
    pub is_interactive: bool,
    pub agent_timeout: Duration,
}

enum Command {
    None,
    Waiting(Job),
    /// There is no remote until it has started, and none with the stock agent.
    Running(Option<Remote>),
    Ended(Result<Exit>),
}

/// What happens at the deadline.
#[derive(Clone, Copy, PartialEq)]
enum Due {
    GiveUpOnAgent,
    Force,
    Kill,
}

pub struct Settings {
    pub grace_period: Duration,
    pub guest: GuestSetup,
    /// Without such a disk nothing is lost by stopping at once when the command has ended.
    pub keeps_disks: bool,
    /// The kernel was told to reset when it panics.
    pub resets_on_panic: bool,
    pub is_quiet: bool,
}

pub struct Supervisor {
    vm: Vm,
    vmm: Arc<launcher::Vm>,
    serial: Serial,
    settings: Settings,
    news: Sender<News>,
    command: Command,
    has_command: bool,
    deadline: Option<(Instant, Due)>,
    is_greeted: bool,
    is_interrupted: bool,
    /// The first cause of the VM's end that became known, and what to say about it.
    ending: Option<(ExitReason, String)>,
}

impl Supervisor {
    pub fn new(
        vm: Vm,
        vmm: Arc<launcher::Vm>,
        serial: Serial,
        settings: Settings,
        job: Option<Job>,
        news: Sender<News>,
    ) -> Self {
        Self {
            deadline: job
                .as_ref()
                .map(|job| (Instant::now() + job.agent_timeout, Due::GiveUpOnAgent)),
            has_command: job.is_some(),
            command: job.map_or(Command::None, Command::Waiting),
            is_greeted: false,
            is_interrupted: false,
            ending: None,
            vm,
            vmm,
            serial,
            settings,
            news,
        }
    }

    /// Gives the exit status of `husk run`.
    pub fn run(mut self, inbox: &Receiver<News>) -> Result<u8> {
        let status = loop {
            match self.next(inbox) {
                None => self.on_deadline(),
                Some(News::Signal(signal)) => self.on_signal(signal),
                Some(News::Event(event)) => self.on_event(event),
                Some(News::CommandStarted(remote)) => self.command = Command::Running(Some(remote)),
                Some(News::CommandEnded(outcome)) => self.on_command_ended(outcome),
                Some(News::VmmGone(status)) => break status,
            }
        };
        // The command's last output may still be on its way to a slow reader.
        while matches!(self.command, Command::Running(_))
            && self.deadline.is_none_or(|(_, due)| due != Due::Kill)
        {
            match inbox.recv()? {
                News::CommandEnded(outcome) => self.command = Command::Ended(outcome),
                News::Signal(signal) if signals::ENDING.contains(&signal) => break,
                _ => {}
            }
        }
        self.serial.drain();
        terminal::restore();
        self.conclude(status)
    }

    /// Gives `None` at the deadline.
    fn next(&self, inbox: &Receiver<News>) -> Option<News> {
        if let Some((time, _)) = self.deadline {
            return inbox
                .recv_timeout(time.saturating_duration_since(Instant::now()))
                .ok();
        }
        inbox.recv_timeout(SETTLED).ok().or_else(|| {
            resident::release_start_up_memory();
            inbox.recv().ok()
        })
    }

    fn say(&self, message: impl std::fmt::Display) {
        if !self.settings.is_quiet && !self.has_command {
            terminal::say(message);
        }
    }

    fn is_stopping(&self) -> bool {
        matches!(self.deadline, Some((_, Due::Force | Due::Kill)))
    }

    fn on_signal(&mut self, signal: i32) {
        let remote = if let Command::Running(remote) = &self.command {
            remote.clone()
        } else {
            None
        };
        if let Some(remote) = remote.clone() {
            // The guest may be paused, or hung, with the connection full.
            thread::spawn(move || remote.signal(signal));
        }
        if !signals::ENDING.contains(&signal) {
            return;
        }
        let is_impatient = signal == SIGQUIT
            || signal == SIGINT && std::mem::replace(&mut self.is_interrupted, true);
        if is_impatient {
            self.force("on request");
        } else if self.is_stopping() {
            self.say(format_args!("{} is shutting down already", self.vm.name));
        } else if remote.is_some() {
            self.start_grace();
            let api = self.vm.api.clone();
            thread::spawn(move || shutdown::wake(&api));
        } else {
            let grace = humantime::format_duration(self.settings.grace_period);
            self.say(format_args!(
                "asking {} to shut down; it has {grace}",
                self.vm.name
            ));
            self.start_grace();
            shutdown::keep_asking(&self.vm);
        }
    }

    fn start_grace(&mut self) {
        self.vm.mark_stopping();
        if !self.is_stopping() {
            self.deadline = Some((Instant::now() + self.settings.grace_period, Due::Force));
        }
    }

    fn force(&mut self, why: &str) {
        self.stop_now(
            ExitReason::ForcedStop,
            format!("was stopped by force {why}"),
        );
    }

    /// Ends a VM that has no more work. If it has nothing to lose, that counts as a power-off.
    fn wind_up(&mut self) {
        if !self.settings.keeps_disks {
            return self.stop_now(ExitReason::PowerOff, String::new());
        }
        self.start_grace();
        shutdown::keep_asking(&self.vm);
    }

    fn stop_now(&mut self, reason: ExitReason, story: String) {
        self.ending.get_or_insert((reason, story));
        if self.deadline.is_none_or(|(_, due)| due != Due::Kill) {
            self.deadline = Some((Instant::now() + FLUSH, Due::Kill));
            let api = self.vm.api.clone();
            thread::spawn(move || api.act(ActionType::PowerOff));
        }
    }

    fn on_deadline(&mut self) {
        match self.deadline.take() {
            Some((_, Due::GiveUpOnAgent)) => {
                let lines = self.serial.last_lines(LAST_LINES);
                self.command = Command::Ended(Err(anyhow!(
                    "no agent started in the guest within --agent-timeout{lines}"
                )));
                self.wind_up();
            }
            Some((_, Due::Force)) => self.force("at the end of its grace period"),
            Some((_, Due::Kill)) | None => {
                complain(
                    "the VMM did not end, and is killed; writes that the guest had not flushed may be lost",
                );
                let _ = self.vmm.signal(Signal::KILL);
            }
        }
    }

    fn on_event(&mut self, event: EventKind) {
        let name = &self.vm.name;
        match event {
            EventKind::AgentConnected { .. } if !self.is_greeted && !self.is_stopping() => {
                self.greet()
            }
            EventKind::Rebooted
                if self.settings.resets_on_panic && self.serial.boot_ended_in_panic() =>
            {
                self.stop_now(ExitReason::Panic, String::new());
            }
            EventKind::Rebooted => {
                (self.is_greeted, self.settings.guest.is_clone) = (false, false);
                self.say(format_args!("{name} is rebooting"));
            }
            EventKind::Exited {
                reason, message, ..
            } => {
                // The guest may have finished by itself just as its time ran out.
                let is_overtaken = reason == ExitReason::PowerOff
                    && matches!(self.ending, Some((ExitReason::ForcedStop, _)));
                if self.ending.is_none() || is_overtaken {
                    let story = match reason {
                        ExitReason::ForcedStop => "was stopped by force".into(),
                        _ => format!("has ended: {message}"),
                    };
                    self.ending = Some((reason, story));
                }
            }
            _ => {}
        }
    }

    /// Sets the guest up and starts the command, on a thread, since the agent may be slow.
    fn greet(&mut self) {
        self.is_greeted = true;
        let (api, guest, news) = (
            self.vm.api.clone(),
            self.settings.guest.clone(),
            self.news.clone(),
        );
        let job = match std::mem::replace(&mut self.command, Command::None) {
            Command::Waiting(job) => {
                (self.command, self.deadline) = (Command::Running(None), None);
                Some(job)
            }
            other => {
                self.command = other;
                None
            }
        };
        thread::spawn(move || {
            let prepared = guest.apply(&api);
            match job {
                Some(job) => drop(news.send(News::CommandEnded(
                    prepared.and_then(|()| job.run(&api, &news)),
                ))),
                None => prepared.unwrap_or_else(|error| complain(format_args!("{error:#}"))),
            }
        });
    }

    fn on_command_ended(&mut self, outcome: Result<Exit>) {
        terminal::restore();
        // When the guest has gone away, the VM's own end is near, and says why.
        let is_orderly = outcome
            .as_ref()
            .err()
            .is_none_or(|error| error.is::<session::NotStarted>());
        self.command = Command::Ended(outcome);
        if is_orderly {
            return self.wind_up();
        }
        self.start_grace();
        shutdown::keep_asking(&self.vm);
    }

    fn conclude(mut self, status: Option<ExitStatus>) -> Result<u8> {
        let unexplained = || {
            let how = status
                .map(|status| format!(" ({status})"))
                .unwrap_or_default();
            (ExitReason::Failure, format!("has ended: its VMM died{how}"))
        };
        let (mut reason, mut story) = self.ending.take().unwrap_or_else(unexplained);
        if reason == ExitReason::Reset
            && self.settings.resets_on_panic
            && self.serial.boot_ended_in_panic()
        {
            reason = ExitReason::Panic;
        }
        if reason == ExitReason::Panic {
            story = "has ended: the guest's kernel panicked".into();
        }
        let name = &self.vm.name;
        let console = if self.has_command {
            self.serial.last_lines(LAST_LINES)
        } else {
            String::new()
        };
        match (
            std::mem::replace(&mut self.command, Command::None),
            reason.status(),
        ) {
            (Command::Ended(Ok(exit)), status) => {
                if status != 0 && self.settings.keeps_disks {
                    complain(format_args!(
                        "the command has ended, but its disks may not be clean: {name} {story}"
                    ));
                }
                Ok(exit.shell_status())
            }
            (Command::Ended(Err(error)), 0) => Err(error),
            (Command::None, 0) => {
                self.say(format_args!("{name} has shut down"));
                Ok(0)
            }
            (_, 0) if self.is_stopping() => {
                Err(anyhow!("{name} was shut down before the command could run"))
            }
            (_, 0) => Err(anyhow!(
                "the guest stopped before the command could run{console}"
            )),
            (_, status) => {
                let console = if reason == ExitReason::ForcedStop {
                    ""
                } else {
                    &console
                };
                complain(format_args!("{name} {story}{console}"));
                Ok(status)
            }
        }
    }
}

impl Job {
    fn run(self, api: &Api, news: &Sender<News>) -> Result<Exit> {
        let Some(session) = Session::open(api, &self.request)? else {
            return session::run_whole(api, self.request, self.is_interactive);
        };
        let _ = news.send(News::CommandStarted(session.remote.clone()));
        session.attend(true)
    }
}

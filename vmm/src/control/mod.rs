//! The control thread. It owns the machine, and takes API commands and guest events from one queue.

mod drives;
mod firmware;
mod handle;
mod hold;
mod hotplug;
mod job;
mod launch;
mod migration;
mod observe;
mod raw_mode;
mod reporter;
mod snapshots;
mod updates;

use std::collections::VecDeque;
use std::io::Read;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use devices::display::{Frame, VncServer};
use devices::irq::EventNotifier;
use devices::legacy::Terminal;
use devices::lock;
use devices::mmds::Store;
use devices::thread::HealthProbe;
use rustix::event::{PollFd, PollFlags};
use spec::{CpuConfigSource, EventKind, ExitReason, VmConfig, VmState};

pub use handle::Handle;
use handle::{Command, Shared};
use hold::Hold;
pub use hold::HoldGuard;
use hotplug::Waiter;
pub use job::JobResult;
use job::RunningJob;
use migration::HandOver;
pub use observe::{DeviceMetrics, DiskMetrics, Metrics};
use raw_mode::RawMode;
use reporter::Reporter;

use crate::error::{Context, ErrorKind, Result, ensure};
use crate::host::{Access, HostResources};
use crate::machine::Machine;
use crate::seccomp::Seccomp;
use crate::{device_manager, sys};

const MAX_TEMPLATE_LEN: u64 = 1 << 20;
/// How long the end of the serial output waits for a reader that has stopped reading.
const READER_TIMEOUT: Duration = Duration::from_millis(500);

/// What the command line decides for the whole process.
pub struct Options {
    pub pci: bool,
    pub seccomp: Seccomp,
    pub mmds_size_limit: usize,
}

/// Why the VM has ended.
#[derive(Clone, Debug)]
pub struct Exit {
    pub reason: ExitReason,
    pub message: String,
    signal: Option<i32>,
}

impl Exit {
    pub fn new(reason: ExitReason, message: impl ToString) -> Self {
        Self {
            reason,
            message: message.to_string(),
            signal: None,
        }
    }

    /// Ends the process: by the signal that stopped the VM, or else with the reason's status.
    pub fn end_process(self) -> ! {
        if let Some(signal) = self.signal {
            sys::die_by(signal);
        }
        std::process::exit(self.reason.status().into())
    }
}

/// The owner of the VM: its configuration, its machine, and whatever job or hold there is.
pub struct Control {
    handle: Handle,
    inbox: Receiver<Command>,
    job: Option<RunningJob>,
    /// Commands that wait for the job to end.
    deferred: VecDeque<Command>,
    hold: Option<Hold>,
    /// The VM has been offered to another VMM to run, so this one must leave it alone.
    handed_over: Option<HandOver>,
    /// The id that was last given to a job or a hold.
    last_id: u64,
    options: Options,
    host: HostResources,
    config: Arc<VmConfig>,
    state: VmState,
    machine: Option<Machine>,
    /// That of the current machine. Events from an earlier one are dropped.
    reporter: Option<Arc<Reporter>>,
    unplug_waiters: Vec<Waiter>,
    /// The serial port's files and thread, which outlast a reboot.
    terminal: Option<Arc<Terminal>>,
    /// So does the VNC server.
    vnc: Option<Arc<VncServer>>,
    /// Of the threads of those two.
    lasting_probes: Vec<(String, HealthProbe)>,
    raw_mode: Option<RawMode>,
    exit: Option<Exit>,
}

impl Control {
    /// There is one in a process, since it takes over signals.
    pub fn new(options: Options, host: HostResources) -> Result<Self> {
        let ((commands, inbox), wakeup) = (mpsc::channel(), EventNotifier::new()?);
        sys::handle_signals(wakeup.clone())?;
        let mmds = Arc::new(Mutex::new(Store::new(options.mmds_size_limit)));
        let handle = Handle(Arc::new(Shared::new(commands, wakeup, mmds)));
        let (config, state) = (Arc::default(), VmState::NotStarted);
        Ok(Self {
            handle,
            inbox,
            job: None,
            deferred: VecDeque::new(),
            hold: None,
            handed_over: None,
            last_id: 0,
            options,
            host,
            config,
            state,
            machine: None,
            reporter: None,
            unplug_waiters: Vec::new(),
            terminal: None,
            vnc: None,
            lasting_probes: Vec::new(),
            raw_mode: None,
            exit: None,
        })
    }

    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    pub fn host(&mut self) -> &mut HostResources {
        &mut self.host
    }

    /// Serves until the VM ends. By then its disks are flushed and the `exited` event is out.
    pub fn run(mut self) -> Exit {
        let mut exit = loop {
            if let Some(signal) = sys::stop_signal() {
                let exit = Exit::new(
                    ExitReason::ForcedStop,
                    format_args!("stopped by signal {signal}"),
                );
                break Exit {
                    signal: Some(signal),
                    ..exit
                };
            }
            if let Some(exit) = self.exit.take() {
                break exit;
            }
            match self.next_deferred().or_else(|| self.inbox.try_recv().ok()) {
                Some(command) => command(&mut self),
                None => self.wait_for_command(),
            }
        };
        self.abandon_job();
        if let Err(error) = self.halt() {
            exit = Exit::new(
                ExitReason::Failure,
                format_args!("{}, and then: {error}", exit.message),
            );
        }
        if let Some(terminal) = &self.terminal {
            terminal.drain(READER_TIMEOUT);
        }
        let (reason, message) = (exit.reason, exit.message.clone());
        // Closing the VM takes the kernel some 20 ms, so this comes first.
        self.handle.emit(EventKind::Exited {
            reason,
            status: reason.status(),
            message,
        });
        exit
    }

    fn wait_for_command(&mut self) {
        let wakeup = &self.handle.0.wakeup;
        match &mut self.machine {
            Some(machine) => machine.wait(wakeup),
            None => drop(rustix::event::poll(
                &mut [PollFd::new(wakeup, PollFlags::IN)],
                None,
            )),
        }
        wakeup.clear();
    }

    /// Ends the VM without asking the guest. The first reason given stands.
    fn end(&mut self, exit: Exit) {
        self.exit.get_or_insert(exit);
    }

    /// Changes the configuration before boot. If the result is refused, nothing changes.
    pub fn configure(&mut self, change: impl FnOnce(&mut VmConfig) -> Result<()>) -> Result<()> {
        self.ensure_not_started("this cannot be changed")?;
        let mut config = VmConfig::clone(&self.config);
        change(&mut config)?;
        config.validate()?;
        self.inline_cpu_config(&mut config)?;
        let checked = device_manager::check_files(&mut self.host, &self.config, &config);
        if checked.is_ok() {
            self.set_config(config);
        }
        self.host.release_unused(&self.config);
        checked
    }

    pub fn pause(&mut self, reason: &str) -> Result<()> {
        let machine = self.machine()?;
        if self.state == VmState::Running {
            machine.pause();
            self.set_state(VmState::Paused);
            self.handle.emit(EventKind::Paused {
                reason: reason.into(),
            });
        }
        if let Some(hold) = &mut self.hold {
            hold.resume_on_release = false;
        }
        Ok(())
    }

    pub fn resume(&mut self) -> Result<()> {
        let machine = self.machine()?;
        if self.state == VmState::Paused {
            machine.resume();
            self.set_state(VmState::Running);
            self.handle.emit(EventKind::Resumed);
        }
        Ok(())
    }

    /// What the screen shows now.
    pub fn screenshot(&self) -> Result<Frame> {
        let display = self.machine()?.board.display.as_ref();
        Ok(display
            .context_as(ErrorKind::NotFound, "the VM has no display")?
            .frame())
    }

    fn inline_cpu_config(&self, config: &mut VmConfig) -> Result<()> {
        if let Some(CpuConfigSource::Path(path)) = &config.cpu_config {
            let mut text = Vec::new();
            self.host
                .open(path, Access::Read)?
                .take(MAX_TEMPLATE_LEN)
                .read_to_end(&mut text)?;
            config.cpu_config = Some(CpuConfigSource::Inline(spec::parse(&text).context(path)?));
        }
        Ok(())
    }

    /// Stops the machine, if there is one, and makes its writes durable.
    fn halt(&self) -> Result<()> {
        let Some(machine) = &self.machine else {
            return Ok(());
        };
        machine.pause();
        machine.flush()
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn machine(&self) -> Result<&Machine> {
        self.machine
            .as_ref()
            .context_as(ErrorKind::WrongState, "the VM has not been started")
    }

    fn ensure_not_started(&self, consequence: &str) -> Result<()> {
        let state = if self.state == VmState::Paused {
            "paused"
        } else {
            "running"
        };
        ensure!(
            self.state == VmState::NotStarted,
            WrongState: "the VM is {state}, so {consequence}"
        );
        Ok(())
    }

    fn set_config(&mut self, config: VmConfig) {
        self.config = Arc::new(config);
        self.set_state(self.state);
    }

    fn set_state(&mut self, state: VmState) {
        self.state = state;
        let mut published = lock(&self.handle.0.published);
        (published.state, published.config) = (state, self.config.clone());
    }
}

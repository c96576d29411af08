//! The control thread. It owns the machine, and takes API commands and guest events from one queue.

mod handle;
mod observe;
mod raw_mode;
mod reporter;
mod updates;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use devices::irq::Bell;
use devices::legacy::Terminal;
use devices::lock;
use devices::mmds::Store;
use devices::platform::Thread;
use rustix::event::{PollFd, PollFlags};
use spec::{
    CpuConfigSource, EventKind, ExitReason, SnapshotCreate, SnapshotLoad, VmConfig, VmState,
};

pub use handle::Handle;
use handle::{Job, Shared};
pub use observe::{DeviceMetrics, Metrics};
use raw_mode::RawMode;
pub use reporter::Reporter;

use crate::error::{Context, Result, ensure};
use crate::host::{Access, Host};
use crate::machine::{Machine, Parts, Restore};
use crate::seccomp::Seccomp;
use crate::{plug, snapshot, sys};

const DEFAULT_POLL_MICROS: u16 = 50;
const MAX_TEMPLATE_LEN: u64 = 1 << 20;
/// How long the end of the serial output waits for a reader that has stopped reading.
const READER_PATIENCE: Duration = Duration::from_millis(500);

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
        self.signal.into_iter().for_each(sys::die_by);
        std::process::exit(self.reason.status().into())
    }
}

pub struct Control {
    handle: Handle,
    inbox: Receiver<Job>,
    options: Options,
    host: Host,
    config: Arc<VmConfig>,
    state: VmState,
    machine: Option<Machine>,
    terminal: Option<Arc<Terminal>>,
    raw_mode: Option<RawMode>,
    exit: Option<Exit>,
}

impl Control {
    /// There is one in a process, since it takes over signals.
    pub fn new(options: Options, host: Host) -> Result<Self> {
        let ((jobs, inbox), bell) = (mpsc::channel(), Bell::new()?);
        sys::handle_signals(bell.clone())?;
        let mmds = Arc::new(Mutex::new(Store::new(options.mmds_size_limit)));
        let handle = Handle(Arc::new(Shared::new(jobs, bell, mmds)));
        let (config, state) = (Arc::default(), VmState::NotStarted);
        Ok(Self {
            handle,
            inbox,
            options,
            host,
            config,
            state,
            machine: None,
            terminal: None,
            raw_mode: None,
            exit: None,
        })
    }

    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    pub fn host(&mut self) -> &mut Host {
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
            match self.inbox.try_recv() {
                Ok(job) => job(&mut self),
                Err(_) => {
                    let bell = &self.handle.0.bell;
                    let _ = rustix::event::poll(&mut [PollFd::new(bell, PollFlags::IN)], None);
                    bell.take();
                }
            }
        };
        if let Err(error) = self.halt() {
            exit = Exit::new(
                ExitReason::Failure,
                format_args!("{}, and then: {error}", exit.message),
            );
        }
        self.terminal
            .iter()
            .for_each(|terminal| terminal.drain(READER_PATIENCE));
        let (reason, message) = (exit.reason, exit.message.clone());
        // Closing the VM takes the kernel some 20 ms, so this comes first.
        self.handle.emit(EventKind::Exited {
            reason,
            status: reason.status(),
            message,
        });
        exit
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
        let checked = plug::check(&mut self.host, &self.config, &config);
        if checked.is_ok() {
            self.set_config(config);
        }
        self.host.release_unused(&self.config);
        checked
    }

    pub fn start(&mut self) -> Result<()> {
        self.ensure_not_started("it cannot be started again")?;
        self.launch(
            self.config.clone(),
            self.options.pci,
            None,
            VmState::Running,
        )?;
        self.handle.emit(EventKind::Started);
        Ok(())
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

    /// Boots the VM afresh; a paused one stays paused. If that fails, the VM ends.
    pub fn reset(&mut self) -> Result<()> {
        let pci = self.machine()?.board.pci.is_some();
        let (halted, plugged) = (self.halt(), self.memory_hotplug_status());
        self.machine = None;
        let restarted =
            halted.and_then(|()| self.launch(self.config.clone(), pci, None, self.state));
        let restarted = restarted.and_then(|()| {
            plugged.map_or(Ok(()), |status| {
                self.request_memory(status.requested_size_mib)
            })
        });
        match &restarted {
            Ok(()) => self.handle.emit(EventKind::Rebooted),
            Err(error) => self.end(Exit::new(
                ExitReason::Failure,
                format_args!("cannot boot again: {error}"),
            )),
        }
        restarted
    }

    pub fn create_snapshot(&mut self, request: &SnapshotCreate) -> Result<()> {
        let machine = self.machine()?;
        ensure!(
            self.state == VmState::Paused,
            "the VM is running; pause it first"
        );
        let mut last_told = Instant::now();
        let mut progress = |done_bytes, total_bytes| {
            if last_told.elapsed() > Duration::from_millis(250) {
                last_told = Instant::now();
                self.handle.emit(EventKind::SnapshotProgress {
                    done_bytes,
                    total_bytes,
                });
            }
        };
        self.handle.0.snapshotting.store(true, Ordering::SeqCst);
        let created = snapshot::create(machine, &self.config, &self.host, request, &mut progress);
        self.handle.0.snapshotting.store(false, Ordering::SeqCst);
        created
    }

    pub fn load_snapshot(&mut self, request: &SnapshotLoad) -> Result<()> {
        self.ensure_not_started("a snapshot cannot be loaded")?;
        let VmConfig {
            logger,
            metrics,
            serial,
            ..
        } = VmConfig::clone(&self.config);
        let own = VmConfig {
            logger,
            metrics,
            serial,
            ..VmConfig::default()
        };
        ensure!(
            own == *self.config,
            "a snapshot cannot be loaded once a boot is being configured"
        );
        let (saved, pci, restore) = snapshot::load(&self.host, request)?;
        let config = VmConfig {
            logger: own.logger,
            metrics: own.metrics,
            serial: own.serial,
            ..saved
        };
        let state = if request.resume_vm {
            VmState::Running
        } else {
            VmState::Paused
        };
        self.launch(Arc::new(config), pci, Some(restore), state)?;
        self.handle.emit(EventKind::Started);
        if !request.resume_vm {
            self.handle.emit(EventKind::Paused {
                reason: "restored from a snapshot".into(),
            });
        }
        Ok(())
    }

    /// Lets one process load snapshot after snapshot.
    #[cfg(feature = "fuzzing")]
    pub fn forget_machine(&mut self) {
        (self.machine, self.config, self.state) = (None, Arc::default(), VmState::NotStarted);
    }

    fn launch(
        &mut self,
        config: Arc<VmConfig>,
        pci: bool,
        restore: Option<Restore>,
        state: VmState,
    ) -> Result<()> {
        let (terminal, terminal_thread) = match &self.terminal {
            Some(terminal) => (terminal.clone(), None),
            None => self
                .open_terminal(&config)
                .map(|(terminal, thread)| (terminal, Some(thread)))?,
        };
        let reporter = Arc::new(Reporter::new(self.handle()));
        let parts = Parts {
            config: &config,
            pci,
            seccomp: self.options.seccomp,
            host: &mut self.host,
            terminal: terminal.clone(),
            mmds: &self.handle.0.mmds,
            reporter: reporter.clone(),
        };
        let launched = Machine::build(parts, restore).and_then(|mut machine| {
            if state == VmState::Running {
                machine.resume();
            }
            machine.spawn_workers(terminal_thread).map(|()| machine)
        });
        let machine = launched.inspect_err(|_| {
            reporter.take_threads();
            self.host.release_unused(&self.config);
        })?;
        // Polling takes a CPU of its own, or it would hold up the very guest that it waits for.
        let has_spare_cpu =
            || std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() >= 2);
        let default_window = || {
            if has_spare_cpu() {
                DEFAULT_POLL_MICROS
            } else {
                0
            }
        };
        machine
            .poll_window
            .set_micros(config.machine.busy_poll_us.unwrap_or_else(default_window));

        let reads_stdin = config
            .serial
            .as_ref()
            .is_none_or(|serial| serial.serial_out_path.is_none());
        if reads_stdin && self.terminal.is_none() {
            self.raw_mode = RawMode::enter();
        }
        (self.terminal, self.config) = (Some(terminal), config);
        lock(&self.handle.0.published).observe(&machine);
        self.machine = Some(machine);
        self.set_state(state);
        Ok(())
    }

    fn open_terminal(&self, config: &VmConfig) -> Result<(Arc<Terminal>, Thread)> {
        let serial = config.serial.clone().unwrap_or_default();
        let (input, output) = match &serial.serial_out_path {
            Some(path) => (None, self.host.open_output(path)?),
            None => {
                let (input, output) = (
                    io::stdin().as_fd().try_clone_to_owned(),
                    io::stdout().as_fd().try_clone_to_owned(),
                );
                (input.ok().map(File::from), output?.into())
            }
        };
        Ok(Terminal::new(input, output, serial.rate_limiter)?)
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

    fn machine(&self) -> Result<&Machine> {
        self.machine.as_ref().context("the VM has not been started")
    }

    fn ensure_not_started(&self, consequence: &str) -> Result<()> {
        let state = if self.state == VmState::Paused {
            "paused"
        } else {
            "running"
        };
        ensure!(
            self.state == VmState::NotStarted,
            "the VM is {state}, so {consequence}"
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

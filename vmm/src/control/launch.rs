//! Gives the VM a machine: at boot, at a reset, from a snapshot, and from a migration.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use devices::display::VncServer;
use devices::legacy::Terminal;
use devices::lock;
use devices::thread::Thread;
use spec::{EventKind, ExitReason, SnapshotLoad, VmConfig, VmState};

use super::raw_mode::RawMode;
use super::reporter::Reporter;
use super::{Control, Exit, firmware};
use crate::error::{Result, ensure};
use crate::machine::{Machine, MachineInputs, Origin, Persistent};
use crate::snapshot;
use crate::threads::ConfinedThread;

const DEFAULT_POLL_MICROS: u16 = 50;

/// Polling takes a CPU of its own, or it would hold up the very guest that it waits for.
fn default_poll_micros() -> u16 {
    match std::thread::available_parallelism() {
        Ok(cpus) if cpus.get() >= 2 => DEFAULT_POLL_MICROS,
        _ => 0,
    }
}

impl Control {
    pub fn start(&mut self) -> Result<()> {
        self.boot(VmState::Running)
    }

    /// Starts the VM with its guest held before its first instruction.
    pub fn start_paused(&mut self) -> Result<()> {
        self.boot(VmState::Paused)?;
        self.handle.emit(EventKind::Paused {
            reason: "started paused".into(),
        });
        Ok(())
    }

    fn boot(&mut self, state: VmState) -> Result<()> {
        self.ensure_not_started("it cannot be started again")?;
        let mut config = VmConfig::clone(&self.config);
        firmware::choose(&self.host, &mut config)?;
        let origin = Origin::Boot(Persistent::new(&config, self.options.pci));
        self.launch(Arc::new(config), origin, state)?;
        self.handle.emit(EventKind::Started);
        Ok(())
    }

    /// Boots the VM afresh; a paused one stays paused. If that fails, the VM ends.
    pub fn reset(&mut self) -> Result<()> {
        self.machine()?;
        let rebooted = self.reboot();
        match &rebooted {
            Ok(()) => self.handle.emit(EventKind::Rebooted),
            Err(error) => self.end(Exit::new(
                ExitReason::Failure,
                format_args!("cannot boot again: {error}"),
            )),
        }
        rebooted
    }

    fn reboot(&mut self) -> Result<()> {
        lock(&self.handle.0.published).begin_change();
        self.halt()?;
        self.finish_unplugs_for_reset();
        // Each removal has ended a change of its own.
        lock(&self.handle.0.published).begin_change();
        let (persistent, plugged) = (self.machine()?.persistent()?, self.memory_hotplug_status());
        self.machine = None;
        self.launch(self.config.clone(), Origin::Boot(persistent), self.state)?;
        plugged.map_or(Ok(()), |status| {
            self.request_memory(status.requested_size_mib)
        })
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
            WrongState: "a snapshot cannot be loaded once a boot is being configured"
        );
        let (saved, origin) = snapshot::load(&self.host, request)?;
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
        self.launch(Arc::new(config), origin, state)?;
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
        self.join_job();
        (self.machine, self.config, self.state) = (None, Arc::default(), VmState::NotStarted);
    }

    /// With [`VmState::NotStarted`], the machine neither runs nor locks its files.
    pub(super) fn launch(
        &mut self,
        config: Arc<VmConfig>,
        origin: Origin,
        state: VmState,
    ) -> Result<()> {
        let (terminal, terminal_thread) = match &self.terminal {
            Some(terminal) => (terminal.clone(), None),
            None => self
                .open_terminal(&config)
                .map(|(terminal, thread)| (terminal, Some(thread)))?,
        };
        let vnc_socket = config
            .display
            .as_ref()
            .and_then(|it| it.vnc_socket.as_ref());
        let (vnc, vnc_thread) = match (&self.vnc, vnc_socket) {
            (None, Some(socket)) => {
                let (server, thread) = VncServer::new(self.host.listen(socket)?)?;
                (Some(server), Some(thread))
            }
            (server, _) => (server.clone(), None),
        };
        let (reporter, seccomp) = (Arc::new(Reporter::new(self.handle())), self.options.seccomp);
        let inputs = MachineInputs {
            config: &config,
            seccomp,
            host: &mut self.host,
            terminal: terminal.clone(),
            vnc: vnc.clone(),
            mmds: self.handle.0.mmds.clone(),
            events: reporter.clone(),
        };
        let launched = Machine::build(inputs, origin).and_then(|mut machine| {
            if state != VmState::NotStarted {
                machine.set_locked(true)?;
            }
            if state == VmState::Running {
                machine.resume();
            }
            let spawn = |thread| ConfinedThread::for_device(thread, seccomp);
            let lasting = terminal_thread.into_iter().chain(vnc_thread).map(spawn);
            let lasting = lasting.collect::<Vec<_>>();
            let started = machine.start_threads();
            for thread in lasting {
                let thread = thread?;
                thread.wait_until_confined();
                self.lasting_probes.push(thread.probe());
                thread.detach();
            }
            started.map(|()| machine)
        });
        let machine = launched.inspect_err(|_| self.host.release_unused(&self.config))?;
        let poll_micros = config
            .machine
            .busy_poll_us
            .unwrap_or_else(default_poll_micros);
        machine
            .devices
            .resources
            .poll_window
            .set_micros(poll_micros);

        let serial = config.serial.as_ref();
        let reads_stdin = serial.is_none_or(|serial| serial.serial_out_path.is_none());
        if reads_stdin && self.terminal.is_none() {
            self.raw_mode = RawMode::enter();
        }
        (self.terminal, self.vnc, self.config) = (Some(terminal), vnc, config);
        (self.machine, self.reporter) = (Some(machine), Some(reporter));
        self.publish_machine();
        self.set_state(state);
        // A restored guest may have let go of something just before it was saved.
        self.finish_unplugs();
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
}

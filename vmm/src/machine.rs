//! One life of a VM: from boot or restore, to power-off or reset.

use std::sync::{Arc, Mutex};

use devices::legacy::Terminal;
use devices::mmds::Store;
use devices::platform::Thread;
use devices::virtio::PollWindow;
use devices::virtio::block::Block;
use kvm_ioctls::{Kvm, VmFd};
use serde::{Deserialize, Serialize};
use spec::VmConfig;

use crate::arch::{self, Board, BoardState, Layout, VcpuState, VmState};
use crate::control::Reporter;
use crate::error::{Context, Result, ensure};
use crate::host::Host;
use crate::irq::Interrupts;
use crate::memory::{Backing, Memory};
use crate::plug::{self, Devices, SavedDevice};
use crate::seccomp::{Filter, Seccomp};
use crate::snapshot::MemorySource;
use crate::threads::Threads;
use crate::vcpu::{Buses, Vcpu};

/// All of a machine but its memory.
#[derive(Serialize, Deserialize)]
pub struct MachineState {
    pub layout: Layout,
    vm: VmState,
    vcpus: Vec<VcpuState>,
    board: BoardState,
    devices: Vec<SavedDevice>,
}

pub struct Restore {
    pub state: MachineState,
    pub memory: MemorySource,
    /// Moves the guest's clock on by the time since the snapshot.
    pub advance_clock: bool,
}

/// What a machine is built from.
pub struct Parts<'a> {
    pub config: &'a VmConfig,
    pub pci: bool,
    pub seccomp: Seccomp,
    pub host: &'a mut Host,
    pub terminal: Arc<Terminal>,
    pub mmds: &'a Arc<Mutex<Store>>,
    pub reporter: Arc<Reporter>,
}

/// Fields are dropped in order: vCPUs and devices end, their threads are joined, then memory goes.
pub struct Machine {
    pub vcpus: Vec<Vcpu>,
    pub devices: Devices,
    pub board: Board,
    pub threads: Threads,
    pub memory: Arc<Memory>,
    pub reporter: Arc<Reporter>,
    pub poll_window: PollWindow,
    layout: Layout,
    terminal: Arc<Terminal>,
    cpus: arch::Cpus,
    vm: Arc<VmFd>,
    kvm: Kvm,
    _memory_source: Option<MemorySource>,
}

impl Machine {
    /// The one way to a machine, for boot, reboot and restore. It comes out paused, and its devices'
    /// threads wait for `spawn_workers`.
    pub fn build(mut parts: Parts<'_>, restore: Option<Restore>) -> Result<Self> {
        let (config, reporter) = (parts.config, parts.reporter.clone());
        let mut threads = Threads::new(parts.seccomp);
        let buses = Buses::default();
        let spawn = |index| Vcpu::spawn(index, buses.clone(), reporter.clone(), &mut threads);
        let vcpus = (0..config.machine.vcpu_count)
            .map(spawn)
            .collect::<Result<Vec<_>>>()?;

        let (source, advance_clock, saved) = match restore {
            Some(Restore {
                state,
                memory,
                advance_clock,
            }) => (Some(memory), advance_clock, Some(state)),
            None => (None, false, None),
        };
        let (layout, saved_cpus, saved_board, saved_devices, boot) = match saved {
            Some(MachineState {
                layout,
                vm,
                vcpus,
                board,
                devices,
            }) => (layout, Some((vm, vcpus)), Some(board), Some(devices), None),
            None => {
                let boot = arch::Boot::open(parts.host, config, parts.pci)?;
                (
                    Layout::new(config, boot.firmware_len()),
                    None,
                    None,
                    None,
                    Some(boot),
                )
            }
        };

        let kvm = parts.host.kvm()?;
        let vm = Arc::new(create_vm(&kvm)?);
        let backing = match &source {
            Some(source) => source.backing(&layout)?,
            None if config.drives.iter().any(|drive| drive.socket.is_some()) => Backing::Shared,
            None => Backing::Zeroes,
        };
        let memory = Arc::new(Memory::new(
            vm.clone(),
            &config.machine,
            &layout.regions(),
            &backing,
        )?);
        source
            .iter()
            .try_for_each(|source| source.attach(&memory, &config.machine))?;
        // Adding a slot waits for an RCU grace period once there is an interrupt controller.
        for range in layout.ram.iter().chain(&layout.firmware) {
            memory
                .expose(range.clone(), true)
                .context("KVM refuses the guest's memory")?;
        }
        arch::set_up_vm(&vm)?;
        let interrupts = Arc::new(Interrupts::new(vm.clone()));

        let mut cpus = arch::Cpus::new(&kvm, config)?;
        let fds = cpus.create(&vm)?;
        let mut board = Board::new(&parts, &buses, &interrupts, saved_board)?;
        let poll_window = PollWindow::default();
        let site = plug::Site {
            layout: &layout,
            memory: &memory,
            bus: &buses.memory,
            pci: board.pci.clone(),
            interrupts: &interrupts,
            poll_window: &poll_window,
        };
        let devices = plug::all(&mut parts, site, saved_devices)?;

        if let Some(boot) = boot {
            let plan = arch::Plan {
                config,
                layout: &layout,
                devices: &devices,
                cpus: &cpus,
                pci: parts.pci,
            };
            boot.load(&plan, &memory.ram, &mut board, &fds)?;
        }
        if let Some((vm_state, vcpu_states)) = saved_cpus {
            ensure!(
                vcpu_states.len() == fds.len(),
                "the snapshot is damaged: it lacks vCPUs"
            );
            cpus.restore(&fds, &vcpu_states)?;
            vm_state.restore(&vm, advance_clock)?;
        }
        board.renew_generation_id(&layout, &memory.ram, source.is_some())?;

        vcpus.iter().zip(fds).for_each(|(vcpu, fd)| vcpu.adopt(fd));
        let (terminal, _memory_source) = (parts.terminal, source);
        Ok(Self {
            vcpus,
            devices,
            board,
            threads,
            memory,
            reporter,
            poll_window,
            layout,
            terminal,
            cpus,
            vm,
            kvm,
            _memory_source,
        })
    }

    /// The guest may be running already: what it asks of a device waits for that device's thread.
    pub fn spawn_workers(&mut self, terminal: Option<Thread>) -> Result<()> {
        let spawn =
            |threads: &mut Threads,
             Thread {
                 name,
                 role,
                 probe,
                 body,
             }| { threads.spawn(name, Filter::Worker(role), probe, body) };
        if let Some(thread) = terminal {
            spawn(&mut self.threads, thread)?;
            self.threads.detach_last();
        }
        self.reporter
            .take_threads()
            .into_iter()
            .try_for_each(|thread| spawn(&mut self.threads, thread))?;
        self.threads.wait_until_confined();
        Ok(())
    }

    pub fn resume(&self) {
        self.devices
            .iter()
            .for_each(|device| device.transport.core().resume());
        self.vcpus.iter().for_each(Vcpu::resume);
        self.terminal.connect(Some(&self.board.serial));
    }

    /// vCPUs stop first, so that nothing starts a device again.
    pub fn pause(&self) {
        self.terminal.connect(None);
        let answers: Vec<_> = self.vcpus.iter().map(Vcpu::pause).collect();
        for answer in answers {
            let _ = answer.recv();
        }
        self.devices
            .iter()
            .for_each(|device| device.transport.core().pause());
    }

    /// Flushes every drive of the paused machine, and returns the first error.
    pub fn flush(&self) -> Result<()> {
        let flush = |device: &plug::Device| match device.transport.core().device::<Block>() {
            Some(block) => block
                .flush()
                .context(format_args!("cannot flush {}", device.name)),
            None => Ok(()),
        };
        self.devices.iter().map(flush).fold(Ok(()), Result::and)
    }

    /// The machine must be paused. Devices come first, since their last act may be an interrupt.
    pub fn save(&self) -> Result<MachineState> {
        let devices = self
            .devices
            .iter()
            .map(plug::Device::save)
            .collect::<Result<_>>()?;
        let save_vcpu =
            |(index, vcpu): (usize, &Vcpu)| vcpu.call(self.cpus.saver(&self.kvm, index)?);
        Ok(MachineState {
            layout: self.layout.clone(),
            devices,
            board: self.board.save(),
            vcpus: self
                .vcpus
                .iter()
                .enumerate()
                .map(save_vcpu)
                .collect::<Result<_>>()?,
            vm: VmState::save(&self.vm)?,
        })
    }
}

fn create_vm(kvm: &Kvm) -> Result<VmFd> {
    loop {
        match kvm.create_vm() {
            Err(error) if error.errno() == libc::EINTR => {}
            vm => return vm.context("KVM cannot create a VM (is another hypervisor running?)"),
        }
    }
}

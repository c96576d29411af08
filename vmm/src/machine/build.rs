//! The one way to a machine, for boot, reboot, restore and migration.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use devices::acpi::AcpiModel;
use devices::bus::Buses;
use devices::display::VncServer;
use devices::event::EventSink;
use devices::legacy::Terminal;
use devices::mmds::Store;
use devices::state::{State, restored};
use devices::virtio::PollWindow;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use spec::{PciLayout, VmConfig};

use super::uefi::UefiFiles;
use super::{LAYOUT, Machine, TOPOLOGY, VM, vcpu_id};
use crate::arch::{self, Board, BoardInputs, Boot, Cpus, KvmState, Layout, Tsc, VcpuState};
use crate::device_manager::{DeviceConfig, DeviceManager, DeviceResources, net_id};
use crate::error::{Context, Result, ensure};
use crate::host::{Access, HostResources};
use crate::irq::Interrupts;
use crate::memory::{Backing, Memory, MemorySource};
use crate::seccomp::Seccomp;
use crate::topology::Topology;
use crate::vcpu::Vcpu;

/// Long enough for a guest to be past the part of its boot that tuning could hold up.
const TUNING_DELAY: Duration = Duration::from_secs(1);

/// What a machine is built from.
pub struct MachineInputs<'a> {
    pub config: &'a VmConfig,
    pub seccomp: Seccomp,
    pub host: &'a mut HostResources,
    pub terminal: Arc<Terminal>,
    pub vnc: Option<Arc<VncServer>>,
    pub mmds: Arc<Mutex<Store>>,
    pub events: Arc<dyn EventSink>,
}

/// How a machine comes to life.
pub enum Origin {
    Boot(Persistent),
    Restore {
        state: State,
        memory: MemorySource,
        /// Moves the guest's clocks on by the time since the snapshot.
        advance_clock: bool,
    },
    Migration {
        state: State,
        /// It has its contents already, and its VM is set up.
        memory: Arc<Memory>,
        blank_vcpus: Vec<VcpuFd>,
        /// When the state was saved, by this host's clock.
        saved_at: Instant,
    },
}

/// What a VM keeps from one boot to the next.
pub struct Persistent {
    pub topology: Topology,
    pub rtc_offset_seconds: i64,
    pub uefi_variables: Option<Vec<u8>>,
}

impl Persistent {
    /// For the first boot.
    pub fn new(config: &VmConfig, pci: bool) -> Self {
        let mut topology = Topology::new(config, pci);
        if config.machine.pci_layout == PciLayout::RootPorts {
            for interface in &config.network_interfaces {
                // If there is no room, adding the device will say so.
                let _ = topology.allocate(&net_id(&interface.iface_id));
            }
        }
        Self {
            topology,
            rtc_offset_seconds: 0,
            uefi_variables: None,
        }
    }
}

/// An [`Origin`], in the terms that all kinds have in common.
struct Plan {
    memory: Arc<Memory>,
    persistent: Persistent,
    boot: Option<Boot>,
    saved: Option<State>,
    memory_source: Option<MemorySource>,
    advance_clock: bool,
    migrated_at: Option<Instant>,
    blank_vcpus: Vec<VcpuFd>,
}

impl Plan {
    fn new(origin: Origin, config: &VmConfig, host: &mut HostResources, kvm: &Kvm) -> Result<Self> {
        match origin {
            Origin::Boot(persistent) => {
                let open = |path: &str| host.open(path, Access::Read);
                let boot = Boot::open(config, persistent.topology.is_pci(), open)?;
                let layout = Layout::new(config, boot.firmware_len());
                Ok(Self {
                    boot: Some(boot),
                    ..Self::with(
                        map_memory(host.new_vm(kvm)?, config, &layout, None)?,
                        persistent,
                    )
                })
            }
            Origin::Restore {
                mut state,
                memory: source,
                advance_clock,
            } => {
                let layout = take_layout(&mut state, config)?;
                let memory = map_memory(host.new_vm(kvm)?, config, &layout, Some(&source))?;
                Ok(Self {
                    memory_source: Some(source),
                    advance_clock,
                    ..Self::restoring(memory, state)?
                })
            }
            Origin::Migration {
                mut state,
                memory,
                blank_vcpus,
                saved_at,
            } => {
                ensure!(
                    take_layout(&mut state, config)? == memory.layout,
                    "the source has changed the layout of memory"
                );
                Ok(Self {
                    migrated_at: Some(saved_at),
                    blank_vcpus,
                    ..Self::restoring(memory, state)?
                })
            }
        }
    }

    fn with(memory: Arc<Memory>, persistent: Persistent) -> Self {
        Self {
            memory,
            persistent,
            boot: None,
            saved: None,
            memory_source: None,
            advance_clock: false,
            migrated_at: None,
            blank_vcpus: Vec::new(),
        }
    }

    fn restoring(memory: Arc<Memory>, mut state: State) -> Result<Self> {
        // The rest is in the saved state of the clock, and in the flash.
        let persistent = Persistent {
            topology: state.take(TOPOLOGY)?,
            rtc_offset_seconds: 0,
            uefi_variables: None,
        };
        Ok(Self {
            saved: Some(state),
            ..Self::with(memory, persistent)
        })
    }
}

pub(super) fn take_layout(state: &mut State, config: &VmConfig) -> Result<Layout> {
    let layout: Layout = state.take(LAYOUT)?;
    ensure!(
        layout.matches_config(config),
        "the snapshot is damaged: its memory is not laid out as its configuration says"
    );
    Ok(layout)
}

/// Gives an empty VM its memory. That comes first, because adding a slot is much slower once
/// there is an interrupt controller.
pub(super) fn map_memory(
    vm: VmFd,
    config: &VmConfig,
    layout: &Layout,
    source: Option<&MemorySource>,
) -> Result<Arc<Memory>> {
    // Firecracker has no such setting, and its clients expect a vhost-user drive to be enough.
    let is_shared =
        config.machine.shared_memory || config.drives.iter().any(|drive| drive.socket.is_some());
    let backing = match source {
        Some(source) => source.backing(&layout.regions(), is_shared)?,
        None if is_shared => Backing::Shared,
        None => Backing::Zeroes,
    };
    let memory = Memory::new(Arc::new(vm), &config.machine, layout, &backing)?;
    if let Some(source) = source {
        source.attach(&memory, &config.machine)?;
    }
    if config.has_smm() {
        arch::ensure_smm(&memory.vm)?;
    }
    for slot in layout.slots() {
        memory
            .place_slot(&slot, Some(slot.source.start))
            .context("KVM refuses the guest's memory")?;
    }
    Ok(Arc::new(memory))
}

impl Machine {
    /// The machine comes out paused and without its locks. Its devices' threads wait for
    /// `start_threads`.
    pub fn build(inputs: MachineInputs<'_>, origin: Origin) -> Result<Self> {
        let MachineInputs {
            config,
            seccomp,
            host,
            terminal,
            vnc,
            mmds,
            events,
        } = inputs;
        let (buses, indices) = (Buses::default(), 0..config.machine.vcpu_count);
        let spawn = |index| Vcpu::spawn(index, config, buses.clone(), events.clone(), seccomp);
        let vcpus = indices.clone().map(spawn).collect::<Result<Vec<_>>>()?;

        crate::affinity::keep_off(&config.machine.vcpu_affinity)?;

        let kvm = host.kvm()?;
        let mut plan = Plan::new(origin, config, host, &kvm)?;
        let (vm, memory) = (plan.memory.vm.clone(), plan.memory);
        let saved = &mut plan.saved;
        let vm_state: Option<KvmState> = restored(saved, VM)?;
        let mut cpus = Cpus::new(&kvm, config)?;
        let has_pmu = vm_state
            .as_ref()
            .map_or(cpus.has_pmu(), |state| state.has_pmu);
        let is_incoming = plan.migrated_at.is_some();
        if !is_incoming {
            arch::set_up_vm(&vm, has_pmu)?;
        }

        let age = (vm_state.as_ref().filter(|_| plan.advance_clock))
            .map_or(Duration::ZERO, KvmState::age);
        let time_skipped = || plan.migrated_at.map_or(age, |time| time.elapsed());
        let fds = match saved {
            None => {
                cpus.check_reach(&memory.layout)?;
                indices.map(|index| cpus.create(&vm, index)).collect()
            }
            Some(saved) => {
                let blanks = is_incoming.then_some(plan.blank_vcpus);
                restore_vcpus(&mut cpus, &vm, indices, saved, blanks, time_skipped)
            }
        };
        let fds = fds?;
        if let Some(state) = vm_state {
            state.restore(&vm, &Tsc::read(&fds[0])?, time_skipped())?;
        }

        let interrupts = Arc::new(Interrupts::new(vm.clone()));
        let topology = plan.persistent.topology;
        let board_inputs = BoardInputs {
            config,
            vm: &vm,
            ram: &memory.ram,
            slots: memory.clone(),
            layout: &memory.layout,
            buses: &buses,
            interrupts: &*interrupts,
            events: events.clone(),
            terminal: &terminal,
            root_ports: topology.is_pci().then(|| topology.root_ports()),
            acpi_model: (plan.boot.as_ref())
                .map_or_else(AcpiModel::default, |boot| boot.acpi_model(config)),
            video_bios: plan
                .boot
                .as_ref()
                .and_then(Boot::video_bios)
                .unwrap_or_default()
                .into(),
            rtc_offset_seconds: plan.persistent.rtc_offset_seconds,
        };
        let mut board = Board::new(&board_inputs, saved)?;
        let mut uefi = UefiFiles::open(config, host, saved.is_some(), is_incoming)?;
        if let Some(uefi) = &mut uefi {
            let variables = plan.boot.as_mut().and_then(Boot::uefi_variables);
            let kept = plan.persistent.uefi_variables;
            uefi.add_flash(&mut board, &board_inputs, variables, kept, saved)?;
        }
        // A guest that has moved is the only copy of itself, so it has no need to reseed.
        if !is_incoming {
            board.renew_generation_id(&memory.layout, &memory.ram, saved.is_some())?;
        }
        let resources = DeviceResources {
            layout: memory.layout.clone(),
            memory: memory.clone(),
            memory_bus: buses.memory.clone(),
            pci: board.pci.clone(),
            interrupts,
            events,
            mmds,
            poll_window: PollWindow::default(),
            seccomp,
        };
        let mut devices = DeviceManager::new(resources, topology);
        for device in DeviceConfig::all(config) {
            devices.add(host, config, device, saved)?;
        }

        let fw_cfg_items = match plan.boot {
            Some(boot) => {
                let kernel = uefi.as_ref().and_then(|uefi| uefi.kernel.as_ref());
                let mut machine = devices.describe(config);
                machine.fw_cfg_files =
                    arch::read_fw_cfg_files(config, |path| host.open(path, Access::Read))?;
                boot.load(&machine, &cpus, &memory.ram, &fds[0], kernel)?
            }
            None => None,
        };
        board.add_fw_cfg(fw_cfg_items, uefi.map(|uefi| uefi.into_dma(&memory)), saved)?;
        if let Some(state) = plan.saved {
            state.finish()?;
        }
        if let Some(vnc) = &vnc {
            vnc.connect_display(board.display.clone());
        }
        vcpus.iter().zip(fds).for_each(|(vcpu, fd)| vcpu.attach(fd));
        Ok(Self {
            plugged_vcpus: vcpus.len(),
            vcpus,
            buses,
            board,
            devices,
            memory,
            terminal,
            vnc,
            cpus,
            has_pmu,
            tuning: arch::tune_running_vm().map(|tune| (Instant::now() + TUNING_DELAY, tune)),
            vm,
            kvm,
            _memory_source: plan.memory_source,
        })
    }
}

/// Gives vCPUs their saved state. The target of a migration has made its `blanks` already.
fn restore_vcpus(
    cpus: &mut Cpus,
    vm: &VmFd,
    indices: Range<u8>,
    saved: &mut State,
    blanks: Option<Vec<VcpuFd>>,
    time_skipped: impl Fn() -> Duration,
) -> Result<Vec<VcpuFd>> {
    let take = |index| saved.take::<VcpuState>(&vcpu_id(index));
    let states = indices.clone().map(take).collect::<io::Result<Vec<_>>>()?;
    let blanks = match blanks {
        Some(blanks) => blanks,
        None => cpus.create_blanks(vm, indices.end, &states[0])?,
    };
    ensure!(
        blanks.len() == states.len(),
        "the source has changed the number of vCPUs"
    );
    let restore = |((index, blank), state)| cpus.restore(blank, index, state, time_skipped());
    indices.zip(blanks).zip(states).map(restore).collect()
}

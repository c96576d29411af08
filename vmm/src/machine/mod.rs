//! One life of a VM: from boot or restore, to power-off or reset.

mod arrival;
mod build;
mod images;
mod uefi;

use std::sync::Arc;
use std::time::Instant;

use devices::bus::Buses;
use devices::device::Device;
use devices::display::{InputDevices, VncServer};
use devices::irq::EventNotifier;
use devices::legacy::Terminal;
use devices::state::State;
use devices::virtio::net::Net;
use devices::virtio::tablet::Tablet;
use kvm_ioctls::{Kvm, VmFd};
use rustix::event::{PollFd, PollFlags, Timespec};

pub use arrival::Arrival;
pub use build::{MachineInputs, Origin, Persistent};
pub use images::ImageFile;

use crate::arch::{Board, Clocks, Cpus, KvmState, Tsc};
use crate::device_manager::{DeviceManager, TABLET, net_id};
use crate::error::{Context, Result};
use crate::memory::{Memory, MemorySource};
use crate::threads::ConfinedThread;
use crate::vcpu::Vcpu;

// The ids of the components that are not devices.
const LAYOUT: &str = "layout";
const TOPOLOGY: &str = "topology";
const VM: &str = "vm";

fn vcpu_id(index: u8) -> String {
    format!("vcpu:{index}")
}

/// Work on the VM that waits until a given time.
type Tuning = (Instant, fn(&VmFd));

/// A VM in KVM, with its vCPUs, memory and devices.
///
/// The fields are dropped in order. The vCPUs end first. The buses go before the devices, which
/// end only when nothing else holds them, and memory goes after all that could touch it.
pub struct Machine {
    /// Every vCPU that has been made. KVM cannot destroy one, so an unplugged one stays, paused.
    vcpus: Vec<Vcpu>,
    plugged_vcpus: usize,
    buses: Buses,
    pub board: Board,
    pub devices: DeviceManager,
    pub memory: Arc<Memory>,
    terminal: Arc<Terminal>,
    vnc: Option<Arc<VncServer>>,
    cpus: Cpus,
    has_pmu: bool,
    tuning: Option<Tuning>,
    vm: Arc<VmFd>,
    kvm: Kvm,
    _memory_source: Option<MemorySource>,
}

impl Machine {
    /// Starts the devices' threads, and waits until every thread is confined.
    pub fn start_threads(&mut self) -> Result<()> {
        self.devices.start_threads()?;
        self.vcpus
            .iter()
            .for_each(|vcpu| vcpu.thread.wait_until_confined());
        Ok(())
    }

    pub fn threads(&self) -> impl Iterator<Item = &ConfinedThread> {
        let of_devices = self.devices.iter().flat_map(|device| &device.threads);
        self.vcpus.iter().map(|vcpu| &vcpu.thread).chain(of_devices)
    }

    /// The vCPUs that the guest has.
    pub fn vcpus(&self) -> &[Vcpu] {
        &self.vcpus[..self.plugged_vcpus]
    }

    /// Plugs or unplugs vCPUs at the end. The guest is told of neither here.
    pub fn set_vcpu_count(
        &mut self,
        config: &spec::VmConfig,
        count: u8,
        is_running: bool,
    ) -> Result<()> {
        for index in self.vcpus.len() as u8..count {
            let resources = &self.devices.resources;
            let vcpu = Vcpu::spawn(
                index,
                config,
                self.buses.clone(),
                resources.events.clone(),
                resources.seccomp,
            )?;
            vcpu.attach(self.cpus.create_for_hotplug(&self.vm, index)?);
            vcpu.thread.wait_until_confined();
            self.vcpus.push(vcpu);
        }
        let (old, new) = (self.plugged_vcpus, count.into());
        self.plugged_vcpus = new;
        if new < old {
            pause_all(&self.vcpus[new..old]);
        } else if is_running {
            self.vcpus[old..new].iter().for_each(Vcpu::resume);
        }
        Ok(())
    }

    pub fn resume(&self) {
        self.all_devices().for_each(|(_, device)| device.resume());
        self.vcpus().iter().for_each(Vcpu::resume);
        self.terminal.connect(Some(&self.board.serial));
        if let Some(vnc) = &self.vnc {
            vnc.connect_input(Some(InputDevices {
                keyboard: self.board.keyboard.clone(),
                pointer: self
                    .devices
                    .with(TABLET, |it: &mut Tablet| it.pointer())
                    .ok(),
            }));
        }
    }

    /// vCPUs stop first, so that nothing starts a device again.
    pub fn pause(&self) {
        self.terminal.connect(None);
        if let Some(vnc) = &self.vnc {
            vnc.connect_input(None);
        }
        pause_all(self.vcpus());
        self.all_devices().for_each(|(_, device)| device.pause());
    }

    /// Flushes every device of the paused machine, and returns the first error.
    pub fn flush(&self) -> Result<()> {
        let flush = |(id, device): (_, &dyn Device)| {
            device.flush().context(format_args!("cannot flush {id}"))
        };
        self.all_devices().map(flush).fold(Ok(()), Result::and)
    }

    /// Takes or gives up the locks on all files of the paused machine. If one cannot be taken, none
    /// is kept.
    pub fn set_locked(&self, is_locked: bool) -> Result<()> {
        let set = |(id, device): (_, &dyn Device)| device.set_locked(is_locked).context(id);
        self.all_devices().try_for_each(set).inspect_err(|_| {
            self.all_devices()
                .for_each(|(_, device)| drop(device.set_locked(false)));
        })
    }

    /// Starts or stops logging which pages are written. It costs nothing while it is off.
    pub fn set_logging(
        &self,
        config: &spec::VmConfig,
        is_on: bool,
        is_running: bool,
    ) -> Result<()> {
        self.memory.set_logging(is_on)?;
        // vhost-net is told of the log when it starts.
        for interface in &config.network_interfaces {
            if interface.vhost_net && is_running {
                let device = &self.devices.get(&net_id(&interface.iface_id))?.device;
                device.pause();
                device.resume();
            }
        }
        Ok(())
    }

    /// Tells the network where the guest's addresses are.
    pub fn announce(&self) {
        for mut core in self.devices.iter().filter_map(|device| device.virtio()) {
            if let Some(net) = core.device::<Net>() {
                net.announce();
            }
        }
    }

    /// Saves all of the paused machine but its memory.
    pub fn save(&self) -> Result<State> {
        let mut state = State::default();
        // Devices come first, since their last act may be an interrupt.
        for (id, device) in self.all_devices() {
            device
                .save(id, &mut state)
                .context(format_args!("cannot save {id}"))?;
        }
        // Before the vCPUs' own TSCs, which a restore then finds to have moved on, and never back.
        let clocks = self.clocks()?;
        for (vcpu, index) in self.vcpus().iter().zip(0..) {
            state.put(
                &vcpu_id(index),
                &vcpu.call(self.cpus.saver(&self.kvm, index)?)?,
            );
        }
        state.put(VM, &KvmState::save(&self.vm, self.has_pmu, clocks)?);
        state.put(LAYOUT, &self.devices.resources.layout);
        state.put(TOPOLOGY, self.devices.topology());
        Ok(state)
    }

    fn clocks(&self) -> Result<Clocks> {
        Clocks::read(&self.vm, &self.vcpus[0].call(Tsc::read)?)
    }

    /// What the next boot is to keep.
    pub fn persistent(&self) -> Result<Persistent> {
        let flash = self.board.flash.as_ref();
        Ok(Persistent {
            topology: self.devices.topology().clone(),
            rtc_offset_seconds: self.board.rtc.offset_seconds(),
            uefi_variables: flash.map(|flash| flash.variables()).transpose()?,
        })
    }

    /// Sleeps until `wakeup` is signalled or a timer of the machine's is due, and serves the timer.
    pub fn wait(&mut self, wakeup: &EventNotifier) {
        let until_tuning = self
            .tuning
            .map(|(due, _)| due.saturating_duration_since(Instant::now()));
        let timeout = until_tuning.and_then(|left| Timespec::try_from(left).ok());
        let rtc = &*self.board.rtc;
        let mut watched = [
            PollFd::new(wakeup, PollFlags::IN),
            PollFd::new(rtc, PollFlags::IN),
        ];
        let _ = rustix::event::poll(&mut watched, timeout.as_ref());
        if !watched[1].revents().is_empty() {
            rtc.tick();
        }
        if let Some((_, tune)) = self.tuning.take_if(|(due, _)| *due <= Instant::now()) {
            tune(&self.vm);
        }
    }

    fn all_devices(&self) -> impl Iterator<Item = (&str, &dyn Device)> {
        let managed = self.devices.iter().map(|it| (it.id.as_str(), &*it.device));
        self.board.devices().chain(managed)
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if let Some(vnc) = &self.vnc {
            vnc.connect_input(None);
            vnc.connect_display(None);
        }
        self.devices.resources.interrupts.close();
    }
}

/// Asks all before it waits for any.
fn pause_all(vcpus: &[Vcpu]) {
    for answer in Vec::from_iter(vcpus.iter().map(Vcpu::pause)) {
        let _ = answer.recv();
    }
}

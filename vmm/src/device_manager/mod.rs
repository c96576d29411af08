//! Owns a machine's devices. Boot, restore and hotplug all go through [`DeviceManager::add`].

mod builder;
mod config;
mod console;
mod drive;
mod filesystem;
mod memory;
mod net;
mod vsock;

use std::sync::mpsc::Receiver;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use devices::device::Device;
use devices::state::State;
use devices::thread::Thread;
use devices::virtio::rng::Rng;
use devices::virtio::tablet::Tablet;
use devices::virtio::transport::{self, Core};
use devices::virtio::{DeviceContext, VirtioDevice};
use devices::watchdog::Watchdog;
use spec::VmConfig;

pub use builder::DeviceResources;
use builder::{Builder, Extras};
pub use config::*;
pub use drive::open_image;

use crate::arch::{BootDrive, MachineDescription, PciDescription};
use crate::error::{Context, ErrorKind, Result};
use crate::host::HostResources;
use crate::threads::ConfinedThread;
use crate::topology::{DeviceAddress, Topology};

/// A device with all that belongs to it.
///
/// The fields are dropped in order: the device tells its threads to end, they are joined, and then
/// the memory that they used goes.
pub struct ManagedDevice {
    pub id: String,
    pub address: DeviceAddress,
    pub device: Arc<dyn Device>,
    unstarted_threads: Receiver<Thread>,
    pub threads: Vec<ConfinedThread>,
    extras: Extras,
}

impl ManagedDevice {
    /// Locks the core of its transport, if it is a virtio device.
    pub fn virtio(&self) -> Option<MutexGuard<'_, Core>> {
        transport::core_of(&*self.device)
    }
}

/// The devices that a VM's configuration asks for, at the addresses that its topology gives them.
pub struct DeviceManager {
    /// Dropped first, because the buses in it hold the devices too.
    pub resources: DeviceResources,
    topology: Topology,
    devices: Vec<ManagedDevice>,
}

impl DeviceManager {
    pub fn new(resources: DeviceResources, topology: Topology) -> Self {
        Self {
            resources,
            topology,
            devices: Vec::new(),
        }
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    pub fn iter(&self) -> impl Iterator<Item = &ManagedDevice> {
        self.devices.iter()
    }

    pub fn get(&self, id: &str) -> Result<&ManagedDevice> {
        let found = self.iter().find(|device| device.id == id);
        found.context_as(
            ErrorKind::NotFound,
            format_args!("the VM has no device {id}"),
        )
    }

    /// Runs `job` on the virtio device `id`, which must be a `D`.
    pub fn with<D: VirtioDevice, R>(&self, id: &str, job: impl FnOnce(&mut D) -> R) -> Result<R> {
        let outcome = self
            .get(id)?
            .virtio()
            .and_then(|mut core| core.device().map(job));
        outcome.context(format_args!("{id} is not of a kind that can do this"))
    }

    /// Adds one device of `config`, taking its state out of `saved` if there is any.
    ///
    /// The device is paused, and its threads wait for `start_threads`.
    pub fn add(
        &mut self,
        host: &mut HostResources,
        config: &VmConfig,
        device: DeviceConfig<'_>,
        saved: &mut Option<State>,
    ) -> Result<&ManagedDevice> {
        let id = device.id();
        let address = self.topology.allocate(&id).context(&id)?;
        let DeviceResources {
            events,
            poll_window,
            ..
        } = &self.resources;
        let (context, unstarted_threads) =
            DeviceContext::new(id.clone(), events.clone(), poll_window.clone());
        let mut builder = Builder {
            config,
            host,
            resources: &self.resources,
            context,
            address,
            saved,
            vhost_net_in_use: self
                .iter()
                .flat_map(|other| other.extras.vhost_net.clone())
                .collect(),
            extras: Extras::default(),
        };
        let device = build(&mut builder, device)
            .inspect_err(|_| self.topology.release(&id))
            .context(&id)?;
        Ok(self.devices.push_mut(ManagedDevice {
            id,
            address,
            device,
            unstarted_threads,
            threads: Vec::new(),
            extras: builder.extras,
        }))
    }

    /// Starts the threads of the devices that have been added, and waits until they are confined.
    ///
    /// The guest may be running already: what it asks of a device waits for that device's thread.
    pub fn start_threads(&mut self) -> Result<()> {
        let mut started = Vec::new();
        for device in &mut self.devices {
            started.push(device.threads.len());
            for thread in device.unstarted_threads.try_iter() {
                device
                    .threads
                    .push(ConfinedThread::for_device(thread, self.resources.seccomp)?);
            }
        }
        for (device, first_new) in self.iter().zip(started) {
            device.threads[first_new..]
                .iter()
                .for_each(ConfinedThread::wait_until_confined);
        }
        Ok(())
    }

    /// Takes a paused device off its bus, ends its threads, and frees its files and its routes.
    pub fn remove(&mut self, id: &str) {
        for removed in self.devices.extract_if(.., |device| device.id == id) {
            match (removed.address, &self.resources.pci) {
                (DeviceAddress::Pci(address), Some(root)) => root.remove(address),
                (DeviceAddress::Mmio { base, .. }, _) => self.resources.memory_bus.remove(base),
                _ => {}
            }
            // A vCPU may be in the middle of an access. It must not be the one to drop the device,
            // since its seccomp filter does not allow that.
            while Arc::strong_count(&removed.device) > 1 {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
        self.topology.release(id);
    }

    /// What the guest's tables need to know.
    pub fn describe<'a>(&'a self, config: &'a VmConfig) -> MachineDescription<'a> {
        let (mut mmio_devices, mut fixed, mut boot_drives) = (Vec::new(), Vec::new(), Vec::new());
        let mut pmem = Vec::new();
        for (wanted, device) in DeviceConfig::all(config).zip(&self.devices) {
            let pci = match device.address {
                DeviceAddress::Pci(address) => Some(address),
                DeviceAddress::Mmio { base, pin } => {
                    mmio_devices.push((base, pin));
                    None
                }
            };
            fixed.extend(pci.filter(|_| !wanted.is_hotpluggable()));
            match (wanted, pci.zip(device.extras.boot_record)) {
                (DeviceConfig::Drive(config), Some((address, record))) => {
                    boot_drives.push(BootDrive {
                        config,
                        address,
                        record,
                    });
                }
                (DeviceConfig::Pmem(config), _) => pmem.push((pci, config.root_device)),
                _ => {}
            }
        }
        // The guest numbers them by address, which after hotplug is not the configuration's order.
        pmem.sort_by_key(|(address, _)| *address);
        let slots = self.topology.pci_slots();
        MachineDescription {
            config,
            layout: &self.resources.layout,
            mmio_devices,
            pci: self.topology.is_pci().then(|| PciDescription {
                root_ports: self.topology.root_ports(),
                hotplug_slots: slots
                    .iter()
                    .filter(|slot| !fixed.contains(slot))
                    .copied()
                    .collect(),
                slots,
            }),
            boot_drives,
            fw_cfg_files: Vec::new(),
            root_pmem_index: pmem.iter().position(|(_, is_root)| *is_root).unwrap_or(0),
        }
    }
}

fn build(builder: &mut Builder<'_>, config: DeviceConfig<'_>) -> Result<Arc<dyn Device>> {
    let virtio: Box<dyn VirtioDevice> = match config {
        DeviceConfig::Drive(config) => drive::build(builder, config)?,
        DeviceConfig::Net(config) => Box::new(net::build(builder, config)?),
        DeviceConfig::Vsock(config) => Box::new(vsock::build(builder, config)?),
        DeviceConfig::Console(config) => Box::new(console::build(builder, config)?),
        DeviceConfig::Entropy(config) => Box::new(Rng::new(builder.context.clone(), config)?),
        DeviceConfig::Balloon(config) => Box::new(memory::build_balloon(builder, config)?),
        DeviceConfig::MemoryHotplug(config) => Box::new(memory::build_mem(builder, config)?),
        DeviceConfig::Pmem(config) => Box::new(memory::build_pmem(builder, config)?),
        DeviceConfig::Tablet => Box::new(Tablet::new(builder.context.clone(), builder.saved()?)?),
        DeviceConfig::Filesystem(config) => Box::new(filesystem::build(builder, config)?),
        DeviceConfig::Watchdog => return build_watchdog(builder),
    };
    builder.attach_virtio(virtio)
}

fn build_watchdog(builder: &mut Builder<'_>) -> Result<Arc<dyn Device>> {
    let events = builder.resources.events.clone();
    let (watchdog, thread) = Watchdog::new(builder.bar_address(), events, builder.saved()?);
    builder.context.request_thread(thread);
    builder.attach_pci(watchdog)
}

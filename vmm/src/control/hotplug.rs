//! Adds devices and vCPUs to a VM that has started, and removes them once the guest has let go.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use devices::acpi::HotplugController;
use devices::lock;
use devices::pci::PciAddress;
use spec::{EventKind, VmConfig, VmState};

use super::{Control, Handle};
use crate::device_manager::{self, DeviceConfig};
use crate::error::{Context, Error, ErrorKind, Result, ensure};
use crate::topology::DeviceAddress;

/// How long the guest has to let go of something, unless the request says otherwise.
const UNPLUG_TIMEOUT: Duration = Duration::from_secs(30);

/// What a client waits for the guest to give up.
#[derive(PartialEq)]
enum Awaited {
    Device(String),
    Vcpus,
}

/// A client that is to hear how an unplug has ended. It may have stopped listening.
pub(super) struct Waiter(Awaited, Sender<Result<()>>);

impl Handle {
    /// Asks the guest to let go of a device, and waits until it has been removed.
    ///
    /// At the deadline the device is removed anyway if the request says so. Otherwise the request
    /// stands, and the device goes when the guest answers or is reset.
    pub fn unplug(&self, id: String, request: spec::Unplug) -> Result<()> {
        let (asked, force) = (id.clone(), request.force);
        let timeout = request
            .timeout_ms
            .map_or(UNPLUG_TIMEOUT, Duration::from_millis);
        let done = self.call(move |control| control.request_unplug(&asked, force))?;
        match wait(&done, timeout, &id) {
            Err(error) if force && error.kind() == ErrorKind::TimedOut => {
                self.call(move |control| {
                    // The guest may have answered since, and another device may even have the id.
                    done.try_recv()
                        .unwrap_or_else(|_| control.remove_device(&id, true))
                })
            }
            outcome => outcome,
        }
    }

    /// Plugs in vCPUs at once, or waits for the guest to give some up.
    pub fn set_vcpu_count(&self, count: u8) -> Result<()> {
        let done = self.call(move |control| control.request_vcpus(count))?;
        wait(&done, UNPLUG_TIMEOUT, "its vCPUs")
    }
}

fn wait(done: &Receiver<Result<()>>, timeout: Duration, what: &str) -> Result<()> {
    done.recv_timeout(timeout).unwrap_or_else(|error| {
        Err(match error {
            RecvTimeoutError::Disconnected => Error::with_kind(ErrorKind::WrongState, "the VM has ended"),
            RecvTimeoutError::Timeout => Error::with_kind(
                ErrorKind::TimedOut,
                format_args!(
                    "the guest did not let go of {what} in {timeout:?}; it needs a kernel with ACPI \
                     hotplug. The request stands until it answers or is reset"
                ),
            ),
        })
    })
}

impl Control {
    /// Puts a device in the configuration. If the VM has started, the device is plugged in.
    pub fn add_device(&mut self, id: &str, add: impl FnOnce(&mut VmConfig)) -> Result<()> {
        if self.state == VmState::NotStarted {
            return self.configure(|config| {
                add(config);
                Ok(())
            });
        }
        if DeviceConfig::find(&self.config, id).is_some() {
            self.ensure_not_started(&format!("{id} cannot be replaced; remove it first"))?;
        }
        let controller = self.pci_hotplug()?;
        let mut config = VmConfig::clone(&self.config);
        add(&mut config);
        config.validate()?;
        if let Err(error) = self.plug(&config, id) {
            self.host.release_unused(&self.config);
            return Err(error);
        }
        self.set_config(config);
        self.publish_machine();
        controller.announce(self.pci_address(id)?);
        self.handle
            .emit(EventKind::DeviceAdded { device: id.into() });
        Ok(())
    }

    fn plug(&mut self, config: &VmConfig, id: &str) -> Result<()> {
        let wanted = hotpluggable(config, id)?;
        let devices = &mut self.machine.as_mut().context("the VM has ended")?.devices;
        let device = &devices
            .add(&mut self.host, config, wanted, &mut None)?
            .device;
        let locked = device.set_locked(true).context(id);
        if locked.is_ok() && self.state == VmState::Running {
            device.resume();
        }
        (locked.and_then(|()| devices.start_threads())).inspect_err(|_| devices.remove(id))
    }

    fn request_unplug(&mut self, id: &str, force: bool) -> Result<Receiver<Result<()>>> {
        if self.state == VmState::NotStarted {
            DeviceConfig::find(&self.config, id).context_as(
                ErrorKind::NotFound,
                format_args!("the VM has no device {id}"),
            )?;
            self.configure(|config| {
                device_manager::remove_from(config, id);
                Ok(())
            })?;
            return Ok(answered(Ok(())));
        }
        hotpluggable(&self.config, id)?;
        let controller = self.pci_hotplug()?;
        // Firecracker's clients have the guest remove the device first, perhaps without ACPI.
        if self.machine()?.devices.get(id)?.device.is_released() {
            controller.request_eject(self.pci_address(id)?);
            return Ok(answered(self.remove_device(id, force)));
        }
        ensure!(
            force || self.state == VmState::Running,
            WrongState: "the VM is paused, so its guest cannot let go of {id}; resume it first"
        );
        controller.request_eject(self.pci_address(id)?);
        Ok(match self.state {
            VmState::Running => self.add_waiter(Awaited::Device(id.into())),
            _ => answered(self.remove_device(id, true)),
        })
    }

    fn request_vcpus(&mut self, count: u8) -> Result<Receiver<Result<()>>> {
        let mut config = VmConfig::clone(&self.config);
        if config.machine.max_vcpu_count.is_none() {
            self.ensure_not_started(
                "vcpu_count cannot be changed: it started without max_vcpu_count",
            )?;
        }
        config.machine.vcpu_count = count;
        config.validate()?;
        let controller = self.hotplug_controller()?;
        let (plugged, _) = controller.cpus();
        ensure!(
            count >= plugged || self.state == VmState::Running,
            WrongState: "the VM is paused, so its guest cannot let go of vCPUs; resume it first"
        );
        // The guest must not hear of a vCPU before it can run.
        self.apply_vcpu_count(count.max(plugged))?;
        controller.set_wanted_cpus(count);
        let done = self.add_waiter(Awaited::Vcpus);
        self.finish_unplugs();
        Ok(done)
    }

    /// Removes all that the guest has let go of. A held VM must not change, so there it waits.
    pub(super) fn finish_unplugs(&mut self) {
        let Some(controller) = self
            .hotplug_controller()
            .ok()
            .filter(|_| self.hold.is_none())
        else {
            return;
        };
        for id in self.devices_at(controller.take_ejected()) {
            // Any error has gone to the log and to those who wait.
            let _ = self.remove_device(&id, false);
        }
        let (plugged, wanted) = controller.cpus();
        let outcome = self.apply_vcpu_count(plugged);
        if plugged == wanted {
            self.answer(&Awaited::Vcpus, &outcome);
        }
    }

    /// A guest that is being reset has let go of everything. The machine is paused and flushed.
    pub(super) fn finish_unplugs_for_reset(&mut self) {
        let Ok(controller) = self.hotplug_controller() else {
            return;
        };
        for id in self.devices_at(controller.leaving()) {
            let _ = self.remove_device(&id, true);
        }
        let outcome = self.apply_vcpu_count(controller.cpus().1);
        self.answer(&Awaited::Vcpus, &outcome);
    }

    /// Flushes a device, and removes it. If the flush fails, the device stays unless `force` is set,
    /// so that the writes are not lost.
    fn remove_device(&mut self, id: &str, force: bool) -> Result<()> {
        let (controller, address) = (self.pci_hotplug()?, self.pci_address(id)?);
        let device = &self.machine()?.devices.get(id)?.device;
        device.pause();
        let flushed = device.flush().context(format_args!("cannot flush {id}"));
        if let Err(error) = &flushed {
            log::error!("{error}");
            if !force && self.state == VmState::Running {
                device.resume();
            }
        }
        if flushed.is_ok() || force {
            lock(&self.handle.0.published).begin_change();
            if let Some(machine) = &mut self.machine {
                machine.devices.remove(id);
            }
            self.publish_machine();
            self.forget_device(id);
            self.handle
                .emit(EventKind::DeviceRemoved { device: id.into() });
        }
        // The guest finds out for itself whether the device is still there.
        controller.announce(address);
        self.answer(&Awaited::Device(id.into()), &flushed);
        flushed
    }

    /// Takes a device out of the configuration, and closes what was open for it alone.
    fn forget_device(&mut self, id: &str) {
        let (old, mut new) = (self.config.clone(), VmConfig::clone(&self.config));
        device_manager::remove_from(&mut new, id);
        self.set_config(new);
        self.close_unused(&old);
    }

    /// Closes what was open for the devices of `old`, and is not needed now.
    pub(super) fn close_unused(&mut self, old: &VmConfig) {
        let names = |config| DeviceConfig::all(config).flat_map(DeviceConfig::host_names);
        let still_used = Vec::from_iter(names(&self.config));
        for name in names(old).filter(|name| !still_used.contains(name)) {
            self.host.close_lent(name);
        }
        self.host.release_unused(&self.config);
    }

    fn apply_vcpu_count(&mut self, count: u8) -> Result<()> {
        if count == self.config.machine.vcpu_count {
            return Ok(());
        }
        let machine = self.machine.as_mut().context("the VM has ended")?;
        machine.set_vcpu_count(&self.config, count, self.state == VmState::Running)?;
        let mut config = VmConfig::clone(&self.config);
        config.machine.vcpu_count = count;
        self.set_config(config);
        self.publish_machine();
        self.handle
            .emit(EventKind::VcpusChanged { vcpu_count: count });
        Ok(())
    }

    fn add_waiter(&mut self, awaited: Awaited) -> Receiver<Result<()>> {
        let (reply, done) = mpsc::channel();
        self.unplug_waiters.push(Waiter(awaited, reply));
        done
    }

    fn answer(&mut self, awaited: &Awaited, outcome: &Result<()>) {
        for Waiter(_, reply) in self
            .unplug_waiters
            .extract_if(.., |waiter| waiter.0 == *awaited)
        {
            let copy = outcome
                .as_ref()
                .map_err(|error| Error::with_kind(error.kind(), error));
            let _ = reply.send(copy.copied());
        }
    }

    fn hotplug_controller(&self) -> Result<Arc<HotplugController>> {
        self.machine()?.board.hotplug.clone().context_as(
            ErrorKind::Unsupported,
            "this guest comes from a snapshot of format 1, and has hotplug once it has rebooted",
        )
    }

    fn pci_hotplug(&self) -> Result<Arc<HotplugController>> {
        if !self.machine()?.devices.topology().is_pci() {
            self.ensure_not_started("its devices cannot be changed: hotplug needs --enable-pci")?;
        }
        self.hotplug_controller()
    }

    fn pci_address(&self, id: &str) -> Result<PciAddress> {
        match self.machine()?.devices.get(id)?.address {
            DeviceAddress::Pci(address) => Ok(address),
            DeviceAddress::Mmio { .. } => Err(Error::new(format_args!("{id} is not on PCI"))),
        }
    }

    fn devices_at(&self, addresses: impl IntoIterator<Item = PciAddress>) -> Vec<String> {
        let addresses = Vec::from_iter(addresses.into_iter().map(DeviceAddress::Pci));
        let devices = self
            .machine
            .iter()
            .flat_map(|machine| machine.devices.iter());
        let found = devices.filter(|device| addresses.contains(&device.address));
        found.map(|device| device.id.clone()).collect()
    }
}

fn hotpluggable<'a>(config: &'a VmConfig, id: &str) -> Result<DeviceConfig<'a>> {
    let device = DeviceConfig::find(config, id).context_as(
        ErrorKind::NotFound,
        format_args!("the VM has no device {id}"),
    )?;
    ensure!(
        device.is_hotpluggable(),
        "{id} is a root device or a fixed drive, so it cannot be plugged or unplugged once the VM has started"
    );
    Ok(device)
}

fn answered(outcome: Result<()>) -> Receiver<Result<()>> {
    let (reply, done) = mpsc::channel();
    let _ = reply.send(outcome);
    done
}

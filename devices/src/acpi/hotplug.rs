//! Tells the guest of PCI devices and vCPUs that come and go, and hears when it lets go of one.
//!
//! The guest's side is ACPI code that the VMM generates. On [`AcpiEvent::Hotplug`] it reads
//! notifications from here until there are none, and passes each to the kernel with `Notify`.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::{AcpiEvent, Power};
use crate::bus::{BusDevice, read_bytes, value_of};
use crate::device::Device;
use crate::event::{EventSink, MachineEvent};
use crate::lock;
use crate::pci::PciAddress;
use crate::state::{State, Versioned};

/// Something that can be plugged in and out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum HotplugTarget {
    Pci(PciAddress),
    /// By its index.
    Cpu(u8),
}

impl HotplugTarget {
    /// What stands for it in the controller's registers. It is never zero.
    pub fn number(self) -> u16 {
        u16::from_be_bytes(match self {
            Self::Pci(address) if address.behind_root_port => [2, address.devfn()],
            Self::Pci(address) => [1, address.devfn()],
            Self::Cpu(index) => [3, index],
        })
    }
}

/// The values of ACPI's `Notify`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Notification {
    DeviceCheck = 1,
    EjectRequest = 3,
}

/// The saved state of a [`HotplugController`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HotplugState {
    /// What the guest has not read yet. Each is there at most once.
    notifications: VecDeque<(HotplugTarget, Notification)>,
    /// The guest has been asked for these, and has not answered.
    requested: BTreeSet<PciAddress>,
    /// The guest has let go of these, and the VMM has not removed them yet.
    ejected: BTreeSet<PciAddress>,
    /// The guest has the vCPUs with an index below this.
    cpus: u8,
    /// It is asked for the last one, again and again, until it has no more than this.
    wanted_cpus: u8,
}

impl Versioned for HotplugState {}

impl HotplugState {
    pub fn new(cpus: u8) -> Self {
        Self {
            cpus,
            wanted_cpus: cpus,
            ..Self::default()
        }
    }

    fn notify(&mut self, target: HotplugTarget, what: Notification) {
        self.notifications.retain(|old| *old != (target, what));
        self.notifications.push_back((target, what));
    }

    fn surplus_cpu(&self) -> Option<HotplugTarget> {
        (self.cpus > self.wanted_cpus).then(|| HotplugTarget::Cpu(self.cpus - 1))
    }

    fn request_surplus_cpu(&mut self) {
        if let Some(cpu) = self.surplus_cpu() {
            self.notify(cpu, Notification::EjectRequest);
        }
    }

    /// Returns whether the guest had been asked for it. A guest cannot remove anything unasked.
    fn eject(&mut self, number: u16) -> bool {
        if self.surplus_cpu().is_some_and(|cpu| cpu.number() == number) {
            self.cpus -= 1;
            self.request_surplus_cpu();
            return true;
        }
        let is_it = |address: &PciAddress| HotplugTarget::Pci(*address).number() == number;
        let address = self.requested.extract_if(.., is_it).next();
        self.ejected.extend(address);
        address.is_some()
    }
}

/// The registers through which hotplug is announced and agreed to.
pub struct HotplugController {
    state: Mutex<HotplugState>,
    power: Arc<Power>,
    events: Arc<dyn EventSink>,
}

impl HotplugController {
    /// Reading takes the next notification: its value in the high half, and the number of its
    /// target in the low half. It is zero when there is none.
    pub const NOTIFICATION: u64 = 0;
    /// The guest writes the number of a target that it has let go of.
    pub const EJECT: u64 = 4;
    /// How many vCPUs are plugged in.
    pub const CPU_COUNT: u64 = 8;
    pub const LEN: u64 = 12;

    pub fn new(power: Arc<Power>, events: Arc<dyn EventSink>, state: HotplugState) -> Self {
        Self {
            state: Mutex::new(state),
            power,
            events,
        }
    }

    /// Has the guest look at `address`, where a device has come or gone. Any request to eject what
    /// was there is forgotten.
    pub fn announce(&self, address: PciAddress) {
        self.update(|state| {
            state.requested.remove(&address);
            state.ejected.remove(&address);
            state.notify(HotplugTarget::Pci(address), Notification::DeviceCheck);
        });
    }

    /// Asks the guest to let go of a device. The request stands until the guest does so.
    pub fn request_eject(&self, address: PciAddress) {
        self.update(|state| {
            state.requested.insert(address);
            state.notify(HotplugTarget::Pci(address), Notification::EjectRequest);
        });
    }

    /// The devices that the guest has let go of since the last call.
    pub fn take_ejected(&self) -> BTreeSet<PciAddress> {
        std::mem::take(&mut lock(&self.state).ejected)
    }

    /// The devices that are to go, whether or not the guest has answered yet.
    pub fn leaving(&self) -> BTreeSet<PciAddress> {
        let state = lock(&self.state);
        &state.requested | &state.ejected
    }

    /// How many vCPUs the guest has now, and how many it is to have.
    pub fn cpus(&self) -> (u8, u8) {
        let state = lock(&self.state);
        (state.cpus, state.wanted_cpus)
    }

    /// Announces further vCPUs, which must be running already, or asks the guest to give some up.
    pub fn set_wanted_cpus(&self, wanted: u8) {
        self.update(|state| {
            // A request that is withdrawn must not reach the guest.
            let withdrawn = state
                .surplus_cpu()
                .map(|cpu| (cpu, Notification::EjectRequest));
            state.notifications.retain(|old| Some(*old) != withdrawn);
            // The guest may have been about to eject the last one, so it looks at that one too.
            let first_to_check = state.cpus.saturating_sub(withdrawn.is_some().into());
            for index in first_to_check..wanted {
                state.notify(HotplugTarget::Cpu(index), Notification::DeviceCheck);
            }
            (state.cpus, state.wanted_cpus) = (state.cpus.max(wanted), wanted);
            state.request_surplus_cpu();
        });
    }

    fn update<T>(&self, change: impl FnOnce(&mut HotplugState) -> T) -> T {
        let mut state = lock(&self.state);
        let result = change(&mut state);
        if !state.notifications.is_empty() {
            self.power.raise(AcpiEvent::Hotplug);
        }
        result
    }
}

impl BusDevice for HotplugController {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let mut state = lock(&self.state);
        let value = match offset {
            Self::NOTIFICATION => state.notifications.pop_front().map_or(0, |(target, what)| {
                (what as u32) << 16 | u32::from(target.number())
            }),
            Self::CPU_COUNT => state.cpus.into(),
            _ => 0,
        };
        read_bytes(&value.to_le_bytes(), 0, data);
    }

    fn write(&self, offset: u64, data: &[u8]) {
        if offset == Self::EJECT && self.update(|state| state.eject(value_of(data) as u16)) {
            self.events.report(MachineEvent::Ejected);
        }
    }
}

impl Device for HotplugController {
    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        state.put(id, &*lock(&self.state));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_ejects_only_what_it_was_asked_for_and_vcpus_go_from_the_top() {
        let (address, cpu) = (PciAddress::on_root_bus(3, 0), HotplugTarget::Cpu);
        let mut state = HotplugState::new(4);
        assert!(!state.eject(HotplugTarget::Pci(address).number()));
        assert!(!state.eject(cpu(3).number()));

        state.requested.insert(address);
        state.wanted_cpus = 2;
        assert!(state.eject(HotplugTarget::Pci(address).number()));
        let answers = [2, 3, 2, 1].map(|index| state.eject(cpu(index).number()));
        assert_eq!(answers, [false, true, true, false]);
        assert_eq!((state.cpus, state.ejected), (2, [address].into()));
    }
}

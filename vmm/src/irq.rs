//! Interrupts and doorbells, on KVM's irqfd and ioeventfd.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex};

use devices::irq::{Bell, Doorbell, Doorbells, MsiMessage, MsiRouter};
use devices::lock;
use kvm_bindings::{
    KVM_IRQ_ROUTING_MSI, KvmIrqRouting, kvm_irq_routing_entry, kvm_irq_routing_msi,
};
use kvm_ioctls::{IoEventAddress::Mmio, NoDatamatch, VmFd};

use crate::arch;
use crate::error::{Context, Result};

/// The one owner of the VM's interrupt routing table.
pub struct Interrupts {
    vm: Arc<VmFd>,
    /// A route's index, after the pins, is its interrupt number.
    routes: Mutex<Vec<MsiRoute>>,
}

struct MsiRoute {
    bell: RawFd,
    message: MsiMessage,
    connected: bool,
}

impl Interrupts {
    pub fn new(vm: Arc<VmFd>) -> Self {
        Self {
            vm,
            routes: Mutex::default(),
        }
    }

    /// A bell that raises an edge on a pin of the interrupt controller.
    pub fn line(&self, pin: u32) -> Result<Bell> {
        let bell = Bell::new()?;
        self.vm
            .register_irqfd(bell.event(), pin)
            .context("cannot wire an interrupt")?;
        Ok(bell)
    }

    fn commit(&self, routes: &[MsiRoute]) -> io::Result<()> {
        let mut table = arch::pin_routes();
        table.extend(
            (arch::PINS..)
                .zip(routes)
                .map(|(gsi, MsiRoute { message, .. })| {
                    let mut entry = kvm_irq_routing_entry {
                        gsi,
                        type_: KVM_IRQ_ROUTING_MSI,
                        ..Default::default()
                    };
                    entry.u.msi = kvm_irq_routing_msi {
                        address_lo: message.address as u32,
                        address_hi: (message.address >> 32) as u32,
                        data: message.data,
                        ..Default::default()
                    };
                    entry
                }),
        );
        Ok(self
            .vm
            .set_gsi_routing(&KvmIrqRouting::from_entries(&table).map_err(io::Error::other)?)?)
    }
}

impl MsiRouter for Interrupts {
    fn connect(&self, bell: &Bell, message: MsiMessage) -> io::Result<()> {
        let mut routes = lock(&self.routes);
        let id = bell.event().as_raw_fd();
        let known = routes.iter().position(|route| route.bell == id);
        let index = known.unwrap_or_else(|| {
            routes.push(MsiRoute {
                bell: id,
                message,
                connected: false,
            });
            routes.len() - 1
        });
        if std::mem::replace(&mut routes[index].message, message) != message || known.is_none() {
            self.commit(&routes)?;
        }
        if !routes[index].connected {
            // KVM would deliver an earlier ring, but leave it in the bell.
            let pending = bell.take();
            let registered = self
                .vm
                .register_irqfd(bell.event(), arch::PINS + index as u32);
            if pending {
                bell.ring();
            }
            registered?;
            routes[index].connected = true;
        }
        Ok(())
    }

    fn disconnect(&self, bell: &Bell) -> io::Result<()> {
        for (gsi, route) in (arch::PINS..).zip(lock(&self.routes).iter_mut()) {
            if route.bell == bell.event().as_raw_fd() && route.connected {
                self.vm.unregister_irqfd(bell.event(), gsi)?;
                route.connected = false;
            }
        }
        Ok(())
    }
}

impl Doorbells for Interrupts {
    fn attach(&self, doorbell: &Doorbell) -> io::Result<()> {
        let (event, address) = (doorbell.bell.event(), Mmio(doorbell.address));
        Ok(match doorbell.value {
            Some(value) => self.vm.register_ioevent(event, &address, value),
            None => self.vm.register_ioevent(event, &address, NoDatamatch),
        }?)
    }

    fn detach(&self, doorbell: &Doorbell) -> io::Result<()> {
        let (event, address) = (doorbell.bell.event(), Mmio(doorbell.address));
        Ok(match doorbell.value {
            Some(value) => self.vm.unregister_ioevent(event, &address, value),
            None => self.vm.unregister_ioevent(event, &address, NoDatamatch),
        }?)
    }
}

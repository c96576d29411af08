//! Interrupts and I/O events, on KVM's irqfd and ioeventfd.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use devices::irq::{
    EventNotifier, InterruptController, IoEvent, IoEventRegistry, LevelIrq, MsiMessage, MsiRoute,
    MsiRouter, SharedLine,
};
use devices::lock;
use kvm_bindings::{
    KVM_IRQ_ROUTING_MSI, KvmIrqRouting, kvm_irq_routing_entry, kvm_irq_routing_msi,
};
use kvm_ioctls::{IoEventAddress::Mmio, NoDatamatch, VmFd};

use crate::arch;

/// The one owner of the VM's interrupt routing table.
pub struct Interrupts {
    vm: Arc<VmFd>,
    /// By pin.
    lines: Mutex<BTreeMap<u32, Arc<SharedLine>>>,
    /// By GSI, the number under which KVM knows an interrupt. Those of the pins come before them.
    msi_routes: Mutex<BTreeMap<u32, MsiMessage>>,
    /// The length of that, for metrics, which must not keep the VM open.
    pub route_count: Arc<AtomicUsize>,
    closing: AtomicBool,
}

impl Interrupts {
    pub fn new(vm: Arc<VmFd>) -> Self {
        Self {
            vm,
            lines: Mutex::default(),
            msi_routes: Mutex::default(),
            route_count: Arc::default(),
            closing: false.into(),
        }
    }

    /// The whole VM is about to go, so routes need not be taken down one by one, which is slow.
    pub fn close(&self) {
        self.closing.store(true, Ordering::Relaxed);
    }

    /// Points `gsi` at `message`, after choosing a free GSI if there is none yet.
    fn set_route(&self, gsi: &mut Option<u32>, message: MsiMessage) -> io::Result<u32> {
        let mut routes = lock(&self.msi_routes);
        let first_free = || (arch::PINS..).find(|gsi| !routes.contains_key(gsi));
        let chosen = gsi.or_else(first_free).expect("the numbers do not run out");
        if routes.get(&chosen) != Some(&message) {
            let others = routes.iter().filter(|(other, _)| **other != chosen);
            let all = others.chain([(&chosen, &message)]);
            let mut table = arch::pin_routes();
            table.extend(all.map(|(gsi, message)| routing_entry(*gsi, *message)));
            let table = KvmIrqRouting::from_entries(&table).map_err(io::Error::other)?;
            self.vm.set_gsi_routing(&table)?;
            // Only now, since a route that KVM refuses would otherwise spoil every later table.
            routes.insert(chosen, message);
            self.route_count.store(routes.len(), Ordering::Relaxed);
        }
        Ok(*gsi.insert(chosen))
    }
}

fn routing_entry(gsi: u32, message: MsiMessage) -> kvm_irq_routing_entry {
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
}

impl InterruptController for Interrupts {
    fn edge_triggered(&self, pin: u32) -> io::Result<EventNotifier> {
        let notifier = EventNotifier::new()?;
        self.vm.register_irqfd(notifier.eventfd(), pin)?;
        Ok(notifier)
    }

    fn level_triggered(&self, pin: u32) -> LevelIrq {
        let vm = self.vm.clone();
        let set_level = move |high| {
            if let Err(error) = vm.set_irq_line(pin, high) {
                log::warn!("cannot set interrupt pin {pin}: {error}");
            }
        };
        let mut lines = lock(&self.lines);
        lines
            .entry(pin)
            .or_insert_with(|| SharedLine::new(set_level))
            .connect()
    }
}

impl MsiRouter for Interrupts {
    fn route(self: Arc<Self>, notifier: EventNotifier) -> Box<dyn MsiRoute> {
        Box::new(IrqfdRoute {
            interrupts: self,
            notifier,
            gsi: None,
            registered: false,
        })
    }
}

/// An MSI vector as an irqfd. It takes a GSI when it is first enabled, as many never are.
struct IrqfdRoute {
    interrupts: Arc<Interrupts>,
    notifier: EventNotifier,
    gsi: Option<u32>,
    registered: bool,
}

impl MsiRoute for IrqfdRoute {
    fn enable(&mut self, message: MsiMessage) -> io::Result<()> {
        let gsi = self.interrupts.set_route(&mut self.gsi, message)?;
        if !self.registered {
            // KVM would deliver an earlier signal, but leave it in the eventfd to be seen again.
            let was_pending = self.notifier.clear();
            let outcome = self
                .interrupts
                .vm
                .register_irqfd(self.notifier.eventfd(), gsi);
            if was_pending {
                self.notifier.signal();
            }
            outcome?;
            self.registered = true;
        }
        Ok(())
    }

    fn disable(&mut self) -> io::Result<()> {
        if let Some(gsi) = self.gsi.filter(|_| self.registered) {
            self.interrupts
                .vm
                .unregister_irqfd(self.notifier.eventfd(), gsi)?;
            self.registered = false;
        }
        Ok(())
    }
}

impl Drop for IrqfdRoute {
    /// KVM's table keeps the entry until it is next replaced, but nothing can raise it.
    fn drop(&mut self) {
        let Some(gsi) = self
            .gsi
            .filter(|_| !self.interrupts.closing.load(Ordering::Relaxed))
        else {
            return;
        };
        if let Err(error) = self.disable() {
            log::warn!("cannot free an interrupt route: {error}");
        }
        let mut routes = lock(&self.interrupts.msi_routes);
        routes.remove(&gsi);
        self.interrupts
            .route_count
            .store(routes.len(), Ordering::Relaxed);
    }
}

impl IoEventRegistry for Interrupts {
    fn attach(&self, event: &IoEvent) -> io::Result<()> {
        let (eventfd, address) = (event.notifier.eventfd(), Mmio(event.address));
        Ok(match event.value {
            Some(value) => self.vm.register_ioevent(eventfd, &address, value),
            None => self.vm.register_ioevent(eventfd, &address, NoDatamatch),
        }?)
    }

    fn detach(&self, event: &IoEvent) -> io::Result<()> {
        let (eventfd, address) = (event.notifier.eventfd(), Mmio(event.address));
        Ok(match event.value {
            Some(value) => self.vm.unregister_ioevent(eventfd, &address, value),
            None => self.vm.unregister_ioevent(eventfd, &address, NoDatamatch),
        }?)
    }
}

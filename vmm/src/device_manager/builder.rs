//! Makes one device, and puts it on its bus.

use std::sync::{Arc, Mutex};

use devices::bus::Bus;
use devices::device::Device;
use devices::disk::BootRecord;
use devices::event::EventSink;
use devices::irq::InterruptController;
use devices::mmds::Store;
use devices::pci::{PciFunction, PciRoot};
use devices::state::{State, Versioned, restored};
use devices::virtio::transport::{
    self, MmioTransport, PciResources, PciTransport, TransportInputs,
};
use devices::virtio::{DeviceContext, PollWindow, VirtioDevice};
use spec::VmConfig;

use crate::arch::{self, Layout};
use crate::error::{Error, Result, ensure};
use crate::host::HostResources;
use crate::irq::Interrupts;
use crate::memory::{MappedFile, Memory};
use crate::seccomp::Seccomp;
use crate::topology::DeviceAddress;

/// The parts of a machine that its devices use.
pub struct DeviceResources {
    pub layout: Layout,
    pub memory: Arc<Memory>,
    pub memory_bus: Arc<Bus>,
    pub pci: Option<Arc<PciRoot>>,
    pub interrupts: Arc<Interrupts>,
    pub events: Arc<dyn EventSink>,
    pub mmds: Arc<Mutex<Store>>,
    pub poll_window: PollWindow,
    pub seccomp: Seccomp,
}

/// What the device manager keeps for a device, beside the device itself.
#[derive(Default)]
pub(super) struct Extras {
    /// Which of the descriptors that were lent as `/dev/vhost-net` it uses.
    pub vhost_net: Vec<usize>,
    pub mapped_file: Option<MappedFile>,
    /// Of a drive that firmware may boot from.
    pub boot_record: Option<BootRecord>,
}

/// All that the constructor of a device may need. Each kind has a file that uses this.
pub(super) struct Builder<'a> {
    pub config: &'a VmConfig,
    pub host: &'a mut HostResources,
    pub resources: &'a DeviceResources,
    pub context: Arc<DeviceContext>,
    pub address: DeviceAddress,
    pub saved: &'a mut Option<State>,
    /// The vhost-net descriptors that other devices have.
    pub vhost_net_in_use: Vec<usize>,
    pub extras: Extras,
}

impl Builder<'_> {
    /// The device's saved state, if it is being restored.
    pub fn saved<T: Versioned>(&mut self) -> Result<Option<T>> {
        Ok(restored(self.saved, &self.context.name)?)
    }

    /// A vhost-user back end must be able to map guest memory.
    pub fn ensure_shared_memory(&self) -> Result<()> {
        ensure!(
            self.resources.memory.is_shared(),
            Unsupported: "a vhost-user back end needs shared guest memory; start the VM with \
             shared_memory"
        );
        Ok(())
    }

    /// Where a PCI device is to have its BAR, unless firmware will see to that.
    pub fn bar_address(&self) -> Option<u64> {
        match (self.address, &self.resources.layout.firmware) {
            (DeviceAddress::Pci(address), None) => Some(arch::pci_bar(address)),
            _ => None,
        }
    }

    pub fn attach_pci(&self, function: impl Device + PciFunction) -> Result<Arc<dyn Device>> {
        let (DeviceAddress::Pci(address), Some(root)) = (self.address, &self.resources.pci) else {
            return Err(Error::new("it needs PCI: start the VMM with --enable-pci"));
        };
        let function = Arc::new(function);
        root.add(address, function.clone())?;
        Ok(function)
    }

    /// Puts a virtio device behind the transport that its address calls for.
    pub fn attach_virtio(&mut self, device: Box<dyn VirtioDevice>) -> Result<Arc<dyn Device>> {
        let DeviceResources {
            interrupts, memory, ..
        } = self.resources;
        let id = transport::component_id(&self.context.name);
        let inputs = TransportInputs {
            device,
            context: self.context.clone(),
            ram: memory.dma().clone(),
            io_events: interrupts.clone(),
        };
        match self.address {
            DeviceAddress::Mmio { base, pin } => {
                let irq = interrupts.edge_triggered(pin)?;
                let transport = Arc::new(MmioTransport::new(
                    inputs,
                    base,
                    irq,
                    restored(self.saved, &id)?,
                )?);
                let addresses = base..base.saturating_add(MmioTransport::LEN);
                self.resources
                    .memory_bus
                    .insert(addresses, transport.clone())?;
                Ok(transport)
            }
            DeviceAddress::Pci(address) => {
                let resources = PciResources {
                    bar_address: self.bar_address(),
                    msi: interrupts.clone(),
                    intx: interrupts.level_triggered(arch::intx_pin(address.slot)),
                };
                let transport = PciTransport::new(inputs, resources, restored(self.saved, &id)?)?;
                self.attach_pci(transport)
            }
        }
    }
}

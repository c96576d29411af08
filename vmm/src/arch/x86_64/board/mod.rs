//! The devices that a machine has without asking for them, at their fixed places.

mod optional;

use std::ops::Range;
use std::sync::Arc;

use devices::GuestRam;
use devices::acpi::{AcpiEvent, AcpiModel, HotplugController, HotplugState, Power, PowerState};
use devices::bus::{BusDevice, Buses};
use devices::device::Device;
use devices::display::BochsDisplay;
use devices::event::EventSink;
use devices::flash::Flash;
use devices::irq::InterruptController;
use devices::legacy::*;
use devices::pci::{ConfigPorts, Ecam, HostBridge, PciAddress, PciRoot, RootPort, Windows};
use devices::state::{State, restored};

use super::layout::*;
use super::write;
use crate::error::Result;

// The ids under which the devices are saved.
const SERIAL: &str = "serial";
const KEYBOARD: &str = "i8042";
const RTC: &str = "rtc";
const POWER: &str = "power";
const HOTPLUG: &str = "hotplug";
const PCI_CONFIG: &str = "pci-config";
const FW_CFG: &str = "fw-cfg";

/// What a [`Board`] is built from.
pub struct BoardInputs<'a> {
    pub config: &'a spec::VmConfig,
    pub layout: &'a Layout,
    pub buses: &'a Buses,
    pub vm: &'a Arc<kvm_ioctls::VmFd>,
    /// All of guest memory.
    pub ram: &'a Arc<GuestRam>,
    pub slots: Arc<dyn MemorySlots>,
    pub interrupts: &'a dyn InterruptController,
    pub events: Arc<dyn EventSink>,
    pub terminal: &'a Arc<Terminal>,
    /// A machine with PCI has a list of root ports, though it is mostly empty.
    pub root_ports: Option<Vec<PciAddress>>,
    /// This and the rest are for a boot. A restored machine has them in its saved state.
    pub acpi_model: AcpiModel,
    pub rtc_offset_seconds: i64,
    pub video_bios: Vec<u8>,
}

/// The chipset: serial port, keyboard, clock, ACPI registers and the PCI root complex.
pub struct Board {
    pub serial: Arc<Serial>,
    pub rtc: Arc<Rtc>,
    pub pci: Option<Arc<PciRoot>>,
    /// A guest from a snapshot of version 1 knows of none, until it reboots.
    pub hotplug: Option<Arc<HotplugController>>,
    pub keyboard: Arc<I8042>,
    pub flash: Option<Arc<Flash>>,
    pub display: Option<Arc<BochsDisplay>>,
    power: Arc<Power>,
    chipset: Chipset,
    events: Arc<dyn EventSink>,
}

/// All devices of a board that have state, with the buses that they are on.
struct Chipset {
    buses: Buses,
    devices: Vec<(String, Arc<dyn Device>)>,
}

impl Chipset {
    fn add<D: Device + BusDevice>(
        &mut self,
        id: &str,
        ports: Range<u64>,
        device: D,
    ) -> Result<Arc<D>> {
        let device = self.keep(id, device);
        self.buses.ports.insert(ports, device.clone())?;
        Ok(device)
    }

    /// For a device that has no ports.
    fn keep<D: Device>(&mut self, id: &str, device: D) -> Arc<D> {
        let device = Arc::new(device);
        self.devices.push((id.into(), device.clone()));
        device
    }
}

impl Board {
    pub fn new(inputs: &BoardInputs<'_>, saved: &mut Option<State>) -> Result<Self> {
        let BoardInputs {
            layout,
            interrupts,
            events,
            ..
        } = inputs;
        let vcpu_count = inputs.config.machine.vcpu_count;
        let mut chipset = Chipset {
            buses: inputs.buses.clone(),
            devices: Vec::new(),
        };
        let irq = interrupts.edge_triggered(SERIAL_PIN)?;
        let serial = Serial::new(irq, inputs.terminal, restored(saved, SERIAL)?)?;
        let irq = interrupts.edge_triggered(KEYBOARD_PIN)?;
        let keyboard = I8042::new(irq, events.clone(), restored(saved, KEYBOARD)?);
        let state = restored(saved, RTC)?.unwrap_or_else(|| {
            RtcState::new(vcpu_count, inputs.rtc_offset_seconds)
                .with_low_memory(layout.top_of_low_memory())
        });
        let rtc = Rtc::new(interrupts.edge_triggered(RTC_PIN)?, state)?;
        let state = restored(saved, POWER)?.unwrap_or_else(|| PowerState::new(inputs.acpi_model));
        let power = Power::new(interrupts.level_triggered(ACPI_PIN), events.clone(), state);
        let pvpanic = Arc::new(PvPanic(events.clone()));
        chipset.buses.ports.insert(PVPANIC_PORTS, pvpanic)?;

        let mut board = Self {
            serial: chipset.add(SERIAL, SERIAL_PORTS, serial)?,
            keyboard: chipset.add(KEYBOARD, KEYBOARD_PORTS, keyboard)?,
            rtc: chipset.add(RTC, RTC_PORTS, rtc)?,
            power: chipset.add(POWER, layout.power_ports(), power)?,
            pci: None,
            hotplug: None,
            flash: None,
            display: None,
            chipset,
            events: events.clone(),
        };
        let hotplug = match saved {
            Some(state) => state.take_optional(HOTPLUG)?,
            None => Some(HotplugState::new(vcpu_count)),
        };
        if let Some(state) = hotplug {
            let controller = HotplugController::new(board.power.clone(), events.clone(), state);
            board.hotplug = Some(
                board
                    .chipset
                    .add(HOTPLUG, layout.hotplug_ports(), controller)?,
            );
        }
        if let Some(root_ports) = &inputs.root_ports {
            board.add_pci(inputs, root_ports, saved)?;
        }
        if inputs.config.display.is_some() {
            board.add_display(inputs, saved)?;
        }
        Ok(board)
    }

    fn add_pci(
        &mut self,
        inputs: &BoardInputs<'_>,
        root_ports: &[PciAddress],
        saved: &mut Option<State>,
    ) -> Result<()> {
        let layout = inputs.layout;
        let windows = Windows {
            io: PCI_IO_WINDOW,
            memory32: layout.pci_windows()[0].start..IO_APIC,
            // The guest is offered a part of this that depends on the processor it boots on.
            memory64: layout.files_start..u64::MAX,
        };
        let root = Arc::new(PciRoot::new(&self.chipset.buses, windows));
        match layout.is_uefi {
            true => self.add_q35(inputs, &root, saved)?,
            false => root.add(HostBridge::ADDRESS, Arc::new(HostBridge::default()))?,
        }
        let state = restored(saved, PCI_CONFIG)?.unwrap_or_default();
        let ports = ConfigPorts::new(root.clone(), self.events.clone(), state);
        self.chipset.add(PCI_CONFIG, PCI_PORTS, ports)?;
        let memory = &self.chipset.buses.memory;
        memory.insert(layout.ecam(root_ports.len()), Arc::new(Ecam(root.clone())))?;

        for (bus, &address) in (1..).zip(root_ports) {
            let id = format!("root-port:{address}");
            let port = self.chipset.keep(&id, RootPort::new(restored(saved, &id)?));
            if saved.is_none() && layout.firmware.is_none() {
                port.assign(bus, root_port_window(address));
            }
            root.add(address, port)?;
        }
        self.pci = Some(root);
        Ok(())
    }

    /// Adds the devices through which firmware talks to the VMM, if the machine has any.
    /// `items` are those of a boot. A restored machine has them in its saved state.
    pub fn add_fw_cfg(
        &mut self,
        items: Option<FwCfgState>,
        dma: Option<FwCfgDma>,
        saved: &mut Option<State>,
    ) -> Result<()> {
        let items = match saved {
            Some(state) => state.take_optional(FW_CFG)?,
            None => items,
        };
        let Some(items) = items else {
            return Ok(());
        };
        self.chipset
            .add(FW_CFG, FW_CFG_PORTS, FwCfg::new(items, dma))?;
        let log = Arc::new(FirmwareLog::new(self.events.clone()));
        Ok(self.chipset.buses.ports.insert(FIRMWARE_LOG_PORTS, log)?)
    }

    /// Each device that has state, with its id.
    pub fn devices(&self) -> impl Iterator<Item = (&str, &dyn Device)> {
        let devices = self.chipset.devices.iter();
        devices.map(|(id, device)| (id.as_str(), &**device))
    }

    pub fn press_power_button(&self) {
        self.power.raise(AcpiEvent::PowerButton);
    }

    pub fn type_ctrl_alt_del(&self) {
        self.keyboard.type_ctrl_alt_del();
    }

    /// A guest that is told of a new id reseeds its random numbers, so that clones differ.
    pub fn renew_generation_id(
        &self,
        layout: &Layout,
        ram: &GuestRam,
        announce: bool,
    ) -> Result<()> {
        let mut id = [0; 16];
        devices::fill_random(&mut id)?;
        write(ram, layout.generation_id(), &id)?;
        if announce {
            self.power.raise(AcpiEvent::NewGeneration);
        }
        Ok(())
    }
}

//! The devices that every machine has, at their fixed places.

use std::sync::Arc;

use devices::GuestRam;
use devices::bus::Bus;
use devices::legacy::*;
use devices::pci::{ConfigPorts, Ecam, PciRoot};
use devices::platform::Platform;
use serde::{Deserialize, Serialize};
use vm_memory::{Bytes, GuestAddress};

use super::layout::*;
use crate::error::{Context, Result};
use crate::irq::Interrupts;
use crate::machine::Parts;
use crate::vcpu::Buses;

#[derive(Serialize, Deserialize)]
pub struct BoardState {
    serial: SerialState,
    keyboard: I8042State,
    rtc: RtcState,
    power: PowerState,
    pci_address: Option<u32>,
    fw_cfg: Option<FwCfgState>,
}

pub struct Board {
    pub serial: Arc<Serial>,
    pub pci: Option<Arc<PciRoot>>,
    keyboard: Arc<I8042>,
    rtc: Arc<Rtc>,
    power: Arc<Power>,
    pci_ports: Option<Arc<ConfigPorts>>,
    fw_cfg: Option<Arc<FwCfg>>,
    ports: Arc<Bus>,
    platform: Arc<dyn Platform>,
}

impl Board {
    pub fn new(
        parts: &Parts<'_>,
        buses: &Buses,
        interrupts: &Interrupts,
        saved: Option<BoardState>,
    ) -> Result<Self> {
        let (serial, keyboard, rtc, power, pci_address, fw_cfg) = match saved {
            Some(BoardState {
                serial,
                keyboard,
                rtc,
                power,
                pci_address,
                fw_cfg,
            }) => (
                Some(serial),
                Some(keyboard),
                Some(rtc),
                Some(power),
                pci_address,
                fw_cfg,
            ),
            None => Default::default(),
        };
        let platform: Arc<dyn Platform> = parts.reporter.clone();
        let pci = parts
            .pci
            .then(|| Arc::new(PciRoot::new(&buses.memory, PCI_WINDOW)));
        let mut board = Self {
            serial: Arc::new(Serial::new(
                interrupts.line(SERIAL_PIN)?,
                &parts.terminal,
                serial,
            )?),
            keyboard: Arc::new(I8042::new(
                interrupts.line(KEYBOARD_PIN)?,
                platform.clone(),
                keyboard,
            )),
            rtc: Arc::new(Rtc::new(parts.config.machine.vcpu_count, rtc)),
            power: Arc::new(Power::new(
                interrupts.line(ACPI_EVENT_PIN)?,
                platform.clone(),
                power,
            )),
            pci_ports: pci
                .clone()
                .map(|root| Arc::new(ConfigPorts::new(root, platform.clone(), pci_address))),
            pci,
            fw_cfg: None,
            ports: buses.ports.clone(),
            platform,
        };
        board.ports.insert(SERIAL_PORTS, board.serial.clone())?;
        board.ports.insert(KEYBOARD_PORTS, board.keyboard.clone())?;
        board.ports.insert(RTC_PORTS, board.rtc.clone())?;
        board.ports.insert(POWER_PORTS, board.power.clone())?;
        board
            .ports
            .insert(PVPANIC_PORTS, Arc::new(PvPanic(board.platform.clone())))?;
        if let Some((root, ports)) = board.pci.clone().zip(board.pci_ports.clone()) {
            board.ports.insert(PCI_PORTS, ports)?;
            buses.memory.insert(ECAM, Arc::new(Ecam(root)))?;
        }
        fw_cfg
            .into_iter()
            .try_for_each(|state| board.add_firmware_devices(state))?;
        Ok(board)
    }

    pub(super) fn add_firmware_devices(&mut self, state: FwCfgState) -> Result<()> {
        let fw_cfg = self.fw_cfg.insert(Arc::new(FwCfg::new(state)));
        self.ports.insert(FW_CFG_PORTS, fw_cfg.clone())?;
        Ok(self.ports.insert(
            FIRMWARE_LOG_PORTS,
            Arc::new(FirmwareLog::new(self.platform.clone())),
        )?)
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
        ram.write_slice(&id, GuestAddress(layout.generation_id()))
            .context("cannot write the generation id")?;
        if announce {
            self.power.raise(AcpiEvent::NewGeneration);
        }
        Ok(())
    }

    pub fn save(&self) -> BoardState {
        BoardState {
            serial: self.serial.save(),
            keyboard: self.keyboard.save(),
            rtc: self.rtc.save(),
            power: self.power.save(),
            pci_address: self.pci_ports.as_ref().map(|ports| ports.save()),
            fw_cfg: self.fw_cfg.as_ref().map(|fw_cfg| fw_cfg.save()),
        }
    }
}

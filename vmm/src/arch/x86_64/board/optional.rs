//! The parts of a board that only some machines have: those for UEFI, and the screen.

use std::sync::Arc;

use devices::SetVisible;
use devices::bus::BusDevice;
use devices::display::{BochsDisplay, DisplayInputs};
use devices::flash::{Flash, FlashInputs, FlashState};
use devices::pci::{HostBridge, PciRoot};
use devices::q35::{LpcBridge, Q35HostBridge, Smram};
use devices::state::{State, restored};
use kvm_bindings::kvm_msi;
use kvm_ioctls::VmFd;

use super::{Board, BoardInputs};
use crate::arch::x86_64::layout::*;
use crate::error::{Context, Result};

// The ids under which the devices are saved.
const HOST_BRIDGE: &str = "host-bridge";
const LPC: &str = "lpc";
const FLASH: &str = "flash";
const DISPLAY: &str = "display";

/// A device as it is to a vCPU that may not write to it.
struct ReadOnly(Arc<dyn BusDevice>);

impl BusDevice for ReadOnly {
    fn read(&self, offset: u64, data: &mut [u8]) {
        self.0.read(offset, data);
    }

    fn write(&self, _: u64, _: &[u8]) {}
}

/// The port by which the firmware enters System Management Mode.
///
/// Only the boot processor serves an SMI. Any other would wait a moment for it, and on a busy host
/// give up and lose the guest's request. So all of them are interrupted at once.
struct SmiPort(Arc<VmFd>);

impl BusDevice for SmiPort {
    fn read(&self, _: u64, _: &mut [u8]) {}

    fn write(&self, _: u64, _: &[u8]) {
        const TO_ALL: u32 = 0xff << 12;
        const AS_SMI: u32 = 2 << 8;
        let message = kvm_msi {
            address_lo: LOCAL_APIC as u32 | TO_ALL,
            data: AS_SMI,
            ..Default::default()
        };
        if let Err(error) = self.0.signal_msi(message) {
            log::debug!("no vCPU takes an SMI: {error}");
        }
    }
}

impl BoardInputs<'_> {
    fn visibility_of(&self, slot: Slot) -> SetVisible {
        let slots = self.slots.clone();
        Box::new(move |visible| slots.move_slot(&slot, visible.then_some(slot.source.start)))
    }
}

impl Board {
    pub(super) fn add_q35(
        &mut self,
        inputs: &BoardInputs<'_>,
        root: &Arc<PciRoot>,
        saved: &mut Option<State>,
    ) -> Result<()> {
        let smram = inputs.layout.smram.clone().map(|range| Smram {
            len: range.end - range.start,
            set_visible: inputs.visibility_of(Slot::writable(range)),
        });
        if smram.is_some() {
            let port = Arc::new(SmiPort(inputs.vm.clone()));
            self.chipset.buses.ports.insert(APM_CONTROL_PORTS, port)?;
        }
        let bridge = Q35HostBridge::new(Arc::downgrade(root), smram, restored(saved, HOST_BRIDGE)?);
        root.add(HostBridge::ADDRESS, self.chipset.keep(HOST_BRIDGE, bridge))?;

        let state = restored(saved, LPC)?.unwrap_or_default();
        let lpc = LpcBridge::new(self.events.clone(), state);
        let lpc = self.chipset.add(LPC, LpcBridge::PORTS, lpc)?;
        Ok(root.add(LpcBridge::ADDRESS, lpc)?)
    }

    /// Adds the flash of a machine that boots by UEFI. A restored one knows its `variables_len`.
    pub fn add_flash(
        &mut self,
        inputs: &BoardInputs<'_>,
        variables_len: usize,
        saved: &mut Option<State>,
    ) -> Result<Arc<Flash>> {
        let layout = inputs.layout;
        let (addresses, slot) =
            (layout.flash().zip(layout.flash_slot())).context("the machine has no flash")?;
        let is_for_smm = slot.in_smm;
        let flash_inputs = FlashInputs {
            ram: inputs.ram.clone(),
            addresses: addresses.clone(),
            set_visible: inputs.visibility_of(slot),
            events: self.events.clone(),
        };
        let state = restored(saved, FLASH)?.unwrap_or(FlashState::new(variables_len as u64));
        let flash = self.chipset.keep(FLASH, Flash::new(flash_inputs, state)?);
        let buses = &self.chipset.buses;
        if is_for_smm {
            buses.smm_memory.insert(addresses.clone(), flash.clone())?;
            buses
                .memory
                .insert(addresses, Arc::new(ReadOnly(flash.clone())))?;
        } else {
            buses.memory.insert(addresses, flash.clone())?;
        }
        Ok(self.flash.insert(flash).clone())
    }

    pub(super) fn add_display(
        &mut self,
        inputs: &BoardInputs<'_>,
        saved: &mut Option<State>,
    ) -> Result<()> {
        let root =
            (self.pci.as_ref()).context("a display needs PCI: start the VMM with --enable-pci")?;
        let slots = inputs.slots.clone();
        let display_inputs = DisplayInputs {
            ram: inputs.ram.clone(),
            video_bios: inputs.video_bios.clone(),
            frame_buffer: FRAME_BUFFER.start,
            move_slot: Box::new(move |to| slots.move_slot(&Slot::writable(FRAME_BUFFER), to)),
            bar_address: (inputs.layout.firmware.is_none()).then_some(FRAME_BUFFER.start),
        };
        let display = BochsDisplay::new(display_inputs, restored(saved, DISPLAY)?);
        let display = self.chipset.keep(DISPLAY, display);
        root.add(DISPLAY_ADDRESS, display.clone())?;
        self.display = Some(display);
        Ok(())
    }
}

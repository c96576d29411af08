//! What KVM keeps for the VM as a whole: interrupt controllers, the timer and the clock.

use kvm_bindings::*;
use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};

use super::layout::{KVM_PAGES, PINS};
use crate::error::{Context, Result, ensure};

const CHIPS: [u32; 3] = [
    KVM_IRQCHIP_PIC_MASTER,
    KVM_IRQCHIP_PIC_SLAVE,
    KVM_IRQCHIP_IOAPIC,
];

/// Must come before the first vCPU is created.
pub fn set_up_vm(vm: &VmFd) -> Result<()> {
    vm.set_identity_map_address(KVM_PAGES.start)
        .context("KVM_SET_IDENTITY_MAP_ADDR")?;
    vm.set_tss_address(KVM_PAGES.start as usize + 0x1000)
        .context("KVM_SET_TSS_ADDR")?;
    vm.create_irq_chip()
        .context("KVM cannot create an interrupt controller")?;
    let pit = kvm_pit_config {
        flags: KVM_PIT_SPEAKER_DUMMY,
        ..Default::default()
    };
    vm.create_pit2(pit).context("KVM cannot create a timer")
}

/// The routes that KVM starts with. A new routing table must repeat them.
pub fn pin_routes() -> Vec<kvm_irq_routing_entry> {
    let route = |gsi, irqchip, pin| {
        let mut entry = kvm_irq_routing_entry {
            gsi,
            type_: KVM_IRQ_ROUTING_IRQCHIP,
            ..Default::default()
        };
        entry.u.irqchip = kvm_irq_routing_irqchip { irqchip, pin };
        entry
    };
    let pics = (0..16).map(|gsi| route(gsi, CHIPS[gsi as usize / 8], gsi % 8));
    (0..PINS)
        .map(|gsi| route(gsi, KVM_IRQCHIP_IOAPIC, gsi))
        .chain(pics)
        .collect()
}

#[derive(Serialize, Deserialize)]
pub struct VmState {
    chips: [kvm_irqchip; 3],
    pit: kvm_pit_state2,
    clock_ns: u64,
    /// The host's wall clock at that moment.
    realtime_ns: u64,
}

fn realtime_ns() -> u64 {
    std::time::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_nanos() as u64
}

impl VmState {
    pub fn save(vm: &VmFd) -> Result<Self> {
        let mut chips = CHIPS.map(|chip_id| kvm_irqchip {
            chip_id,
            ..Default::default()
        });
        chips
            .iter_mut()
            .try_for_each(|chip| vm.get_irqchip(chip))
            .context("KVM_GET_IRQCHIP")?;
        Ok(Self {
            chips,
            pit: vm.get_pit2().context("KVM_GET_PIT2")?,
            clock_ns: vm.get_clock().context("KVM_GET_CLOCK")?.clock,
            realtime_ns: realtime_ns(),
        })
    }

    /// Comes after the vCPUs, whose local APICs the I/O APIC may deliver to.
    pub fn restore(&self, vm: &VmFd, advance_clock: bool) -> Result<()> {
        ensure!(
            self.chips.iter().map(|chip| chip.chip_id).eq(CHIPS),
            "the snapshot is damaged"
        );
        self.chips
            .iter()
            .try_for_each(|chip| vm.set_irqchip(chip))
            .context("KVM_SET_IRQCHIP")?;
        vm.set_pit2(&self.pit).context("KVM_SET_PIT2")?;
        let gap = if advance_clock {
            realtime_ns().saturating_sub(self.realtime_ns)
        } else {
            0
        };
        let clock = kvm_clock_data {
            clock: self.clock_ns.saturating_add(gap),
            ..Default::default()
        };
        vm.set_clock(&clock).context("KVM_SET_CLOCK")
    }
}

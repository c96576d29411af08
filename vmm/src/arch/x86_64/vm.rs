//! What KVM keeps for the VM as a whole: interrupt controllers, the timer and the clock.

use std::time::{Duration, UNIX_EPOCH};

use devices::state::Versioned;
use kvm_bindings::*;
use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};

use super::clock::{self, Clocks, Tsc};
use super::layout::{KVM_PAGES, PINS};
use super::{cpuid, sys};
use crate::error::{Context, Result, ensure};

const CHIPS: [u32; 3] = [
    KVM_IRQCHIP_PIC_MASTER,
    KVM_IRQCHIP_PIC_SLAVE,
    KVM_IRQCHIP_IOAPIC,
];

/// Must come before the first vCPU is created.
pub fn set_up_vm(vm: &VmFd, has_pmu: bool) -> Result<()> {
    if !has_pmu {
        disable_pmu(vm)?;
    }
    vm.set_identity_map_address(KVM_PAGES.start)
        .context("KVM_SET_IDENTITY_MAP_ADDR")?;
    vm.set_tss_address(KVM_PAGES.start as usize + 0x1000)
        .context("KVM_SET_TSS_ADDR")?;
    vm.create_irq_chip()
        .context("KVM cannot create an interrupt controller")?;
    mask_pic(vm)?;
    let pit = kvm_pit_config {
        flags: KVM_PIT_SPEAKER_DUMMY,
        ..Default::default()
    };
    vm.create_pit2(pit).context("KVM cannot create a timer")
}

pub fn ensure_smm(vm: &VmFd) -> Result<()> {
    ensure!(
        vm.check_extension_raw(KVM_CAP_X86_SMM.into()) > 0,
        Unsupported: "Secure Boot needs System Management Mode, which this host's KVM lacks"
    );
    Ok(())
}

/// KVM's PIC starts unmasked, and delivers pin N as vector N, which is a processor exception. A
/// kernel that boots without firmware may enable interrupts before it has touched the PIC, so a
/// device that raised its pin early would crash it.
fn mask_pic(vm: &VmFd) -> Result<()> {
    // The second PIC is behind one of this one's pins.
    let mut chip = kvm_irqchip {
        chip_id: KVM_IRQCHIP_PIC_MASTER,
        ..Default::default()
    };
    chip.chip.pic = kvm_pic_state {
        imr: 0xff,
        // The pins that can be made level-triggered, as KVM has them.
        elcr_mask: 0xf8,
        ..Default::default()
    };
    vm.set_irqchip(&chip).context("KVM cannot mask the PIC")
}

/// Hiding the PMU from CPUID is not enough: AMD's first four counters have no feature bit.
fn disable_pmu(vm: &VmFd) -> Result<()> {
    // The answer is zero before Linux 5.18, and on a host that gives no guest a PMU.
    if vm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) as u32 & KVM_PMU_CAP_DISABLE == 0 {
        return Ok(());
    }
    let request = kvm_enable_cap {
        cap: KVM_CAP_PMU_CAPABILITY,
        args: [KVM_PMU_CAP_DISABLE.into(), 0, 0, 0],
        ..Default::default()
    };
    vm.enable_cap(&request)
        .context("KVM cannot turn the PMU off")
}

/// Set-up that this host needs but that is too slow to come before the start, if there is any.
///
/// While the PIT re-injects missed ticks, KVM keeps AMD's hardware interrupt delivery, AVIC, off.
/// Switching that waits for two grace periods in the kernel.
pub fn tune_running_vm() -> Option<fn(&VmFd)> {
    cpuid::host_has_amd_v().then_some(|vm| {
        if let Err(error) = sys::disable_pit_reinjection(vm) {
            log::warn!("the PIT keeps AVIC off: {error}");
        }
    })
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

/// The saved state of the interrupt controllers, the timer and the clock.
#[derive(Serialize, Deserialize)]
pub struct KvmState {
    pub has_pmu: bool,
    chips: [kvm_irqchip; 3],
    pit: kvm_pit_state2,
    clock_ns: u64,
    /// The host's wall clock at that moment.
    realtime_ns: u64,
    /// The first vCPU's TSC at that moment. Files of version 1 lack it.
    #[serde(default)]
    tsc: Option<u64>,
}

impl Versioned for KvmState {}

fn realtime_ns() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

impl KvmState {
    pub fn save(vm: &VmFd, has_pmu: bool, clocks: Clocks) -> Result<Self> {
        let mut chips = CHIPS.map(|chip_id| kvm_irqchip {
            chip_id,
            ..Default::default()
        });
        chips
            .iter_mut()
            .try_for_each(|chip| vm.get_irqchip(chip))
            .context("KVM_GET_IRQCHIP")?;
        Ok(Self {
            has_pmu,
            chips,
            pit: vm.get_pit2().context("KVM_GET_PIT2")?,
            clock_ns: clocks.kvmclock_ns,
            realtime_ns: realtime_ns(),
            tsc: Some(clocks.tsc),
        })
    }

    /// How long ago it was saved, by the wall clock.
    pub fn age(&self) -> Duration {
        Duration::from_nanos(realtime_ns().saturating_sub(self.realtime_ns))
    }

    /// Comes after the vCPUs, whose local APICs the I/O APIC may deliver to. kvmclock moves on
    /// by as much as their `tsc` has, or if that is not known, by `time_skipped`.
    pub fn restore(&self, vm: &VmFd, tsc: &Tsc, time_skipped: Duration) -> Result<()> {
        ensure!(
            self.chips.iter().map(|chip| chip.chip_id).eq(CHIPS),
            "the snapshot is damaged"
        );
        self.chips
            .iter()
            .try_for_each(|chip| vm.set_irqchip(chip))
            .context("KVM_SET_IRQCHIP")?;
        vm.set_pit2(&self.pit).context("KVM_SET_PIT2")?;
        clock::set_kvmclock(vm, || {
            let passed = self.tsc.and_then(|saved| tsc.since(saved));
            (self.clock_ns).saturating_add(passed.unwrap_or(time_skipped).as_nanos() as u64)
        })
    }
}

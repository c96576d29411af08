//! Creates, saves and restores vCPUs.

use std::sync::Mutex;
use std::time::Duration;

use devices::lock;
use devices::state::Versioned;
use kvm_bindings::*;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use spec::CpuConfig;

use super::cpu_topology::CpuTopology;
use super::{Layout, cpu_model, cpuid, msr, sys};
use crate::error::{Context, ErrorKind, Result, ensure};

const FAST_STRINGS: u64 = 1;
const MTRRS_ON_WRITE_BACK: u64 = 1 << 11 | 6;
const NO_TSC_FREQUENCY: &str = "this host cannot give the guest its TSC frequency";

/// The saved state of one vCPU. KVM's structures are saved as their bytes, which never change.
#[derive(Serialize, Deserialize)]
pub struct VcpuState {
    cpuid: Vec<kvm_cpuid_entry2>,
    tsc_khz: u32,
    mp_state: kvm_mp_state,
    regs: kvm_regs,
    sregs: kvm_sregs,
    xsave: kvm_xsave,
    xcrs: kvm_xcrs,
    debug_regs: kvm_debugregs,
    lapic: kvm_lapic_state,
    msrs: Vec<(u32, u64)>,
    events: kvm_vcpu_events,
}

impl Versioned for VcpuState {}

impl VcpuState {
    /// The same for a VM that has no memory, in which KVM's own MSRs would point at nothing.
    pub fn without_memory(mut self) -> Self {
        self.msrs.retain(|(index, _)| !msr::is_paravirtual(*index));
        self
    }

    fn msr(&self, index: u32) -> Option<u64> {
        self.msrs.iter().find(|msr| msr.0 == index).map(|msr| msr.1)
    }

    fn arch_capabilities(&self) -> Option<u64> {
        let index = msr::ARCH_CAPABILITIES;
        self.msr(index)
            .filter(|_| msr::is_visible(index, &self.cpuid))
    }

    /// KVM itself treats a difference of 250 ppm as none.
    fn has_other_tsc_frequency(&self, blank: &VcpuFd) -> Result<bool> {
        let khz = blank.get_tsc_khz().context("KVM_GET_TSC_KHZ")?;
        Ok(khz.abs_diff(self.tsc_khz) > self.tsc_khz / 4000)
    }

    fn read(vcpu: &VcpuFd, cpuid: Vec<kvm_cpuid_entry2>, msrs: &[u32]) -> Result<Self> {
        let read = || -> std::result::Result<_, kvm_ioctls::Error> {
            Ok(Self {
                cpuid,
                // First, since reading it makes KVM take a pending INIT or SIPI.
                mp_state: vcpu.get_mp_state()?,
                tsc_khz: vcpu.get_tsc_khz()?,
                regs: vcpu.get_regs()?,
                sregs: vcpu.get_sregs()?,
                xsave: vcpu.get_xsave()?,
                xcrs: vcpu.get_xcrs()?,
                debug_regs: vcpu.get_debug_regs()?,
                lapic: vcpu.get_lapic()?,
                msrs: Vec::new(),
                events: vcpu.get_vcpu_events()?,
            })
        };
        let mut state = read().context("cannot read a vCPU's state")?;
        state.msrs = msr::read(vcpu, msrs)?;
        // A timer that fired after the APIC was read would be lost. One too many is harmless.
        let tsc = state.msr(msr::TSC).unwrap_or(1);
        if let Some(unset) = state
            .msrs
            .iter_mut()
            .find(|it| **it == (msr::TSC_DEADLINE, 0))
        {
            unset.1 = tsc;
        }
        Ok(state)
    }

    fn write(&self, vcpu: &VcpuFd, time_skipped: Duration) -> Result<()> {
        let write = || {
            vcpu.set_mp_state(self.mp_state)?;
            vcpu.set_regs(&self.regs)?;
            // The APIC's base is among these, so they come before the APIC.
            vcpu.set_sregs(&self.sregs)?;
            sys::set_xsave(vcpu, &self.xsave)?;
            vcpu.set_xcrs(&self.xcrs)?;
            vcpu.set_debug_regs(&self.debug_regs)?;
            // KVM ignores the TSC deadline unless the APIC's timer is in that mode.
            vcpu.set_lapic(&self.lapic)
        };
        write().context("KVM refuses a vCPU's saved state")?;

        // Linux prefers the TSC to kvmclock where it is stable, so both must skip the same time.
        let cycles_skipped = (time_skipped.as_micros() * u128::from(self.tsc_khz) / 1000) as u64;
        let advanced = |&(index, value): &(u32, u64)| match index {
            msr::TSC => (index, value.wrapping_add(cycles_skipped)),
            _ => (index, value),
        };
        // Files of version 1 hold MSRs that the guest never had.
        let visible = self
            .msrs
            .iter()
            .filter(|it| msr::is_visible(it.0, &self.cpuid));
        msr::write(vcpu, &visible.map(advanced).collect::<Vec<_>>())?;

        // Last, since setting the registers clears a pending exception.
        vcpu.set_vcpu_events(&self.events)
            .context("KVM refuses a vCPU's saved events")?;
        sys::notify_paused(vcpu);
        Ok(())
    }
}

/// The CPUID leaves that KVM can give a guest on this host.
///
/// KVM is asked once in a process, because in a nested host each of the many leaves costs an exit.
pub fn supported_cpuid(kvm: &Kvm) -> Result<Vec<kvm_cpuid_entry2>> {
    static LEAVES: Mutex<Vec<kvm_cpuid_entry2>> = Mutex::new(Vec::new());
    let mut leaves = lock(&LEAVES);
    if leaves.is_empty() {
        let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES);
        *leaves = supported
            .context("KVM_GET_SUPPORTED_CPUID")?
            .as_slice()
            .into();
    }
    Ok(leaves.clone())
}

/// The processor model of a VM, from which each of its vCPUs is made.
pub struct Cpus {
    pub(super) topology: CpuTopology,
    template: CpuConfig,
    /// What all vCPUs have in common. After a restore, it is what the guest has seen before.
    pub(super) cpuid: Vec<kvm_cpuid_entry2>,
    /// Whether the restored vCPUs have another TSC frequency than a new one would get.
    has_foreign_tsc: bool,
    /// What the restored vCPUs have been told of the processor's flaws.
    arch_capabilities: Option<u64>,
}

impl Cpus {
    pub fn new(kvm: &Kvm, config: &spec::VmConfig) -> Result<Self> {
        let mut cpuid = cpuid::common(&supported_cpuid(kvm)?);
        let template =
            config.cpu_template(|leaf, index| Some(cpuid::find(&cpuid, leaf, index)?.edx));
        let needed = template.kvm_capabilities.iter();
        for name in needed.filter(|name| !name.starts_with('!')) {
            let number = name
                .parse()
                .context(format_args!("cpu-config: the KVM capability {name:?}"))?;
            ensure!(
                kvm.check_extension_raw(number) > 0,
                Unsupported: "cpu-config: this host lacks KVM capability {name}"
            );
        }
        if let (Some(name), None) = (&config.machine.cpu_template, &config.cpu_config) {
            cpu_model::apply(&mut cpuid, name)?;
        }
        cpuid::apply_template(&mut cpuid, &template)?;
        Ok(Self {
            topology: CpuTopology::new(&config.machine)?,
            template,
            cpuid,
            has_foreign_tsc: false,
            arch_capabilities: None,
        })
    }

    /// Whether the guest is promised performance counters, which only a template can do.
    pub fn has_pmu(&self) -> bool {
        msr::has_pmu(&self.cpuid)
    }

    /// Refuses RAM that lies beyond the guest's physical addresses.
    pub fn check_reach(&self, layout: &Layout) -> Result<()> {
        let bits = cpuid::physical_address_bits(&self.cpuid);
        ensure!(
            layout.ram.iter().all(|range| (range.end - 1).ilog2() < bits),
            Unsupported: "the guest's processor has {bits} address bits, too few for that much memory"
        );
        Ok(())
    }

    /// Makes a vCPU as firmware would leave it.
    pub fn create(&self, vm: &VmFd, index: u8) -> Result<VcpuFd> {
        let vcpu = self.create_blank(vm, index)?;
        set_cpuid(&vcpu, &self.leaves(index))?;
        let defaults = [
            (msr::MISC_ENABLE, FAST_STRINGS),
            (msr::MTRR_DEFAULT_TYPE, MTRRS_ON_WRITE_BACK),
        ];
        msr::write(&vcpu, &defaults)?;
        for change in &self.template.msr_modifiers {
            let index = change.addr.0;
            let missing = format_args!("cpu-config: this host has no MSR {index:#x}");
            let old = msr::read_one(&vcpu, index)?.context_as(ErrorKind::Unsupported, missing)?;
            msr::write(&vcpu, &[(index, change.bitmap.apply(old))]).context("cpu-config")?;
        }
        Ok(vcpu)
    }

    /// Makes a vCPU that joins those of a running guest.
    pub fn create_for_hotplug(&self, vm: &VmFd, index: u8) -> Result<VcpuFd> {
        // KVM would start its TSC from zero, and the guest's time would jump between vCPUs.
        ensure!(
            !self.has_foreign_tsc,
            Unsupported: "the guest comes from a host with another TSC frequency, so adding a vCPU needs TSC scaling and Linux 5.19"
        );
        let vcpu = self.create(vm, index)?;
        // With this host's own value, the guest could not move back to where it came from.
        if let Some(value) = self.arch_capabilities {
            msr::write(&vcpu, &[(msr::ARCH_CAPABILITIES, value)])?;
        }
        // KVM delivers interrupts by a map of APIC ids, which it makes again only when an APIC
        // changes. Until then, the guest's signal to start would not find the new vCPU.
        let lapic = vcpu.get_lapic().context("KVM_GET_LAPIC")?;
        vcpu.set_lapic(&lapic).context("KVM_SET_LAPIC")?;
        Ok(vcpu)
    }

    /// Makes a vCPU in its saved state, with its TSC moved on by `time_skipped`.
    pub fn restore(
        &mut self,
        vcpu: VcpuFd,
        index: u8,
        state: VcpuState,
        time_skipped: Duration,
    ) -> Result<VcpuFd> {
        cpuid::check_compatible(&state.cpuid, &self.leaves(index))?;
        set_cpuid(&vcpu, &state.cpuid)?;
        self.check_arch_capabilities(&vcpu, &state)?;
        if state.has_other_tsc_frequency(&vcpu)? {
            (vcpu.set_tsc_khz(state.tsc_khz))
                .context_as(ErrorKind::Unsupported, NO_TSC_FREQUENCY)?;
            self.has_foreign_tsc = true;
        }
        // KVM takes a TSC within a second of the last one written as meant to be the same. That
        // keeps the vCPUs in step, but before Linux 6.7 it puts a young guest's back to zero.
        if let (0, Some(tsc)) = (index, state.msr(msr::TSC)) {
            msr::write(&vcpu, &[(msr::TSC, tsc.wrapping_add(1 << 60))])?;
        }
        state.write(&vcpu, time_skipped)?;
        self.arch_capabilities = state.arch_capabilities();
        self.cpuid = state.cpuid;
        Ok(vcpu)
    }

    /// The job that saves a paused vCPU, on its own thread.
    pub fn saver(
        &self,
        kvm: &Kvm,
        index: u8,
    ) -> Result<impl FnOnce(&VcpuFd) -> Result<VcpuState> + use<>> {
        let from_template = self
            .template
            .msr_modifiers
            .iter()
            .map(|change| change.addr.0);
        let (leaves, msrs) = (
            self.leaves(index),
            msr::to_save(kvm, &self.cpuid, from_template)?,
        );
        Ok(move |vcpu: &VcpuFd| VcpuState::read(vcpu, leaves, &msrs))
    }

    fn leaves(&self, index: u8) -> Vec<kvm_cpuid_entry2> {
        cpuid::for_vcpu(
            &self.cpuid,
            self.topology,
            self.topology.apic_id(index.into()),
        )
    }

    /// Makes all vCPUs of a guest that has one like `sample`, for [`Self::restore`] to fill.
    ///
    /// They come first, because KVM forgets the last TSC written whenever it creates a vCPU. It would
    /// then give each vCPU an offset of its own, and the guest's time would differ between them.
    pub fn create_blanks(&self, vm: &VmFd, count: u8, sample: &VcpuState) -> Result<Vec<VcpuFd>> {
        let has = |capability: u32| vm.check_extension_raw(capability.into()) > 0;
        if has(KVM_CAP_VM_TSC_CONTROL) {
            sys::set_default_tsc_khz(vm, sample.tsc_khz)
                .context_as(ErrorKind::Unsupported, NO_TSC_FREQUENCY)?;
        }
        let create = |index| self.create_blank(vm, index);
        let blanks = (0..count).map(create).collect::<Result<Vec<_>>>()?;
        if !has(KVM_CAP_TSC_CONTROL) && sample.has_other_tsc_frequency(&blanks[0])? {
            log::warn!("this host cannot scale the TSC, so the guest's clock may run unevenly");
        }
        let (seen, here) = (&sample.cpuid, &self.cpuid);
        if cpuid::physical_address_bits(seen) > cpuid::physical_address_bits(here) {
            log::warn!(
                "this host has fewer address bits than the guest has seen, so a device that the guest has put above them will fail"
            );
        }
        Ok(blanks)
    }

    /// Makes a vCPU that has no state yet.
    pub fn create_blank(&self, vm: &VmFd, index: u8) -> Result<VcpuFd> {
        let id = self.topology.apic_id(index.into());
        vm.create_vcpu(id.into())
            .context("KVM cannot create a vCPU")
    }

    fn check_arch_capabilities(&self, blank: &VcpuFd, state: &VcpuState) -> Result<()> {
        let index = msr::ARCH_CAPABILITIES;
        let Some(saved) = state.arch_capabilities() else {
            return Ok(());
        };
        let of_host = msr::read_one(blank, index)?.unwrap_or(0);
        let changes = self
            .template
            .msr_modifiers
            .iter()
            .filter(|change| change.addr.0 == index);
        msr::check_arch_capabilities(
            saved,
            changes.fold(of_host, |value, change| change.bitmap.apply(value)),
        )
    }
}

fn set_cpuid(vcpu: &VcpuFd, leaves: &[kvm_cpuid_entry2]) -> Result<()> {
    let leaves = CpuId::from_entries(leaves).context("there are too many CPUID leaves")?;
    vcpu.set_cpuid2(&leaves)
        .context("KVM refuses the guest's CPUID")
}

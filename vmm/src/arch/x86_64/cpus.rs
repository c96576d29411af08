//! Creates, saves and restores vCPUs.

use std::sync::Mutex;

use devices::lock;
use kvm_bindings::*;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use spec::{CpuConfig, CpuConfigSource};

use super::cpuid::{self, Topology};
use crate::error::{Context, Result, ensure};
use crate::sys;

const MSR_TSC_DEADLINE: u32 = 0x6e0;
const MSR_TSC: u32 = 0x10;
const MSR_MISC_ENABLE: u32 = 0x1a0;
const MSR_MTRR_DEFAULT_TYPE: u32 = 0x2ff;
const FAST_STRINGS: u64 = 1;
const MTRRS_ON_WRITE_BACK: u64 = 1 << 11 | 6;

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

pub struct Cpus {
    pub(super) topology: Topology,
    template: CpuConfig,
    /// Of each vCPU.
    cpuid: Vec<Vec<kvm_cpuid_entry2>>,
}

/// Asked once in a process: in a nested host each of the many leaves costs an exit.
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

impl Cpus {
    pub fn new(kvm: &Kvm, config: &spec::VmConfig) -> Result<Self> {
        let template = match &config.cpu_config {
            Some(CpuConfigSource::Inline(template)) => template.clone(),
            _ => CpuConfig::default(),
        };
        for name in template
            .kvm_capabilities
            .iter()
            .filter(|name| !name.starts_with('!'))
        {
            let number = name
                .parse()
                .context(format_args!("cpu-config: the KVM capability {name:?}"))?;
            ensure!(
                kvm.check_extension_raw(number) > 0,
                "cpu-config: this host lacks KVM capability {name}"
            );
        }
        let mut common = cpuid::common(&supported_cpuid(kvm)?);
        cpuid::apply_template(&mut common, &template)?;
        let topology = Topology::new(&config.machine);
        let cpuid = topology
            .apic_ids()
            .map(|id| cpuid::for_vcpu(&common, topology, id))
            .collect();
        Ok(Self {
            topology,
            template,
            cpuid,
        })
    }

    pub fn create(&self, vm: &VmFd) -> Result<Vec<VcpuFd>> {
        self.topology
            .apic_ids()
            .map(|id| {
                vm.create_vcpu(id.into())
                    .context("KVM cannot create a vCPU")
            })
            .collect()
    }

    /// Leaves new vCPUs as firmware would.
    pub(super) fn prepare(&self, vcpus: &[VcpuFd]) -> Result<()> {
        for (vcpu, leaves) in vcpus.iter().zip(&self.cpuid) {
            set_cpuid(vcpu, leaves)?;
            set_msrs(
                vcpu,
                &[
                    (MSR_MISC_ENABLE, FAST_STRINGS),
                    (MSR_MTRR_DEFAULT_TYPE, MTRRS_ON_WRITE_BACK),
                ],
            )?;
            for change in &self.template.msr_modifiers {
                let index = change.addr.0;
                let old = get_msrs(vcpu, &[index])?.pop();
                let (_, old) =
                    old.context(format_args!("cpu-config: this host has no MSR {index:#x}"))?;
                set_msrs(vcpu, &[(index, change.bitmap.apply(old))]).context("cpu-config")?;
            }
        }
        Ok(())
    }

    /// The job that saves a paused vCPU, on its own thread.
    pub fn saver(
        &self,
        kvm: &Kvm,
        index: usize,
    ) -> Result<impl FnOnce(&VcpuFd) -> Result<VcpuState> + use<>> {
        let (cpuid, msrs) = (self.cpuid[index].clone(), self.msrs_to_save(kvm)?);
        Ok(move |vcpu: &VcpuFd| {
            let read = || -> std::result::Result<_, kvm_ioctls::Error> {
                Ok(VcpuState {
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
            state.msrs = get_msrs(vcpu, &msrs)?;
            // A timer that fired after the APIC was read would be lost. One too many is harmless.
            let tsc = state
                .msrs
                .iter()
                .find(|msr| msr.0 == MSR_TSC)
                .map_or(1, |msr| msr.1);
            state
                .msrs
                .iter_mut()
                .filter(|msr| **msr == (MSR_TSC_DEADLINE, 0))
                .for_each(|msr| msr.1 = tsc);
            Ok(state)
        })
    }

    fn msrs_to_save(&self, kvm: &Kvm) -> Result<Vec<u32>> {
        let mut list = kvm
            .get_msr_index_list()
            .context("KVM_GET_MSR_INDEX_LIST")?
            .as_slice()
            .to_vec();
        // The guest is offered neither nested VMX nor Hyper-V's interface.
        list.retain(|index| !matches!(index, 0x480..=0x491 | 0x4000_0000..=0x4000_ffff));
        // KVM leaves the MTRRs off its list.
        list.extend(
            (0x200..=0x20f)
                .chain([0x250, 0x258, 0x259])
                .chain(0x268..=0x26f),
        );
        list.push(MSR_MTRR_DEFAULT_TYPE);
        list.extend(
            self.template
                .msr_modifiers
                .iter()
                .map(|change| change.addr.0),
        );
        // The deadline means something only once the TSC is set.
        list.sort_by_key(|index| *index == MSR_TSC_DEADLINE);
        Ok(list)
    }

    pub fn restore(&mut self, vcpus: &[VcpuFd], states: &[VcpuState]) -> Result<()> {
        for ((vcpu, state), leaves) in vcpus.iter().zip(states).zip(&mut self.cpuid) {
            cpuid::check_compatible(&state.cpuid, leaves)?;
            leaves.clone_from(&state.cpuid);
            set_cpuid(vcpu, leaves)?;
            // KVM itself treats a difference of 250 ppm as none.
            if vcpu
                .get_tsc_khz()
                .context("KVM_GET_TSC_KHZ")?
                .abs_diff(state.tsc_khz)
                > state.tsc_khz / 4000
            {
                vcpu.set_tsc_khz(state.tsc_khz)
                    .context("this host cannot give the guest its TSC frequency")?;
            }
            let write = || {
                vcpu.set_mp_state(state.mp_state)?;
                vcpu.set_regs(&state.regs)?;
                // The APIC's base is among these, so they come before the APIC.
                vcpu.set_sregs(&state.sregs)?;
                sys::set_xsave(vcpu, &state.xsave)?;
                vcpu.set_xcrs(&state.xcrs)?;
                vcpu.set_debug_regs(&state.debug_regs)?;
                // KVM ignores the TSC deadline unless the APIC's timer is in that mode.
                vcpu.set_lapic(&state.lapic)
            };
            write().context("KVM refuses a vCPU's saved state")?;
            set_msrs(vcpu, &state.msrs)?;
            // Last, since setting the registers clears a pending exception.
            vcpu.set_vcpu_events(&state.events)
                .context("KVM refuses a vCPU's saved events")?;
            let _ = vcpu.kvmclock_ctrl();
        }
        Ok(())
    }
}

fn set_cpuid(vcpu: &VcpuFd, leaves: &[kvm_cpuid_entry2]) -> Result<()> {
    let leaves = CpuId::from_entries(leaves).context("there are too many CPUID leaves")?;
    vcpu.set_cpuid2(&leaves)
        .context("KVM refuses the guest's CPUID")
}

/// As many of `values` as one call takes.
fn batch(values: impl Iterator<Item = (u32, u64)>) -> Result<Msrs> {
    let entry = |(index, data)| kvm_msr_entry {
        index,
        data,
        ..Default::default()
    };
    let entries: Vec<_> = values.take(KVM_MAX_MSR_ENTRIES - 1).map(entry).collect();
    Msrs::from_entries(&entries).context("there are too many MSRs")
}

/// Leaves out those that this vCPU does not have.
fn get_msrs(vcpu: &VcpuFd, mut indices: &[u32]) -> Result<Vec<(u32, u64)>> {
    let mut values = Vec::new();
    while !indices.is_empty() {
        let mut msrs = batch(indices.iter().map(|index| (*index, 0)))?;
        let read = vcpu.get_msrs(&mut msrs).context("KVM_GET_MSRS")?;
        values.extend(
            msrs.as_slice()[..read]
                .iter()
                .map(|entry| (entry.index, entry.data)),
        );
        indices = &indices[read.max(1)..];
    }
    Ok(values)
}

/// An MSR that this host lacks is no loss if the guest never set it.
fn set_msrs(vcpu: &VcpuFd, mut values: &[(u32, u64)]) -> Result<()> {
    while let Some((index, value)) = values.first() {
        let written = vcpu
            .set_msrs(&batch(values.iter().copied())?)
            .context("KVM_SET_MSRS")?;
        ensure!(
            written > 0 || *value == 0,
            "this host refuses the value {value:#x} for MSR {index:#x}"
        );
        values = &values[written.max(1)..];
    }
    Ok(())
}

pub fn explain_failure(vcpu: &VcpuFd, exit: &str) -> String {
    let address = vcpu.get_regs().map_or(0, |regs| regs.rip);
    let what = format!("KVM cannot run the guest's code at {address:#x} ({exit})");
    if cpuid::host_has_virtualization() {
        return what;
    }
    format!(
        "{what}. This processor has neither VT-x nor AMD-V, so its KVM is PVM, which runs only \
         kernels built for it. Use a machine with hardware virtualization, or turn on nested \
         virtualization for this one"
    )
}

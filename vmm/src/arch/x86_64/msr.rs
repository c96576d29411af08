//! Model-specific registers: which of them a vCPU has, and reading and writing them.

use std::ops::RangeInclusive;

use kvm_bindings::{KVM_MAX_MSR_ENTRIES, Msrs, kvm_cpuid_entry2 as Leaf, kvm_msr_entry};
use kvm_ioctls::{Kvm, VcpuFd};
use spec::CpuidRegister::{Eax, Ebx, Ecx, Edx};

use super::cpuid::{self, Feature};
use crate::error::{Context, Result, ensure};

pub const TSC: u32 = 0x10;
pub const ARCH_CAPABILITIES: u32 = 0x10a;
pub const MISC_ENABLE: u32 = 0x1a0;
pub const MTRR_DEFAULT_TYPE: u32 = 0x2ff;
pub const TSC_DEADLINE: u32 = 0x6e0;

/// RSBA and RRSBA, the two bits of IA32_ARCH_CAPABILITIES that admit to a flaw and deny none.
pub const ARCH_FLAWS: u64 = 1 << 2 | 1 << 19;

/// Whether the MSR is one of KVM's own, most of which hold the address of a page that it shares.
pub fn is_paravirtual(index: u32) -> bool {
    matches!(index, 0x11 | 0x12 | 0x4b56_4d00..=0x4b56_4dff)
}

const VMX: Feature = Feature(1, 0, Ecx, 5);
const PDCM: Feature = Feature(1, 0, Ecx, 15);
const DEBUG_STORE: Feature = Feature(1, 0, Edx, 21);
const MPX: Feature = Feature(7, 0, Ebx, 14);
const PROCESSOR_TRACE: Feature = Feature(7, 0, Ebx, 25);
const WAITPKG: Feature = Feature(7, 0, Ecx, 5);
const SHADOW_STACK: Feature = Feature(7, 0, Ecx, 7);
const BRANCH_TRACKING: Feature = Feature(7, 0, Edx, 20);
const HAS_ARCH_CAPABILITIES: Feature = Feature(7, 0, Edx, 29);
const XSAVES: Feature = Feature(0xd, 1, Eax, 3);
const XFD: Feature = Feature(0xd, 1, Eax, 4);
const SVM: Feature = Feature(0x8000_0001, 0, Ecx, 2);
const PERFCTR_CORE: Feature = Feature(0x8000_0001, 0, Ecx, 23);
const VIRT_SSBD: Feature = Feature(0x8000_0008, 0, Ebx, 25);
const PERFMON_V2: Feature = Feature(0x8000_0022, 0, Eax, 0);

/// MSRs that exist only in a guest whose CPUID has one of these features.
///
/// KVM lists what the host has, and reads some of them even from a vCPU that lacks the feature. It
/// then refuses to have the same value written back.
const OPTIONAL: [(RangeInclusive<u32>, &[Feature]); 19] = [
    (0xe1..=0xe1, &[WAITPKG]),
    (
        ARCH_CAPABILITIES..=ARCH_CAPABILITIES,
        &[HAS_ARCH_CAPABILITIES],
    ),
    (0x1c4..=0x1c5, &[XFD]),
    (0x345..=0x345, &[PDCM]),
    (0x3f1..=0x3f2, &[DEBUG_STORE]),
    (0x480..=0x493, &[VMX]),
    (0x560..=0x587, &[PROCESSOR_TRACE]),
    (0x600..=0x600, &[DEBUG_STORE]),
    (0x6a0..=0x6a2, &[SHADOW_STACK, BRANCH_TRACKING]),
    (0x6a4..=0x6a8, &[SHADOW_STACK]),
    (0xd90..=0xd90, &[MPX]),
    (0xda0..=0xda0, &[XSAVES]),
    // Hyper-V's interface is never offered.
    (0x4000_0000..=0x4000_ffff, &[]),
    (0xc000_0104..=0xc000_0104, &[SVM]),
    (0xc000_0300..=0xc000_0303, &[PERFMON_V2]),
    (0xc001_0114..=0xc001_0114, &[SVM]),
    (0xc001_0117..=0xc001_0117, &[SVM]),
    (0xc001_011f..=0xc001_011f, &[VIRT_SSBD]),
    (0xc001_0200..=0xc001_020b, &[PERFCTR_CORE]),
];

/// Intel's performance counters, which CPUID announces with a leaf of their own.
const INTEL_PMU: [RangeInclusive<u32>; 4] =
    [0xc1..=0xc8, 0x186..=0x18d, 0x309..=0x30c, 0x38d..=0x390];

/// Whether a guest that sees these CPUID leaves has the MSR.
pub fn is_visible(index: u32, leaves: &[Leaf]) -> bool {
    if INTEL_PMU.iter().any(|range| range.contains(&index)) {
        return cpuid::has_intel_pmu(leaves);
    }
    let rule = OPTIONAL.iter().find(|(range, _)| range.contains(&index));
    rule.is_none_or(|(_, features)| features.iter().any(|feature| feature.is_in(leaves)))
}

/// Whether CPUID promises the guest any performance counters.
pub fn has_pmu(leaves: &[Leaf]) -> bool {
    cpuid::has_intel_pmu(leaves) || PERFCTR_CORE.is_in(leaves) || PERFMON_V2.is_in(leaves)
}

/// The MSRs that hold a vCPU's state, in the order in which they must be restored.
pub fn to_save(
    kvm: &Kvm,
    leaves: &[Leaf],
    from_template: impl Iterator<Item = u32>,
) -> Result<Vec<u32>> {
    let listed = kvm.get_msr_index_list().context("KVM_GET_MSR_INDEX_LIST")?;
    // KVM leaves the MTRRs off its list.
    let mtrrs = (0x200..=0x20f)
        .chain([0x250, 0x258, 0x259])
        .chain(0x268..=0x26f);
    let mut indices: Vec<_> = (listed.as_slice().iter().copied())
        .chain(mtrrs)
        .chain([MTRR_DEFAULT_TYPE])
        .chain(from_template)
        .filter(|index| is_visible(*index, leaves))
        .collect();
    // The deadline means something only once the TSC is set.
    indices.sort_by_key(|index| *index == TSC_DEADLINE);
    Ok(indices)
}

/// Checks a saved IA32_ARCH_CAPABILITIES against what a new guest would get here.
///
/// Nearly every bit tells the guest that it can do without a mitigation, and it decides that once,
/// at boot. KVM takes any value, so a guest restored on a processor with the flaw would run
/// unprotected.
pub fn check_arch_capabilities(saved: u64, available: u64) -> Result<()> {
    let missing = saved & !available & !ARCH_FLAWS;
    ensure!(
        missing == 0,
        Unsupported: "the guest was told that its processor is safe from a flaw, and this host's is \
         not: IA32_ARCH_CAPABILITIES bit {}. Boot it with a cpu-config that clears the bit",
        missing.trailing_zeros()
    );
    if available & !saved & ARCH_FLAWS != 0 {
        log::warn!(
            "this processor predicts returns in a way that the restored guest does not guard against"
        );
    }
    Ok(())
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
pub fn read(vcpu: &VcpuFd, mut indices: &[u32]) -> Result<Vec<(u32, u64)>> {
    let mut values = Vec::new();
    while !indices.is_empty() {
        let mut msrs = batch(indices.iter().map(|index| (*index, 0)))?;
        let read = vcpu.get_msrs(&mut msrs).context("KVM_GET_MSRS")?;
        let entries = msrs.as_slice()[..read].iter();
        values.extend(entries.map(|entry| (entry.index, entry.data)));
        indices = &indices[read.max(1)..];
    }
    Ok(values)
}

pub fn read_one(vcpu: &VcpuFd, index: u32) -> Result<Option<u64>> {
    Ok(read(vcpu, &[index])?.pop().map(|(_, value)| value))
}

/// A refusal is no loss if the guest never set the MSR, or if the vCPU has that value already.
pub fn write(vcpu: &VcpuFd, mut values: &[(u32, u64)]) -> Result<()> {
    while let Some(&(index, value)) = values.first() {
        let written = vcpu
            .set_msrs(&batch(values.iter().copied())?)
            .context("KVM_SET_MSRS")?;
        ensure!(
            written > 0 || value == 0 || read_one(vcpu, index)? == Some(value),
            Unsupported: "this host refuses the value {value:#x} for MSR {index:#x}"
        );
        values = &values[written.max(1)..];
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_msr_of_a_hidden_feature_is_visible() {
        let everything = |(function, index)| Leaf {
            function,
            index,
            eax: u32::MAX,
            ebx: u32::MAX,
            ecx: u32::MAX,
            edx: u32::MAX,
            ..Leaf::default()
        };
        let host = [(1, 0), (7, 0), (0xa, 0), (0x8000_0001, 0), (0x8000_0022, 0)].map(everything);
        let guest = cpuid::common(&host);
        for index in [
            0xc1,
            0x345,
            0x38f,
            0x480,
            0x6a7,
            0xc000_0104,
            0xc000_0301,
            0xc001_0200,
        ] {
            assert!(
                is_visible(index, &host) && !is_visible(index, &guest),
                "{index:#x}"
            );
        }
        assert!(is_visible(TSC, &guest) && is_visible(ARCH_CAPABILITIES, &guest));
        assert!(has_pmu(&host) && !has_pmu(&guest));
    }

    #[test]
    fn a_guest_is_not_moved_to_a_processor_with_a_flaw_that_it_was_told_is_gone() {
        let (mds_no, rsba) = (1 << 5, 1 << 2);
        assert!(check_arch_capabilities(rsba, mds_no).is_ok());
        let error = check_arch_capabilities(mds_no | 1, 1).unwrap_err();
        assert!(error.to_string().contains("bit 5"), "{error}");
    }
}

//! Processors that several hosts can all provide, so that a guest can move between them.

use kvm_bindings::{
    KVM_CPUID_FLAG_SIGNIFCANT_INDEX, Msrs, kvm_cpuid_entry2 as Leaf, kvm_msr_entry,
};
use kvm_ioctls::Kvm;
use spec::CpuidRegister::{self, Eax, Ebx, Ecx, Edx};
use spec::{Bitmap, CpuConfig, CpuidLeafModifier, CpuidRegisterModifier, MsrModifier, Number};

use super::cpuid::{self, FEATURE_WORDS};
use super::{cpus, msr};
use crate::error::{Context, Result, ensure};

/// A CPUID leaf, its subleaf, a register, and some of its bits.
type Features = (u32, u32, CpuidRegister, &'static [u32]);

/// What each of `spec::CPU_MODELS` adds to the one before. The psABI lists these.
const LEVELS: [&[Features]; 3] = [
    &[
        // SSE3, SSSE3, CMPXCHG16B, SSE4.1, SSE4.2, POPCNT
        (1, 0, Ecx, &[0, 9, 13, 19, 20, 23]),
        // LAHF
        (0x8000_0001, 0, Ecx, &[0]),
    ],
    &[
        // FMA, MOVBE, XSAVE, AVX, F16C
        (1, 0, Ecx, &[12, 22, 26, 28, 29]),
        // BMI1, AVX2, BMI2
        (7, 0, Ebx, &[3, 5, 8]),
        // The XSAVE state of x87, SSE and AVX
        (0xd, 0, Eax, &[0, 1, 2]),
        // LZCNT
        (0x8000_0001, 0, Ecx, &[5]),
    ],
    &[
        // AVX-512: F, DQ, CD, BW, VL
        (7, 0, Ebx, &[16, 17, 28, 30, 31]),
        // Its XSAVE state
        (0xd, 0, Eax, &[5, 6, 7]),
    ],
];

/// What a model also shows if the host has it. Any server that is still sold or patched does, and
/// a guest would be much slower or less safe without.
const USUAL: &[Features] = &[
    // PCLMULQDQ, x2APIC, the TSC deadline timer, AES, RDRAND, and that a hypervisor is present
    (1, 0, Ecx, &[1, 21, 24, 25, 30, 31]),
    // What every x86-64 processor has: from the FPU to CX8 and APIC; SEP to PSE-36; CLFLUSH;
    // MMX, FXSR, SSE and SSE2; and that it has several threads
    (1, 0, Edx, &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]),
    (
        1,
        0,
        Edx,
        &[11, 12, 13, 14, 15, 16, 17, 19, 23, 24, 25, 26, 28],
    ),
    // FSGSBASE, SMEP
    (7, 0, Ebx, &[0, 7]),
    // The defences against speculation: MD_CLEAR, IBRS, STIBP, SSBD; AMD's IBPB and VIRT_SSBD
    (7, 0, Edx, &[10, 26, 27, 31]),
    (0x8000_0008, 0, Ebx, &[12, 25]),
    // AMD's leaves for cores and threads
    (0x8000_0001, 0, Ecx, &[1, 22]),
    // SYSCALL, NX, 1 GiB pages, RDTSCP, long mode
    (0x8000_0001, 0, Edx, &[11, 20, 26, 27, 29]),
];

/// PCID and INVPCID, without which a guest's defence against Meltdown empties the TLB at each system
/// call. AMD's processors need no such defence, and the older ones lack these.
const USUAL_ON_INTEL: &[Features] = &[(1, 0, Ecx, &[17]), (7, 0, Ebx, &[10])];

/// Most servers have at least these. A guest may put devices at the top of what it can address.
const ADDRESS_BITS: u8 = 46;

fn bits_of(lists: &[&[Features]], word: (u32, u32, CpuidRegister)) -> u32 {
    let features = lists.iter().copied().flatten();
    let bits = features
        .filter(|it| (it.0, it.1, it.2) == word)
        .flat_map(|it| it.3);
    bits.fold(0, |mask, bit| mask | 1 << bit)
}

/// Hides all that the model `name` lacks. Any other name changes nothing.
pub fn apply(leaves: &mut [Leaf], name: &str) -> Result<()> {
    let Some(level) = spec::CPU_MODELS.iter().position(|model| *model == name) else {
        return Ok(());
    };
    let usual: &[_] = match cpuid::is_intel(leaves) {
        true => &[USUAL, USUAL_ON_INTEL],
        false => &[USUAL],
    };
    for word @ (function, index, which) in FEATURE_WORDS {
        let needed = bits_of(&LEVELS[..=level], word);
        let missing = needed & !cpuid::word(leaves, function, index, which);
        ensure!(
            missing == 0,
            Unsupported: "this host's processor is below {name}: it lacks CPUID {function:#x}.{index}, {which:?} bit {}",
            missing.trailing_zeros()
        );
        let is_this = |leaf: &&mut Leaf| (leaf.function, leaf.index) == (function, index);
        if let Some(leaf) = leaves.iter_mut().find(is_this) {
            *cpuid::register(leaf, which) &= needed | bits_of(usual, word);
        }
    }
    cpuid::limit_physical_address_bits(leaves, ADDRESS_BITS);
    Ok(())
}

/// A template that hides every feature that this host cannot give a guest. Those of several hosts
/// together leave what they have in common.
pub fn describe_host_cpu(kvm: &Kvm) -> Result<CpuConfig> {
    let leaves = cpuid::common(&cpus::supported_cpuid(kvm)?);
    let hide_missing = |(function, index, register)| CpuidLeafModifier {
        leaf: Number(function),
        subleaf: Number(index),
        flags: match function {
            7 | 0xd => KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
            _ => 0,
        },
        modifiers: vec![CpuidRegisterModifier {
            register,
            bitmap: Bitmap::new((!cpuid::word(&leaves, function, index, register)).into(), 0),
        }],
    };
    let mut config = CpuConfig {
        cpuid_modifiers: FEATURE_WORDS.map(hide_missing).into(),
        ..CpuConfig::default()
    };
    if msr::is_visible(msr::ARCH_CAPABILITIES, &leaves) {
        let entry = kvm_msr_entry {
            index: msr::ARCH_CAPABILITIES,
            ..Default::default()
        };
        let mut msrs = Msrs::from_entries(&[entry]).context("KVM_GET_MSRS")?;
        kvm.get_msrs(&mut msrs).context("KVM_GET_MSRS")?;
        // The assurances that this host cannot give are cleared, and the flaws that it has are set.
        let value = msrs.as_slice()[0].data;
        config.msr_modifiers.push(MsrModifier {
            addr: Number(msr::ARCH_CAPABILITIES),
            bitmap: Bitmap::new(!value ^ msr::ARCH_FLAWS, value),
        });
    }
    Ok(config)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(missing_in_leaf_7: u32) -> Vec<Leaf> {
        let leaf = |(function, index, _)| Leaf {
            function,
            index,
            eax: u32::MAX,
            ebx: if function == 7 {
                !missing_in_leaf_7
            } else {
                u32::MAX
            },
            ecx: u32::MAX,
            edx: u32::MAX,
            ..Leaf::default()
        };
        let mut leaves = FEATURE_WORDS.map(leaf).to_vec();
        leaves.dedup();
        leaves
    }

    #[test]
    fn a_guest_of_one_model_can_move_between_unlike_hosts_that_have_it() {
        let (avx512, sha) = (1 << 16, 1 << 29);
        let (mut new, mut old) = (host(0), host(avx512 | sha));
        assert!(cpuid::check_compatible(&new, &old).is_err());
        let error = apply(&mut old.clone(), "x86-64-v4")
            .unwrap_err()
            .to_string();
        assert!(error.ends_with("0x7.0, Ebx bit 16"), "{error}");
        apply(&mut new, "x86-64-v3").unwrap();
        apply(&mut old, "x86-64-v3").unwrap();
        cpuid::check_compatible(&new, &old).unwrap();
        assert_eq!(cpuid::word(&new, 7, 0, Ebx), 0b1_1010_1001);
        assert_eq!(cpuid::physical_address_bits(&new), 46);
    }

    #[test]
    fn a_model_keeps_pcid_on_intel_alone() {
        for (vendor, expected) in [(b"Genu", true), (b"Auth", false)] {
            let mut leaves = host(0);
            leaves.push(Leaf {
                ebx: u32::from_le_bytes(*vendor),
                ..Leaf::default()
            });
            apply(&mut leaves, "x86-64-v2").unwrap();
            assert_eq!(cpuid::Feature(1, 0, Ecx, 17).is_in(&leaves), expected);
        }
    }
}

//! Firecracker's static CPU templates, in the form of custom ones.
//!
//! A template hides features, so that a guest sees the same processor on several kinds of host.
//! Firecracker ties each to a few processor models, and also turns on features that those are known
//! to have. Here a template works on any host, so it only ever hides a feature.

use crate::CpuidRegister::{self, Eax, Ebx, Ecx, Edx};
use crate::{
    Bitmap, CpuConfig, CpuConfigSource, CpuidLeafModifier, CpuidRegisterModifier, MsrModifier,
    Number, VmConfig,
};

/// The values that `cpu_template` can have, beside `None`.
pub const STATIC_CPU_TEMPLATES: [&str; 5] = ["C3", "T2", "T2S", "T2CL", "T2A"];

/// More values of `cpu_template`: the levels of the x86-64 psABI. Each shows the guest the features
/// of its level and no others, so that the VM can move to any host of the same vendor that has them.
pub const CPU_MODELS: [&str; 3] = ["x86-64-v2", "x86-64-v3", "x86-64-v4"];

/// A CPUID leaf, its subleaf, a register, and the bits to clear in it.
type Hidden = (u32, u32, CpuidRegister, &'static [u32]);

/// What every template hides: power management, debugging, TSX, MPX, AVX-512 and newer features.
const COMMON: &[Hidden] = &[
    // DTES64, MONITOR, DS-CPL, VMX, TM2, CNXT-ID, SDBG, xTPR, PDCM
    (1, 0, Ecx, &[2, 3, 4, 5, 8, 10, 11, 14, 15]),
    // PSN, DS, ACPI, SS, TM, PBE
    (1, 0, Edx, &[18, 21, 22, 27, 29, 31]),
    // SGX, HLE, RTM, RDT-M, MPX, RDT-A, RDSEED, ADX, CLFLUSHOPT, CLWB, Processor Trace, SHA
    (7, 0, Ebx, &[2, 4, 11, 12, 14, 15, 18, 19, 23, 24, 25, 29]),
    // AVX-512: F, DQ, IFMA, PF, ER, CD, BW, VL
    (7, 0, Ebx, &[16, 17, 21, 26, 27, 28, 30, 31]),
    // VBMI, UMIP, PKU, OSPKE, VNNI, VPOPCNTDQ, LA57, RDPID, SGX_LC
    (7, 0, Ecx, &[1, 2, 3, 4, 11, 14, 16, 22, 30]),
    // AVX-512: 4VNNIW, 4FMAPS, FP16
    (7, 0, Edx, &[2, 3, 23]),
    // The XSAVE state of MPX, AVX-512 and PKU
    (0xd, 0, Eax, &[3, 4, 5, 6, 7, 9]),
    // XSAVEC, XGETBV1, XSAVES
    (0xd, 1, Eax, &[1, 2, 3]),
    // PREFETCHW
    (0x8000_0001, 0, Ecx, &[8]),
    // 1 GiB pages
    (0x8000_0001, 0, Edx, &[26]),
];

/// What came with Haswell.
const C3: &[Hidden] = &[
    // FMA, MOVBE
    (1, 0, Ecx, &[12, 22]),
    // BMI1, AVX2, BMI2, INVPCID
    (7, 0, Ebx, &[3, 5, 8, 10]),
    // LZCNT
    (0x8000_0001, 0, Ecx, &[5]),
];

const T2: &[Hidden] = &[
    // SMX, EIST, DCA
    (1, 0, Ecx, &[6, 7, 18]),
    // IA64
    (1, 0, Edx, &[30]),
    // PCOMMIT
    (7, 0, Ebx, &[22]),
    // VBMI2, GFNI, VAES, VPCLMULQDQ, BITALG
    (7, 0, Ecx, &[6, 8, 9, 10, 12]),
    // FSRM, VP2INTERSECT
    (7, 0, Edx, &[4, 8]),
    // MONITORX
    (0x8000_0001, 0, Ecx, &[29]),
    // WBNOINVD
    (0x8000_0008, 0, Ebx, &[9]),
];

/// What only AMD has. T2CL and T2A both hide it, so that they look alike.
const AMD_ONLY: &[Hidden] = &[
    // SVM, SSE4A, misaligned SSE
    (0x8000_0001, 0, Ecx, &[2, 6, 7]),
    // MMX extensions, FFXSR
    (0x8000_0001, 0, Edx, &[22, 25]),
    // CLZERO
    (0x8000_0008, 0, Ebx, &[0]),
];

/// The family, model and stepping in leaf 1's EAX.
const SIGNATURE_MASK: u64 = 0x0fff_3fff;
const IVY_BRIDGE: u64 = 0x0003_06e4;
const HASWELL: u64 = 0x0003_06f2;

const IA32_ARCH_CAPABILITIES: u32 = 0x10a;
/// In leaf 7's EDX.
const HAS_ARCH_CAPABILITIES: u32 = 1 << 29;
/// The bits that say that a processor is safe from something, and that Skylake has too.
const SKYLAKE_CAPABILITIES: u64 = mask(&[3, 6, 10, 11, 17, 26, 27]);
/// RSBA and RRSBA. They say that a processor is vulnerable, so setting them promises nothing.
const RETURN_STACK_WARNINGS: u64 = mask(&[2, 19]);
/// The bits that describe vulnerabilities, without those that announce further registers.
const VULNERABILITY_CAPABILITIES: u64 = mask(&[
    0, 1, 2, 3, 4, 5, 6, 7, 8, 13, 14, 15, 17, 19, 24, 26, 27, 28,
]);

/// `KVM_CPUID_FLAG_SIGNIFCANT_INDEX`, for the leaves that have subleaves.
const SIGNIFICANT_INDEX: u32 = 1;

impl VmConfig {
    /// The changes to make to the processor: `cpu-config`, or else those that `cpu_template` names.
    ///
    /// `edx_of` gives EDX of a CPUID leaf and subleaf, or `None` if the host lacks that leaf.
    pub fn cpu_template(&self, edx_of: impl Fn(u32, u32) -> Option<u32>) -> CpuConfig {
        if let Some(CpuConfigSource::Inline(custom)) = &self.cpu_config {
            return custom.clone();
        }
        let (signature, hidden, capabilities): (_, &[_], _) =
            match self.machine.cpu_template.as_deref() {
                Some("C3") => (IVY_BRIDGE, &[COMMON, C3], None),
                Some("T2") => (HASWELL, &[COMMON, T2], None),
                Some("T2S") => (
                    HASWELL,
                    &[COMMON, T2],
                    Some(Bitmap::new(!SKYLAKE_CAPABILITIES, RETURN_STACK_WARNINGS)),
                ),
                Some("T2CL") => (
                    HASWELL,
                    &[COMMON, T2, AMD_ONLY],
                    Some(Bitmap::new(!VULNERABILITY_CAPABILITIES, 0)),
                ),
                Some("T2A") => (HASWELL, &[COMMON, T2, AMD_ONLY], None),
                _ => return CpuConfig::default(),
            };
        let cleared = hidden.iter().copied().flatten();
        let cleared = cleared.map(|&(leaf, subleaf, register, bits)| {
            (leaf, subleaf, register, Bitmap::new(mask(bits), 0))
        });
        let cpuid_modifiers = cleared
            .chain([(1, 0, Eax, Bitmap::new(SIGNATURE_MASK, signature))])
            .filter(|&(leaf, subleaf, ..)| edx_of(leaf, subleaf).is_some())
            .map(|(leaf, subleaf, register, bitmap)| CpuidLeafModifier {
                leaf: Number(leaf),
                subleaf: Number(subleaf),
                flags: if matches!(leaf, 7 | 0xd) {
                    SIGNIFICANT_INDEX
                } else {
                    0
                },
                modifiers: vec![CpuidRegisterModifier { register, bitmap }],
            });
        let has_register = edx_of(7, 0).is_some_and(|edx| edx & HAS_ARCH_CAPABILITIES != 0);
        let msr_modifier = capabilities
            .filter(|_| has_register)
            .map(|bitmap| MsrModifier {
                addr: Number(IA32_ARCH_CAPABILITIES),
                bitmap,
            });
        CpuConfig {
            cpuid_modifiers: cpuid_modifiers.collect(),
            msr_modifiers: msr_modifier.into_iter().collect(),
            ..CpuConfig::default()
        }
    }
}

const fn mask(bits: &[u32]) -> u64 {
    match bits {
        [] => 0,
        [first, rest @ ..] => 1 << *first | mask(rest),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(name: &str) -> VmConfig {
        let mut config = VmConfig::default();
        config.machine.cpu_template = Some(name.into());
        config
    }

    #[test]
    fn a_template_asks_for_nothing_that_the_host_lacks() {
        for name in STATIC_CPU_TEMPLATES {
            let template = config(name).cpu_template(|leaf, _| (leaf != 0xd).then_some(0));
            assert!(template.msr_modifiers.is_empty() && !template.cpuid_modifiers.is_empty());
            for change in template.cpuid_modifiers {
                let modifier = &change.modifiers[0];
                let is_signature = (change.leaf.0, modifier.register) == (1, Eax);
                assert!(change.leaf.0 != 0xd && (is_signature || modifier.bitmap.apply(0) == 0));
            }
        }
    }

    #[test]
    fn t2s_shows_the_vulnerabilities_of_skylake() {
        let template = config("T2S").cpu_template(|_, _| Some(u32::MAX));
        assert_eq!(
            template.msr_modifiers[0].bitmap.apply(u64::MAX),
            0x0c0a_0c4c
        );
    }

    #[test]
    fn a_custom_template_takes_the_place_of_a_static_one() {
        let custom = Some(CpuConfigSource::Inline(CpuConfig::default()));
        let both = VmConfig {
            cpu_config: custom,
            ..config("T2")
        };
        assert_eq!(both.cpu_template(|_, _| Some(0)), CpuConfig::default());
    }
}

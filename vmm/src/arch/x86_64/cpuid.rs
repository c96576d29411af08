//! What CPUID tells the guest: the host's features, and the VM's own topology.

use std::arch::x86_64::{__cpuid, CpuidResult};

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2 as Leaf};
use spec::CpuidRegister::{self, Eax, Ebx, Ecx, Edx};

use super::cpu_topology::CpuTopology;
use crate::error::{Context, Result, ensure};

const TOPOLOGY_LEAVES: [u32; 2] = [0xb, 0x1f];

/// The registers whose bits each stand for a feature that software may have come to rely on.
pub const FEATURE_WORDS: [(u32, u32, CpuidRegister); 15] = [
    (1, 0, Ecx),
    (1, 0, Edx),
    (7, 0, Ebx),
    (7, 0, Ecx),
    (7, 0, Edx),
    (7, 1, Eax),
    (7, 1, Edx),
    (7, 2, Edx),
    (0xd, 0, Eax),
    (0xd, 1, Eax),
    (0x8000_0001, 0, Ecx),
    (0x8000_0001, 0, Edx),
    (0x8000_0008, 0, Ebx),
    (0x8000_0021, 0, Eax),
    (0x8000_0021, 0, Ecx),
];

/// Features that the guest is not offered, whatever KVM supports.
const HIDDEN: [(u32, u32, CpuidRegister, u32); 8] = [
    // Nested virtualization, and performance counters.
    (1, 0, Ecx, 1 << 5 | 1 << 15),
    (0x8000_0001, 0, Ecx, 1 << 2 | 1 << 23),
    // Shadow stacks, whose pointer a snapshot does not hold.
    (7, 0, Ecx, 1 << 7),
    // AMX, whose state a process must ask for. Before Linux 6.4, KVM offers half of it unasked,
    // and a guest that turns that half on faults.
    (7, 0, Edx, 1 << 22 | 1 << 24 | 1 << 25),
    (7, 1, Eax, 1 << 21),
    (7, 1, Edx, 1 << 8),
    (0xd, 0, Eax, 1 << 17 | 1 << 18),
    (0x1e, 1, Eax, u32::MAX),
];

/// A feature bit: its leaf, its subleaf, its register and its number there.
#[derive(Clone, Copy)]
pub struct Feature(pub u32, pub u32, pub CpuidRegister, pub u32);

impl Feature {
    pub fn is_in(self, leaves: &[Leaf]) -> bool {
        let Self(function, index, which, bit) = self;
        word(leaves, function, index, which) >> bit & 1 != 0
    }
}

/// A value that is too large for its field saturates, as it does on real processors.
fn set_bits(register: &mut u32, shift: u32, width: u32, value: u32) {
    let most = (1 << width) - 1;
    *register = *register & !(most << shift) | value.min(most) << shift;
}

pub fn register(leaf: &mut Leaf, which: CpuidRegister) -> &mut u32 {
    match which {
        Eax => &mut leaf.eax,
        Ebx => &mut leaf.ebx,
        Ecx => &mut leaf.ecx,
        Edx => &mut leaf.edx,
    }
}

pub fn find(leaves: &[Leaf], function: u32, index: u32) -> Option<Leaf> {
    leaves
        .iter()
        .find(|leaf| (leaf.function, leaf.index) == (function, index))
        .copied()
}

/// A register of a leaf. One that is not there has no bits set.
pub fn word(leaves: &[Leaf], function: u32, index: u32, which: CpuidRegister) -> u32 {
    find(leaves, function, index).map_or(0, |mut leaf| *register(&mut leaf, which))
}

pub fn is_intel(leaves: &[Leaf]) -> bool {
    word(leaves, 0, 0, Ebx) == u32::from_le_bytes(*b"Genu")
}

pub fn has_intel_pmu(leaves: &[Leaf]) -> bool {
    word(leaves, 0xa, 0, Eax) & 0xff != 0
}

/// How many bits of a physical address the guest can use.
pub fn physical_address_bits(leaves: &[Leaf]) -> u32 {
    match word(leaves, 0x8000_0008, 0, Eax).to_le_bytes() {
        // KVM gives a second figure when its page tables cannot reach all of the first.
        [bits, _, 0, _] | [_, _, bits, _] => bits.into(),
    }
}

pub fn limit_physical_address_bits(leaves: &mut [Leaf], most: u8) {
    if let Some(leaf) = leaves.iter_mut().find(|leaf| leaf.function == 0x8000_0008) {
        let [physical, linear, reachable, rest] = leaf.eax.to_le_bytes();
        leaf.eax = u32::from_le_bytes([physical.min(most), linear, reachable.min(most), rest]);
    }
}

pub fn host_has_amd_v() -> bool {
    __cpuid(0x8000_0001).ecx >> 2 & 1 != 0
}

/// Whether the processor has VT-x or AMD-V. A KVM without them is PVM, which works in software.
pub fn host_has_virtualization() -> bool {
    __cpuid(1).ecx >> 5 & 1 != 0 || host_has_amd_v()
}

/// Turns what KVM supports into what all vCPUs of the VM have in common.
pub fn common(supported: &[Leaf]) -> Vec<Leaf> {
    common_on(supported, __cpuid)
}

fn common_on(supported: &[Leaf], host: fn(u32) -> CpuidResult) -> Vec<Leaf> {
    let mut leaves = supported.to_vec();
    for leaf in &mut leaves {
        for (function, index, which, bits) in HIDDEN {
            if (leaf.function, leaf.index) == (function, index) {
                *register(leaf, which) &= !bits;
            }
        }
        match leaf.function {
            // The TSC deadline timer, and that a hypervisor is present.
            1 => leaf.ecx |= 1 << 24 | 1 << 31,
            0xa | 0x8000_000a | 0x8000_0022 => {
                (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (0, 0, 0, 0)
            }
            // KVM leaves the brand string empty. Before Linux 6.6 it does the same to the sizes of
            // AMD's first-level caches, which glibc tunes its copies by.
            0x8000_0002..=0x8000_0005 if leaf.eax | leaf.ebx | leaf.ecx | leaf.edx == 0 => {
                let CpuidResult { eax, ebx, ecx, edx } = host(leaf.function);
                (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (eax, ebx, ecx, edx);
            }
            _ => {}
        }
    }
    leaves
}

pub fn apply_template(leaves: &mut [Leaf], template: &spec::CpuConfig) -> Result<()> {
    for change in &template.cpuid_modifiers {
        let (function, index) = (change.leaf.0, change.subleaf.0);
        let leaf = leaves
            .iter_mut()
            .find(|leaf| (leaf.function, leaf.index) == (function, index));
        // A host that lacks the leaf has none of the features that are to be hidden.
        let only_hides = || change.modifiers.iter().all(|it| it.bitmap.apply(0) == 0);
        if leaf.is_none() && only_hides() {
            continue;
        }
        let leaf = leaf.context(format_args!(
            "cpu-config: this host has no CPUID leaf {function:#x}.{index}"
        ))?;
        leaf.flags = change.flags;
        for modifier in &change.modifiers {
            let value = register(leaf, modifier.register);
            *value = modifier.bitmap.apply((*value).into()) as u32;
        }
    }
    Ok(())
}

/// The leaves of the vCPU with this APIC id.
pub fn for_vcpu(common: &[Leaf], topology: CpuTopology, apic_id: u32) -> Vec<Leaf> {
    let (threads_per_core, core_ids) = (topology.threads_per_core, topology.ids_per_core());
    let (threads_per_socket, socket_ids) =
        (topology.threads_per_socket(), topology.ids_per_socket());
    let mut leaves: Vec<_> = common
        .iter()
        .filter(|leaf| !TOPOLOGY_LEAVES.contains(&leaf.function))
        .copied()
        .collect();
    for leaf in &mut leaves {
        match leaf.function {
            1 => {
                set_bits(&mut leaf.ebx, 16, 8, socket_ids);
                set_bits(&mut leaf.ebx, 24, 8, apic_id);
                set_bits(&mut leaf.edx, 28, 1, (threads_per_socket > 1).into());
            }
            // A core has the first two levels of cache to itself, and shares the rest.
            4 | 0x8000_001d if leaf.eax & 0x1f != 0 => {
                let sharers = if leaf.eax >> 5 & 7 <= 2 {
                    core_ids
                } else {
                    socket_ids
                };
                set_bits(&mut leaf.eax, 14, 12, sharers - 1);
                if leaf.function == 4 {
                    set_bits(&mut leaf.eax, 26, 6, socket_ids / core_ids - 1);
                }
            }
            0x8000_0008 => {
                set_bits(&mut leaf.ecx, 0, 8, threads_per_socket - 1);
                set_bits(&mut leaf.ecx, 12, 4, socket_ids.ilog2());
            }
            0x8000_001e => {
                let core = apic_id % socket_ids / core_ids;
                (leaf.eax, leaf.ebx, leaf.ecx) = (
                    apic_id,
                    (threads_per_core - 1) << 8 | core,
                    apic_id / socket_ids,
                );
            }
            _ => {}
        }
    }
    // For each level: the APIC id's bits below the next level, the threads in it, and its type.
    let levels = [
        (core_ids.ilog2(), threads_per_core, 1),
        (socket_ids.ilog2(), threads_per_socket, 2),
        (0, 0, 0),
    ];
    for function in TOPOLOGY_LEAVES
        .into_iter()
        .filter(|function| find(common, *function, 0).is_some())
    {
        leaves.extend((0..).zip(levels).map(|(index, (eax, ebx, kind))| {
            let flags = KVM_CPUID_FLAG_SIGNIFCANT_INDEX;
            Leaf {
                function,
                index,
                flags,
                eax,
                ebx,
                ecx: kind << 8 | index,
                edx: apic_id,
                ..Leaf::default()
            }
        }));
    }
    leaves
}

/// Checks that a guest which has seen `saved` can run where a new one would see `available`.
pub fn check_compatible(saved: &[Leaf], available: &[Leaf]) -> Result<()> {
    let vendor = |leaves| find(leaves, 0, 0).map(|leaf| (leaf.ebx, leaf.edx, leaf.ecx));
    ensure!(
        vendor(saved) == vendor(available),
        Unsupported: "the guest comes from a processor of another vendor"
    );
    for (function, index, which) in FEATURE_WORDS {
        let word = |leaves| word(leaves, function, index, which);
        let missing = word(saved) & !word(available);
        ensure!(
            missing == 0,
            Unsupported: "this host's processor lacks a feature that the guest uses: CPUID {function:#x}.{index}, {which:?} bit {}",
            missing.trailing_zeros()
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cache_sizes_that_kvm_leaves_empty_come_from_the_host() {
        let host = |_| CpuidResult {
            eax: 1,
            ebx: 2,
            ecx: 0x2008_0140,
            edx: 4,
        };
        let empty = Leaf {
            function: 0x8000_0005,
            ..Leaf::default()
        };
        assert_eq!(common_on(&[empty], host)[0].ecx, 0x2008_0140);
    }

    #[test]
    fn half_of_amx_is_never_offered() {
        let states = Leaf {
            function: 0xd,
            eax: 1 << 17 | 0xe7,
            ..Leaf::default()
        };
        assert_eq!(common(&[states])[0].eax, 0xe7);
    }

    #[test]
    fn a_guest_that_was_told_it_is_safe_from_tsa_cannot_move_to_where_it_is_not() {
        let host = |ecx| {
            [Leaf {
                function: 0x8000_0021,
                ecx,
                ..Leaf::default()
            }]
        };
        assert!(check_compatible(&host(0), &host(0b110)).is_ok());
        assert!(check_compatible(&host(0b110), &host(0)).is_err());
    }

    #[test]
    fn a_missing_feature_is_named() {
        let with = |ebx| {
            [Leaf {
                function: 7,
                ebx,
                ..Leaf::default()
            }]
        };
        assert!(check_compatible(&with(0x01), &with(0x21)).is_ok());
        let error = check_compatible(&with(0x21), &with(0x01))
            .unwrap_err()
            .to_string();
        assert!(error.ends_with("CPUID 0x7.0, Ebx bit 5"), "{error}");
    }
}

//! What CPUID tells the guest: the host's features, and the VM's own topology.

use std::arch::x86_64::__cpuid;

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2 as Leaf};
use spec::CpuidRegister::{self, Eax, Ebx, Ecx, Edx};

use crate::error::{Context, Result, ensure};

const TOPOLOGY_LEAVES: [u32; 2] = [0xb, 0x1f];

/// The registers whose bits each stand for a feature that software may have come to rely on.
const FEATURE_WORDS: [(u32, u32, CpuidRegister); 14] = [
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

#[derive(Clone, Copy)]
pub struct Topology {
    pub count: u32,
    threads_per_core: u32,
    threads_per_socket: u32,
}

impl Topology {
    pub fn new(config: &spec::MachineConfig) -> Self {
        let count = u32::from(config.vcpu_count);
        let threads_per_core = if config.smt && count > 1 { 2 } else { 1 };
        Self {
            count,
            threads_per_core,
            threads_per_socket: count / u32::from(config.sockets.unwrap_or(1)),
        }
    }

    /// Each socket takes a power of two of APIC ids.
    fn ids_per_socket(&self) -> u32 {
        self.threads_per_socket.next_power_of_two()
    }

    pub fn apic_ids(self) -> impl Iterator<Item = u32> {
        let per_socket = self.threads_per_socket;
        (0..self.count)
            .map(move |index| index / per_socket * self.ids_per_socket() + index % per_socket)
    }
}

fn set_bits(register: &mut u32, shift: u32, width: u32, value: u32) {
    let mask = ((1 << width) - 1) << shift;
    *register = *register & !mask | value << shift & mask;
}

fn register(leaf: &mut Leaf, which: CpuidRegister) -> &mut u32 {
    match which {
        Eax => &mut leaf.eax,
        Ebx => &mut leaf.ebx,
        Ecx => &mut leaf.ecx,
        Edx => &mut leaf.edx,
    }
}

fn find(leaves: &[Leaf], function: u32, index: u32) -> Option<Leaf> {
    leaves
        .iter()
        .find(|leaf| (leaf.function, leaf.index) == (function, index))
        .copied()
}

/// Whether the processor has VT-x or AMD-V. A KVM without them is PVM, which works in software.
pub fn host_has_virtualization() -> bool {
    __cpuid(1).ecx >> 5 & 1 != 0 || __cpuid(0x8000_0001).ecx >> 2 & 1 != 0
}

/// Turns what KVM supports into what all vCPUs of the VM have in common.
pub fn common(supported: &[Leaf]) -> Vec<Leaf> {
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
            0x8000_0002..=0x8000_0004 => {
                let brand = __cpuid(leaf.function);
                (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) =
                    (brand.eax, brand.ebx, brand.ecx, brand.edx);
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
pub fn for_vcpu(common: &[Leaf], topology: Topology, apic_id: u32) -> Vec<Leaf> {
    let Topology {
        threads_per_core,
        threads_per_socket,
        ..
    } = topology;
    let socket_ids = topology.ids_per_socket();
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
                    threads_per_core
                } else {
                    socket_ids
                };
                set_bits(&mut leaf.eax, 14, 12, sharers - 1);
                if leaf.function == 4 {
                    set_bits(&mut leaf.eax, 26, 6, socket_ids / threads_per_core - 1);
                }
            }
            0x8000_0008 => {
                set_bits(&mut leaf.ecx, 0, 8, threads_per_socket - 1);
                set_bits(&mut leaf.ecx, 12, 4, socket_ids.ilog2());
            }
            0x8000_001e => {
                let core = apic_id % socket_ids / threads_per_core;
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
        (threads_per_core.ilog2(), threads_per_core, 1),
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
        "the snapshot is from a processor of another vendor"
    );
    for (function, index, which) in FEATURE_WORDS {
        let word = |leaves| {
            find(leaves, function, index).map_or(0, |mut leaf| *register(&mut leaf, which))
        };
        let missing = word(saved) & !word(available);
        ensure!(
            missing == 0,
            "this host's processor lacks a feature that the guest uses: CPUID {function:#x}.{index}, {which:?} bit {}",
            missing.trailing_zeros()
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sockets_start_on_a_power_of_two() {
        let config = spec::MachineConfig {
            vcpu_count: 6,
            sockets: Some(2),
            ..Default::default()
        };
        assert_eq!(
            Topology::new(&config).apic_ids().collect::<Vec<_>>(),
            [0, 1, 2, 4, 5, 6]
        );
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

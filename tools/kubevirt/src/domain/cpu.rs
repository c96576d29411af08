//! `domain.cpu`

use spec::{MachineConfig, limits};

use crate::field::{Field, Mapping};
use crate::machine::{CpuPinning, Firmware, MachineVersion};

const MAX_VCPUS: u32 = limits::VCPUS as u32;

/// Sets the vCPUs. `millicores` is the pod's limit or request.
pub fn read(
    field: &Field,
    millicores: Option<u64>,
    firmware: Firmware,
    version: MachineVersion,
    config: &mut MachineConfig,
) -> Option<CpuPinning> {
    let cpu = field.object();
    check_model(&cpu);
    let max_sockets = cpu.get("maxSockets");

    // As in KubeVirt, 0 means that the count is not set.
    let count = |key| cpu.get(key).number(0..=MAX_VCPUS).filter(|&n| n > 0);
    let [sockets, cores, threads] =
        ["sockets", "cores", "threads"].map(|key| count(key).map(u64::from));
    // With no topology, KubeVirt gives a socket for each CPU that the pod may use.
    let sockets = match (sockets, cores, threads) {
        (None, None, None) => millicores.unwrap_or(0).div_ceil(1000).max(1),
        _ => sockets.unwrap_or(1),
    };
    let vcpus = sockets * cores.unwrap_or(1) * threads.unwrap_or(1);
    if vcpus > u64::from(MAX_VCPUS) {
        field.refuse(format_args!(
            "comes to {vcpus} vCPUs, and the limit is {MAX_VCPUS}"
        ));
    }
    let pinning = read_pinning(&cpu, vcpus as usize);
    config.vcpu_count = vcpus as u8;
    config.sockets = (sockets > 1).then_some(sockets as u8);
    // `smt` says two threads in a way that every version of the VMM understands.
    config.smt = threads == Some(2);
    config.threads_per_core = threads.filter(|&n| n > 2).map(|n| n as u8);

    let obstacle = match firmware {
        _ if version == MachineVersion::V1 => {
            max_sockets.note_if_asked("has no effect in machine version 1");
            return pinning;
        }
        Firmware::Uefi {
            secure_boot: true, ..
        } => Some("a vCPU that is added later could get around Secure Boot"),
        _ => pinning.map(|_| "a pod cannot be given more dedicated CPUs while it runs"),
    };
    match (max_sockets.number(0..=u32::MAX).map(u64::from), obstacle) {
        (None | Some(0), _) => {}
        (Some(max), _) if max < sockets => max_sockets.refuse("is less than the sockets"),
        (Some(max), _) if max == sockets => {}
        (Some(_), Some(why)) => max_sockets.note(format_args!("has no effect: {why}")),
        (Some(wanted), None) => {
            let per_socket = vcpus / sockets;
            let max = wanted.min(u64::from(MAX_VCPUS) / per_socket);
            if max < wanted {
                max_sockets.note(format_args!(
                    "is lowered to {max}, since a VM has at most {MAX_VCPUS} vCPUs"
                ));
            }
            (config.sockets, config.max_vcpu_count) =
                (Some(max as u8), Some((max * per_socket) as u8));
        }
    }
    pinning
}

fn check_model(cpu: &Mapping) {
    let model = cpu.get("model");
    if !matches!(model.text(), None | Some("host-model" | "host-passthrough")) {
        model.note("the guest gets the host's processor instead");
    }
    let features = cpu.get("features");
    for feature in features.items() {
        let feature = feature.object();
        feature.get("name").required_text();
        let policies = ["require", "force", "optional", "disable", "forbid"];
        feature.get("policy").one_of(&policies);
    }
    features.note_if_asked("has no effect: the guest gets the features of whichever node it is on");
}

fn read_pinning(cpu: &Mapping, vcpus: usize) -> Option<CpuPinning> {
    cpu.unsupported(&["realtime"], "vCPUs run at the usual priority");
    let (isolated, numa) = (cpu.get("isolateEmulatorThread"), cpu.get("numa"));
    if numa.object().get("guestMappingPassthrough").marker() {
        numa.note(
            "the guest sees one NUMA node; the kubelet's single-numa-node policy makes that true",
        );
    }
    let host_cpus = vcpus + usize::from(isolated.is_true());
    let is_dedicated = cpu.get("dedicatedCpuPlacement").is_true();
    if host_cpus > vcpus && !is_dedicated {
        isolated.refuse("needs dedicatedCpuPlacement");
    }
    is_dedicated.then_some(CpuPinning { host_cpus })
}

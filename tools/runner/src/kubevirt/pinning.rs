//! Chooses the host's CPUs for `dedicatedCpuPlacement`, among those that the kubelet has given.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Result, ensure};
use manifest::VmDefinition;
use rustix::thread::{CpuSet, sched_getaffinity};

/// The CPU of each vCPU, or none if they are not to be pinned.
pub fn choose_cpus(machine: &VmDefinition) -> Result<Vec<u16>> {
    let Some(pinning) = machine.cpu_pinning else {
        return Ok(Vec::new());
    };
    let (allowed, wanted) = (sched_getaffinity(None)?, pinning.host_cpus);
    let mut cpus = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)));
    ensure!(
        cpus.len() >= wanted,
        "cpu.dedicatedCpuPlacement needs {wanted} CPUs, and this container has {}",
        cpus.len()
    );
    // The guest's threads of one core are numbered one after the other, and should be on one core.
    cpus.sort_by_cached_key(|cpu| first_sibling(*cpu));
    if cpus.len() > wanted {
        log::warn!(
            "note: cpu.dedicatedCpuPlacement: the vCPUs are pinned, but others may use their CPUs \
             too; the kubelet needs cpuManagerPolicy: static"
        );
        // So that such VMs do not all crowd on the first CPUs.
        let mut hasher = DefaultHasher::new();
        machine.instance_id.hash(&mut hasher);
        let group = hasher.finish() as usize % (cpus.len() / wanted);
        cpus.rotate_left(group * wanted);
    }
    let vcpus = machine.config.vcpu_count.into();
    Ok(cpus.into_iter().take(vcpus).map(|cpu| cpu as u16).collect())
}

/// The lowest CPU of the same core.
fn first_sibling(cpu: usize) -> usize {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    let list = fs::read_to_string(path).unwrap_or_default();
    let first = list.trim().split([',', '-']).next();
    first.and_then(|first| first.parse().ok()).unwrap_or(cpu)
}

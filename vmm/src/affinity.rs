//! Which of the host's CPUs the VMM's threads run on.

use std::sync::LazyLock;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::error::{Context, Result, ensure};

/// The CPUs that the process was given, from before any thread was pinned.
static ALLOWED: LazyLock<CpuSet> = LazyLock::new(|| sched_getaffinity(None).unwrap_or_default());

/// The set of one CPU, which must be among those that the process may use.
pub fn only(cpu: usize) -> Result<CpuSet> {
    ensure!(
        cpu < CpuSet::MAX_CPU && ALLOWED.is_set(cpu),
        "vcpu_affinity: the VMM may not run on CPU {cpu}"
    );
    let mut set = CpuSet::new();
    set.set(cpu);
    Ok(set)
}

/// Keeps this thread, and the devices' threads that it starts, off the CPUs of pinned vCPUs. If
/// those are all that there are, they are shared.
pub fn keep_off(taken: &[u16]) -> Result<()> {
    if taken.is_empty() {
        return Ok(());
    }
    let mut rest = *ALLOWED;
    let cpus = taken.iter().map(|cpu| usize::from(*cpu));
    cpus.filter(|cpu| *cpu < CpuSet::MAX_CPU)
        .for_each(|cpu| rest.unset(cpu));
    let set = if rest.count() == 0 { &ALLOWED } else { &rest };
    sched_setaffinity(None, set).context("vcpu_affinity")
}

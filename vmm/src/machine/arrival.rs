//! What a migration's target learns of a machine first, and makes ready for it.

use std::sync::Arc;
use std::time::Duration;

use devices::state::State;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use spec::VmConfig;

use super::build::{map_memory, take_layout};
use super::{LAYOUT, Machine, VM, vcpu_id};
use crate::arch::{self, Cpus, KvmState, VcpuState};
use crate::error::Result;
use crate::host::create_vm;
use crate::memory::Memory;

impl Machine {
    /// The layout of memory and a sample of the processor, taken while the machine runs.
    pub fn outline(&self) -> Result<State> {
        let mut state = State::default();
        let saver = self.cpus.saver(&self.kvm, 0)?;
        state.put(&vcpu_id(0), &self.vcpus[0].call(saver)?);
        state.put(VM, &KvmState::save(&self.vm, self.has_pmu, self.clocks()?)?);
        state.put(LAYOUT, &self.memory.layout);
        Ok(state)
    }
}

/// As much of a machine as can be made before its state is known, and so while its guest still runs.
pub struct Arrival {
    /// It is empty, and its VM is set up.
    pub memory: Arc<Memory>,
    pub blank_vcpus: Vec<VcpuFd>,
    /// Closing a VM takes the kernel some 20 ms, which can wait until the migration is over.
    _trial: (VmFd, VcpuFd),
}

impl Arrival {
    /// Tries the sample of the processor on a VM that never runs. That finds all that KVM or
    /// [`Cpus::restore`] would refuse later, when everything has been copied.
    pub fn prepare(kvm: &Kvm, config: &VmConfig, mut outline: State) -> Result<Self> {
        let layout = take_layout(&mut outline, config)?;
        let has_pmu = outline.take::<KvmState>(VM)?.has_pmu;
        let sample = outline.take::<VcpuState>(&vcpu_id(0))?.without_memory();
        let mut cpus = Cpus::new(kvm, config)?;
        let memory = map_memory(create_vm(kvm)?, config, &layout, None)?;
        arch::set_up_vm(&memory.vm, has_pmu)?;
        let blank_vcpus = cpus.create_blanks(&memory.vm, config.machine.vcpu_count, &sample)?;

        let trial = create_vm(kvm)?;
        arch::set_up_vm(&trial, has_pmu)?;
        let vcpu = cpus.restore(cpus.create_blank(&trial, 0)?, 0, sample, Duration::ZERO)?;
        Ok(Self {
            blank_vcpus,
            memory,
            _trial: (trial, vcpu),
        })
    }
}

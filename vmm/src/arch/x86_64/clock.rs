//! Keeps kvmclock in step with the TSC across a save.
//!
//! KVM reads and sets each by a call of its own. If the time between those calls were lost to only
//! one of them, Linux's watchdog would see the two disagree, and stop using the TSC.

use std::time::{Duration, Instant};

use kvm_bindings::kvm_clock_data;
use kvm_ioctls::{VcpuFd, VmFd};

use super::msr;
use crate::error::{Context, Result};

/// A call that takes longer may have been preempted, so it is not known when it took effect.
const PROMPT: Duration = Duration::from_micros(100);
const ATTEMPTS: usize = 5;

/// Gives the result of `call`, and about when it took effect. A slow call is made again.
fn promptly<T>(call: impl Fn() -> Result<T>) -> Result<(T, Instant)> {
    let (mut attempts, mut quickest) = (0, Duration::MAX);
    loop {
        let began = Instant::now();
        let (result, took) = (call()?, began.elapsed());
        attempts += 1;
        // On a slow host no call is prompt, and one about as quick as an earlier one will do.
        if took <= PROMPT
            || attempts > 2 && took <= quickest.saturating_mul(2)
            || attempts == ATTEMPTS
        {
            return Ok((result, began + took / 2));
        }
        quickest = quickest.min(took);
    }
}

/// A vCPU's TSC at a known moment, from which it follows at any later one.
pub struct Tsc {
    cycles: u64,
    read_at: Instant,
    khz: u128,
}

impl Tsc {
    pub fn read(vcpu: &VcpuFd) -> Result<Self> {
        let (cycles, read_at) = promptly(|| msr::read_one(vcpu, msr::TSC))?;
        Ok(Self {
            cycles: cycles.context("KVM does not give the TSC")?,
            read_at,
            khz: vcpu.get_tsc_khz().context("KVM_GET_TSC_KHZ")?.into(),
        })
    }

    fn at(&self, time: Instant) -> u64 {
        let passed = (time - self.read_at).as_nanos() * self.khz / 1_000_000;
        self.cycles.wrapping_add(passed as u64)
    }

    /// How long ago it had the value `earlier`, if it has passed that.
    pub fn since(&self, earlier: u64) -> Option<Duration> {
        let cycles = u128::from(self.at(Instant::now()).checked_sub(earlier)?);
        let nanos = (cycles * 1_000_000).checked_div(self.khz)?;
        Some(Duration::from_nanos(nanos as u64))
    }
}

/// kvmclock and the TSC at one and the same moment.
pub struct Clocks {
    pub kvmclock_ns: u64,
    pub tsc: u64,
}

impl Clocks {
    pub fn read(vm: &VmFd, tsc: &Tsc) -> Result<Self> {
        let (data, time) = promptly(|| vm.get_clock().context("KVM_GET_CLOCK"))?;
        Ok(Self {
            kvmclock_ns: data.clock,
            tsc: tsc.at(time),
        })
    }
}

/// Sets kvmclock to what `now_ns` says at the last moment.
pub fn set_kvmclock(vm: &VmFd, now_ns: impl Fn() -> u64) -> Result<()> {
    let set = || {
        let data = kvm_clock_data {
            clock: now_ns(),
            ..Default::default()
        };
        vm.set_clock(&data).context("KVM_SET_CLOCK")
    };
    promptly(set).map(drop)
}

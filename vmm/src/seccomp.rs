//! Per-thread system call filters, compiled from `resources/seccomp`.

use devices::thread::ThreadRole;
use seccompiler::sock_filter;

use crate::error::{Context, Result};

include!(concat!(env!("OUT_DIR"), "/filters.rs"));

/// Which list of system calls a thread is held to.
#[derive(Clone, Copy, Debug)]
pub enum Filter {
    Api,
    Control,
    Migration,
    Snapshot,
    /// For a thread that only sleeps, and tells other threads when the time has come.
    Timer,
    Vcpu,
    /// Under UEFI or with a screen, a vCPU's accesses also move memory slots and write a file.
    VcpuWithChipset,
    Worker(ThreadRole),
}

/// Whether threads are confined. It is one choice for the whole process.
#[derive(Clone, Copy, Debug)]
pub struct Seccomp(bool);

impl Seccomp {
    pub const OFF: Self = Self(false);

    pub fn on() -> Result<Self> {
        crate::arch::report_forbidden_calls()?;
        Ok(Self(true))
    }

    /// Confines the calling thread, and all that it spawns from now on.
    pub fn confine(self, filter: Filter) -> Result<()> {
        let program = match filter {
            Filter::Api => API,
            Filter::Control => CONTROL,
            Filter::Migration => MIGRATION,
            Filter::Snapshot => SNAPSHOT,
            Filter::Timer => TIMER,
            Filter::Vcpu => VCPU,
            Filter::VcpuWithChipset => VCPU_WITH_CHIPSET,
            Filter::Worker(ThreadRole::Device) => DEVICE,
            Filter::Worker(ThreadRole::Disk) => DISK,
            Filter::Worker(ThreadRole::Memory) => MEMORY,
            Filter::Worker(ThreadRole::Net) => NET,
            Filter::Worker(ThreadRole::Socket) => SOCKET,
            Filter::Worker(ThreadRole::Vnc) => VNC,
        };
        if self.0 { install(program) } else { Ok(()) }
    }
}

fn install(program: &[sock_filter]) -> Result<()> {
    seccompiler::apply_filter(program).context("cannot install a seccomp filter")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const X86_64: u32 = 0xc000_003e;
    const I386: u32 = 0x4000_0003;

    /// What `program` decides, and whether it looked at an argument.
    fn decide(program: &[sock_filter], arch: u32, call: u32, arguments: u32) -> (u32, bool) {
        let (mut at, mut held, mut looked) = (0, 0, false);
        loop {
            let sock_filter { code, jt, jf, k } = program[at];
            match (code, k) {
                (0x20, 0) => held = call,
                (0x20, 4) => held = arch,
                (0x20, _) => (held, looked) = (arguments ^ k, true),
                (0x54, _) => held &= k,
                (0x05, _) => at += k as usize,
                (0x15, _) => at += usize::from(if held == k { jt } else { jf }),
                (0x35, _) => at += usize::from(if held >= k { jt } else { jf }),
                (0x06, _) => return (k, looked),
                _ => panic!("an instruction with the code {code:#x}"),
            }
            at += 1;
        }
    }

    #[test]
    fn a_shortened_filter_decides_as_the_whole_one_does() {
        for (short, whole) in SHORT_AND_WHOLE {
            let constants = BTreeSet::from_iter(whole.iter().map(|instruction| instruction.k));
            // No two arguments are equal, and each has every constant in turn.
            let offsets = [16, 24, 32];
            let values = constants
                .iter()
                .flat_map(|k| offsets.map(|offset| k ^ offset));
            let values = Vec::from_iter(values);
            for (arch, call) in (0..512).flat_map(|call| [(X86_64, call), (I386, call)]) {
                let (_, looks) = decide(whole, arch, call, 0);
                for value in if looks { &values[..] } else { &[0] } {
                    let [short, whole] = [short, whole].map(|it| decide(it, arch, call, *value).0);
                    assert_eq!(short, whole, "call {call} of {arch:#x} with {value:#x}");
                }
            }
        }
    }
}

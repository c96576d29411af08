//! Per-thread system call filters, compiled from `resources/seccomp`.

use devices::platform::Role;
use seccompiler::sock_filter;

use crate::error::{Context, Result};

include!(concat!(env!("OUT_DIR"), "/filters.rs"));

#[derive(Clone, Copy, Debug)]
pub enum Filter {
    Api,
    Control,
    Vcpu,
    Worker(Role),
}

/// Whether threads are confined. It is one choice for the whole process.
#[derive(Clone, Copy, Debug)]
pub struct Seccomp(bool);

impl Seccomp {
    pub const OFF: Self = Self(false);

    pub fn on() -> Result<Self> {
        crate::sys::report_forbidden_calls()?;
        Ok(Self(true))
    }

    /// Confines the calling thread, and all that it spawns from now on.
    pub fn confine(self, filter: Filter) -> Result<()> {
        let program = match filter {
            Filter::Api => API,
            Filter::Control => CONTROL,
            Filter::Vcpu => VCPU,
            Filter::Worker(Role::Device) => DEVICE,
            Filter::Worker(Role::Disk) => DISK,
            Filter::Worker(Role::Memory) => MEMORY,
            Filter::Worker(Role::Net) => NET,
            Filter::Worker(Role::Socket) => SOCKET,
        };
        if self.0 { install(program) } else { Ok(()) }
    }
}

fn install(program: &[sock_filter]) -> Result<()> {
    seccompiler::apply_filter(program).context("cannot install a seccomp filter")
}

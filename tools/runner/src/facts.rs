//! What `husk run` knows of its VM and the VMM does not. It leaves that in the VM's folder, for the
//! other commands.

use std::fs;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::exec::ProcessDefaults;
use crate::registry::Vm;

const FILE: &str = "facts.json";

/// Fields are only ever added to it, each with a default.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    /// Whether a manifest describes the VM, and not flags.
    pub is_from_manifest: bool,
    /// Whether the VM is there to run a command.
    pub has_command: bool,
    /// By the id of an interface, the addresses at which others reach the guest.
    pub addresses: Vec<(String, IpAddr)>,
    /// The values of `-p`, in full.
    pub published_ports: Vec<String>,
    pub process: ProcessDefaults,
    /// Whether `husk stop` leaves the stop to `husk run`, which passes SIGTERM to its command.
    pub stops_by_signal: bool,
}

/// Something that is chosen when the VM starts.
#[derive(Clone, Copy)]
pub(crate) enum Setting {
    Memory,
    MaxMemory,
    MaxCpus,
}

impl Facts {
    /// Nothing is known of a VM that an earlier release runs, or that `husk run` does not.
    pub fn of(vm: &Vm) -> Self {
        let read = || serde_json::from_slice(&fs::read(vm.file(FILE).ok()?).ok()?).ok();
        read().unwrap_or_default()
    }

    pub(crate) fn publish(&self, vm: &Vm) -> anyhow::Result<()> {
        Ok(fs::write(vm.file(FILE)?, serde_json::to_vec(self)?)?)
    }
}

impl Setting {
    /// What the owner of `vm` knows it as: a field of their manifest, or a flag.
    pub fn name(self, vm: &Vm) -> &'static str {
        let (flag, field) = match self {
            Self::Memory => ("--memory", "domain.memory.guest"),
            Self::MaxMemory => ("--max-memory", "domain.memory.maxGuest"),
            Self::MaxCpus => ("--max-cpus", "domain.cpu.maxSockets"),
        };
        if Facts::of(vm).is_from_manifest {
            field
        } else {
            flag
        }
    }
}

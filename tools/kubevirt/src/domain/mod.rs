//! `spec.domain`, apart from disks, shares and interfaces.

mod cpu;
pub mod devices;
mod firmware;
mod memory;
mod platform;

use serde_json::{Map, Value};
use spec::{MachineConfig, limits};

use crate::field::{Field, Mapping};
use crate::machine::{CpuPinning, Firmware, KernelBoot, MachineVersion};
use crate::quantity;

const DEFAULT_MEMORY_MIB: u64 = 512;

/// The VM's resource requests and limits. Memory is also kept as a number, because the pod's
/// overhead is added to it.
#[derive(Clone, Debug, Default)]
pub struct Resources {
    pub requests: Map<String, Value>,
    pub limits: Map<String, Value>,
    pub memory_request_mib: Option<u64>,
    pub memory_limit_mib: Option<u64>,
    pub overcommit_overhead: bool,
}

impl Resources {
    /// Asks for one more of a device plugin's resource, beside any that the manifest asks for.
    pub fn add_one(&mut self, resource: String) {
        let asked = [
            self.requests.remove(&resource),
            self.limits.remove(&resource),
        ];
        let count = asked.iter().flatten().filter_map(quantity::amount).max();
        let count = count.unwrap_or(0).saturating_add(1);
        self.limits
            .insert(resource, Value::String(count.to_string()));
    }
}

/// The processors, memory and firmware that `spec.domain` asks for.
pub struct Domain {
    pub config: MachineConfig,
    pub max_memory_mib: Option<u64>,
    pub cpu_pinning: Option<CpuPinning>,
    pub firmware: Firmware,
    pub kernel: Option<KernelBoot>,
    pub resources: Resources,
}

pub fn read(domain: &Mapping, version: MachineVersion) -> Domain {
    let mut config = MachineConfig::default();
    let resource_fields = domain.get("resources").object();
    let (requests, limit_list) = (
        resource_fields.get("requests"),
        resource_fields.get("limits"),
    );
    let resources = Resources {
        requests: requests.map(),
        limits: limit_list.map(),
        memory_request_mib: requests.child("memory").mebibytes(limits::MEMORY_MIB),
        memory_limit_mib: limit_list.child("memory").mebibytes(2 * limits::MEMORY_MIB),
        overcommit_overhead: resource_fields.get("overcommitGuestOverhead").is_true(),
    };
    check_resource_names(&requests);
    check_resource_names(&limit_list);

    let memory = domain.get("memory").object();
    config.mem_size_mib = (memory.get("guest").mebibytes(limits::MEMORY_MIB))
        .or(resources.memory_request_mib)
        .or(resources.memory_limit_mib)
        .unwrap_or(DEFAULT_MEMORY_MIB);
    let needed = resources.memory_request_mib.unwrap_or(0);
    let needed = needed.max(config.mem_size_mib);
    if resources
        .memory_limit_mib
        .is_some_and(|limit| limit < needed)
    {
        let why = "is less than the guest's memory or the request";
        limit_list.child("memory").refuse(why);
    }

    let (request, limit) = (requests.child("cpu"), limit_list.child("cpu"));
    let requested = request.millicores();
    let millicores = limit.millicores().or(requested);
    let max_memory_mib = memory::read(&memory, version, &mut config);
    let (firmware, kernel) = firmware::read(&domain.get("firmware").object(), &mut config);
    let cpu_pinning = cpu::read(
        &domain.get("cpu"),
        millicores,
        firmware,
        version,
        &mut config,
    );
    platform::check(domain, firmware);
    Domain {
        config,
        max_memory_mib,
        cpu_pinning,
        firmware,
        kernel,
        resources,
    }
}

fn check_resource_names(list: &Field) {
    for name in list.value.as_object().into_iter().flat_map(Map::keys) {
        let is_known = ["cpu", "memory", "ephemeral-storage"].contains(&name.as_str())
            || name.starts_with("hugepages-")
            || name.contains('/');
        if !is_known {
            let why = "must be cpu, memory, ephemeral-storage or an extended resource";
            list.child(name).refuse(why);
        }
    }
}

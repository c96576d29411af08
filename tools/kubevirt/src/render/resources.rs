//! The requests and limits of a pod's containers.

use serde_json::{Map, Value, json};

use crate::instance::VmInstance;
use crate::machine::{Firmware, VmDefinition};
use crate::quantity;

const RESOURCE: &str = "husk.io/kvm";
const MILLICORES_PER_VCPU: u64 = 100;
/// The most that copying a disk out of its image may use.
const INIT_MEMORY_MIB: u64 = 128;

/// The `resources` of the VM's container, and of each init container.
pub struct ContainerResources {
    pub vm: Value,
    pub init: Value,
}

impl ContainerResources {
    pub fn of(instance: &VmInstance) -> Self {
        let (machine, wanted) = (&instance.machine, &instance.resources);
        let (mut requests, mut limits) = (wanted.requests.clone(), wanted.limits.clone());
        let set = |list: &mut Map<String, Value>, key: &str, amount: String| {
            list.insert(key.to_owned(), Value::String(amount));
        };
        // Huge pages are a resource of their own, and do not count as memory.
        let mut huge_mib = 0;
        if let Some(page_mib) = machine.config.huge_pages.hugetlb_mib() {
            let page = if page_mib == 2 { "2Mi" } else { "1Gi" };
            huge_mib = machine.config.mem_size_mib;
            for list in [&mut requests, &mut limits] {
                set(list, &format!("hugepages-{page}"), format!("{huge_mib}Mi"));
            }
        }
        let overhead = overhead_mib(machine);
        let with_overhead = |mib: u64| mib.saturating_sub(huge_mib) + overhead;
        let asked = wanted
            .memory_request_mib
            .unwrap_or(machine.config.mem_size_mib);
        let mut request = with_overhead(asked);
        let mut limit = wanted.memory_limit_mib.map(with_overhead);
        if let Some(pinning) = machine.cpu_pinning {
            // The kubelet gives CPUs of their own only to pods whose requests are their limits.
            request = limit.unwrap_or(with_overhead(asked.max(machine.config.mem_size_mib)));
            limit = Some(request);
            for list in [&mut requests, &mut limits] {
                set(list, "cpu", pinning.host_cpus.to_string());
            }
        } else if wanted.overcommit_overhead && huge_mib == 0 {
            request -= overhead;
        }
        set(&mut requests, "memory", format!("{request}Mi"));
        if let Some(limit) = limit {
            set(&mut limits, "memory", format!("{limit}Mi"));
        }
        if !requests.contains_key("cpu") && !limits.contains_key("cpu") {
            let share = MILLICORES_PER_VCPU * u64::from(machine.config.vcpu_count);
            set(&mut requests, "cpu", format!("{share}m"));
        }
        set(&mut limits, RESOURCE, "1".to_owned());

        // A request that is left out is the limit.
        let is_the_request = |limit: &&Value| {
            let request = requests.get("cpu").unwrap_or(limit);
            quantity::thousandths(request) == quantity::thousandths(limit)
        };
        let guaranteed_cpu = limits.get("cpu").filter(is_the_request);
        let init = match guaranteed_cpu.filter(|_| limit == Some(request)) {
            // A pod is Guaranteed only if all its containers are. This much adds nothing to it.
            Some(cpu) => {
                let memory = format!("{}Mi", request.min(INIT_MEMORY_MIB));
                let both = json!({"cpu": cpu, "memory": memory});
                json!({"requests": both, "limits": both})
            }
            // A namespace with a quota takes no container that leaves these out.
            None => json!({
                "requests": {"cpu": "10m", "memory": "32Mi"},
                "limits": {"cpu": "1", "memory": format!("{INIT_MEMORY_MIB}Mi")},
            }),
        };
        Self {
            vm: json!({"requests": requests, "limits": limits}),
            init,
        }
    }
}

/// What the pod uses beside guest RAM.
fn overhead_mib(machine: &VmDefinition) -> u64 {
    let (programs, page_tables) = (32, machine.config.mem_size_mib.div_ceil(128));
    let frame_buffer = if machine.devices.display { 16 } else { 0 };
    let flash = if matches!(machine.firmware, Firmware::Uefi { .. }) {
        4
    } else {
        0
    };
    // virtiofsd keeps a record of each file that the guest has looked up.
    let shares = 32 * machine.shares.len() as u64;
    programs + u64::from(machine.config.max_vcpus()) + page_tables + frame_buffer + flash + shares
}

//! From a `VirtualMachine`'s template to its instance, at the start and while it runs.

use manifest::{Firmware, MachineVersion, Vm};
use serde_json::json;

use super::hotplug::{self, HOT_VOLUME_CHANGE};
use super::resize::HOT_CHANGES;
use crate::kinds::INSTANCE;
use crate::object::{FINALIZER, Fields, Object, merge_patch, without_nulls};
use crate::rules::START_PAUSED;

/// On an instance: the generation of its VM that it has all of.
pub const GENERATION: &str = "/metadata/annotations/kubevirt.io~1vm-generation";
const START_STRATEGY: &str = "/spec/startStrategy";
/// What can change while the VM runs, and its limit. They are in the order of [`HOT_CHANGES`].
const HOT_FIELDS: [[&str; 2]; 2] = [
    ["/spec/domain/cpu/sockets", "/spec/domain/cpu/maxSockets"],
    ["/spec/domain/memory/guest", "/spec/domain/memory/maxGuest"],
];
/// As in KubeVirt, a VM that names no limits can grow to this many times its size.
const HOTPLUG_RATIO: u64 = 4;
/// Larger VMs get no room by default, and neither does a guest with less memory.
const MAX_GROWING_VCPUS: u8 = 16;
const GROWING_MIB: std::ops::RangeInclusive<u64> = 1024..=64 << 10;

pub fn new_instance(vm: &Object, read: &Vm) -> Object {
    let mut instance = from_template(vm, read);
    instance.set("/metadata/finalizers", json!([FINALIZER]));
    instance.set_controller(vm);
    if vm.has(START_PAUSED) {
        instance.set(START_STRATEGY, "Paused");
    }

    let (machine, [[_, max_sockets], [memory, max_memory]]) = (read.machine(), HOT_FIELDS);
    let config = &machine.config;
    if machine.version == MachineVersion::V1 || machine.cpu_pinning.is_some() {
        return instance;
    }
    let has_secure_boot = matches!(
        machine.firmware,
        Firmware::Uefi {
            secure_boot: true,
            ..
        }
    );
    if !instance.has(max_sockets) && !has_secure_boot && config.vcpu_count <= MAX_GROWING_VCPUS {
        instance.set(
            max_sockets,
            HOTPLUG_RATIO * u64::from(config.sockets.unwrap_or(1)),
        );
    }
    let is_fixed = [
        max_memory,
        "/spec/domain/memory/hugepages",
        "/spec/domain/resources/limits/memory",
    ]
    .iter()
    .any(|field| instance.has(field));
    if instance.has(memory) && !is_fixed && GROWING_MIB.contains(&config.mem_size_mib) {
        instance.set(
            max_memory,
            format!("{}Mi", HOTPLUG_RATIO * config.mem_size_mib),
        );
    }
    instance
}

/// The instance with the template's sockets, memory and hotpluggable volumes, unless more than those
/// has changed.
pub fn updated_instance(vm: &Object, read: &Vm, instance: &Object) -> Option<Object> {
    if instance.is(HOT_VOLUME_CHANGE) {
        return None;
    }
    let (mut wanted, mut updated) = (from_template(vm, read), instance.clone());
    wanted.set(START_STRATEGY, instance.at(START_STRATEGY).clone());
    hotplug::begin(&mut updated, &mut wanted);
    for ([field, limit], condition) in HOT_FIELDS.into_iter().zip(HOT_CHANGES) {
        if !wanted.has(limit) {
            wanted.set(limit, instance.at(limit).clone());
        }
        if wanted.at(field) != instance.at(field) && instance.has(limit) {
            updated.set(field, wanted.at(field).clone());
            updated.set_condition(condition, true, "", "");
        }
    }
    updated.set(GENERATION, wanted.text(GENERATION));
    // Taking the last volume away leaves no list, where the template may have an empty one.
    for object in [&mut updated, &mut wanted] {
        hotplug::remove(object, &[]);
    }
    let is_all = merge_patch(&updated["spec"], &wanted["spec"]).is_none();
    // This fails for a size beyond the limit.
    (is_all && Vm::from_object(&updated, &[]).is_ok()).then_some(updated)
}

fn from_template(vm: &Object, read: &Vm) -> Object {
    let mut instance = Object::new(
        INSTANCE,
        &vm.key(),
        without_nulls(&read.instance_template()),
    );
    instance.set(GENERATION, vm["metadata"]["generation"].to_string());
    instance
}

//! Applies an instancetype. It decides, so a template that says the same things is refused.

use serde_json::{Value, json};

use super::Choice;
use super::expansion::{Expansion, field_path};
use crate::field::Field;
use crate::quantity;

/// Where each field of an instancetype goes in an instance.
const FIELDS: [(&str, &str); 16] = [
    ("/nodeSelector", "/nodeSelector"),
    ("/schedulerName", "/schedulerName"),
    ("/cpu/model", "/domain/cpu/model"),
    (
        "/cpu/dedicatedCPUPlacement",
        "/domain/cpu/dedicatedCpuPlacement",
    ),
    (
        "/cpu/isolateEmulatorThread",
        "/domain/cpu/isolateEmulatorThread",
    ),
    ("/cpu/numa", "/domain/cpu/numa"),
    ("/cpu/realtime", "/domain/cpu/realtime"),
    ("/cpu/maxSockets", "/domain/cpu/maxSockets"),
    ("/memory/guest", "/domain/memory/guest"),
    ("/memory/hugepages", "/domain/memory/hugepages"),
    ("/memory/maxGuest", "/domain/memory/maxGuest"),
    ("/ioThreads", "/domain/ioThreads"),
    ("/ioThreadsPolicy", "/domain/ioThreadsPolicy"),
    ("/launchSecurity", "/domain/launchSecurity"),
    ("/gpus", "/domain/devices/gpus"),
    ("/hostDevices", "/domain/devices/hostDevices"),
];
const TOPOLOGY: [&str; 3] = [
    "/domain/cpu/sockets",
    "/domain/cpu/cores",
    "/domain/cpu/threads",
];
const MEMORY_REQUEST: &str = "/domain/resources/requests/memory";
const RESOURCES: [&str; 4] = [
    MEMORY_REQUEST,
    "/domain/resources/limits/memory",
    "/domain/resources/requests/cpu",
    "/domain/resources/limits/cpu",
];

/// Checks the `spec` of an instancetype.
pub fn check(field: &Field) {
    let spec = field.object();
    let (cpu, memory) = (spec.get("cpu").object(), spec.get("memory").object());
    for (path, _) in FIELDS {
        match path[1..].split_once('/') {
            Some(("cpu", key)) => cpu.ignore(&[key]),
            Some((_, key)) => memory.ignore(&[key]),
            None => spec.ignore(&[&path[1..]]),
        }
    }
    spec.get("annotations").strings();
    cpu.get("guest").number(1..=u32::MAX);
    memory.get("overcommitPercent").number(0..=100);
    for size in [cpu.get("guest"), memory.get("guest")] {
        if !size.is_set() {
            size.refuse("is required");
        }
    }
}

/// `preference` is the `spec` of the VM's preference, which shapes the vCPUs.
pub fn apply(choice: &Choice, preference: &Value, expansion: &mut Expansion) {
    let Choice { field, title, spec } = choice;
    let given = FIELDS.map(|(from, to)| Some((to, spec.pointer(from).filter(|it| !it.is_null())?)));
    let decided = given.iter().flatten().map(|(to, _)| *to);
    for path in decided.chain(TOPOLOGY).chain(RESOURCES) {
        if expansion.has(path) {
            let path = field_path(path);
            field.refuse(format_args!(
                "decides the template's {path}, so leave that out"
            ));
        }
    }
    for (path, value) in given.into_iter().flatten() {
        expansion.set_default(path, value, title);
    }
    let vcpus = spec["cpu"]["guest"].as_u64().unwrap_or(1);
    let counts = field.accept(topology(vcpus, preference)).unwrap_or([1; 3]);
    for (path, count) in TOPOLOGY.into_iter().zip(counts) {
        expansion.set_default(path, &json!(count), title);
    }
    let memory = &spec["memory"];
    if let (Some(percent @ 1..=100), Some(bytes)) = (
        memory["overcommitPercent"].as_u64(),
        quantity::amount(&memory["guest"]),
    ) {
        let request_mib = (bytes / quantity::MIB * (100 - percent) / 100).max(1);
        expansion.set_default(MEMORY_REQUEST, &json!(format!("{request_mib}Mi")), title);
    }
    expansion.annotate(&spec["annotations"]);
}

/// The sockets, cores and threads.
fn topology(vcpus: u64, preference: &Value) -> Result<[u64; 3], String> {
    let cpu = &preference["cpu"];
    // The older names are such as `preferCores`.
    let shape = cpu["preferredCPUTopology"].as_str().unwrap_or_default();
    match shape.trim_start_matches("prefer").to_lowercase().as_str() {
        _ if vcpus == 1 => return Ok([1; 3]),
        "cores" => return Ok([1, vcpus, 1]),
        "threads" => return Ok([1, 1, vcpus]),
        "spread" => {}
        _ => return Ok([vcpus, 1, 1]),
    }
    let ratios = [
        &cpu["spreadOptions"]["ratio"],
        &preference["preferSpreadSocketToCoreRatio"],
    ];
    let mut ratios = ratios.into_iter().filter_map(Value::as_u64);
    let ratio = ratios.find(|ratio| *ratio > 0).unwrap_or(2);
    let counts = match cpu["spreadOptions"]["across"].as_str() {
        Some("CoresThreads") => [1, vcpus / ratio, ratio],
        Some("SocketsCoresThreads") => [vcpus / 2 / ratio, ratio, 2],
        _ => [vcpus / ratio, ratio, 1],
    };
    if counts.iter().product::<u64>() != vcpus {
        return Err(format!(
            "has {vcpus} vCPUs, which the preference's ratio of {ratio} does not spread evenly"
        ));
    }
    Ok(counts)
}

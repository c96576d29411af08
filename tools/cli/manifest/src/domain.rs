//! `spec.domain`, apart from disks and interfaces: processors, memory and firmware.

use serde_json::{Map, Value};
use spec::{MachineConfig, limits};

use crate::field::{Field, Object};
use crate::machine::{ImageFile, KernelBoot};
use crate::storage::image_file;

const DEFAULT_MEMORY_MIB: u64 = 512;
const MAX_VCPUS: u32 = limits::VCPUS as u32;

/// What the manifest asks of the scheduler. Memory is apart because the overhead is added to it.
#[derive(Clone, Debug, Default)]
pub struct Resources {
    pub requests: Map<String, Value>,
    pub limits: Map<String, Value>,
    pub memory_request_mib: Option<u64>,
    pub memory_limit_mib: Option<u64>,
    pub overcommit_overhead: bool,
}

pub struct Domain {
    pub config: MachineConfig,
    pub kernel: Option<KernelBoot>,
    pub resources: Resources,
}

pub fn read(domain: &Object) -> Domain {
    let mut config = MachineConfig::default();
    let asked = domain.get("resources").object();
    let (requests, caps) = (asked.get("requests"), asked.get("limits"));
    let resources = Resources {
        requests: requests.map(),
        limits: caps.map(),
        memory_request_mib: requests.child("memory").mebibytes(limits::MEMORY_MIB),
        memory_limit_mib: caps.child("memory").mebibytes(2 * limits::MEMORY_MIB),
        overcommit_overhead: asked.get("overcommitGuestOverhead").is_true(),
    };
    check_resource_names(&requests);
    check_resource_names(&caps);

    config.mem_size_mib = guest_memory(&domain.get("memory").object())
        .or(resources.memory_request_mib)
        .or(resources.memory_limit_mib)
        .unwrap_or(DEFAULT_MEMORY_MIB);
    let needed = resources.memory_request_mib.unwrap_or(0);
    let needed = needed.max(config.mem_size_mib);
    if resources.memory_limit_mib.is_some_and(|cap| cap < needed) {
        let why = "is less than the guest's memory or the request";
        caps.child("memory").refuse(why);
    }

    let (request, cap) = (requests.child("cpu"), caps.child("cpu"));
    let requested = request.millicores();
    let millicores = cap.millicores().or(requested);
    processors(&domain.get("cpu"), millicores, &mut config);
    let kernel = firmware(&domain.get("firmware").object(), &mut config);
    platform(domain);
    Domain {
        config,
        kernel,
        resources,
    }
}

fn check_resource_names(list: &Field) {
    for name in list.value.as_object().into_iter().flat_map(Map::keys) {
        if !["cpu", "memory", "ephemeral-storage"].contains(&name.as_str()) && !name.contains('/') {
            let why = "must be cpu, memory, ephemeral-storage or an extended resource";
            list.child(name).refuse(why);
        }
    }
}

fn guest_memory(memory: &Object) -> Option<u64> {
    let why = "guest memory is on transparent huge pages";
    memory.unsupported(&["hugepages"], why);
    memory.unsupported(&["reservedOverhead"], "raise resources.requests.memory");
    no_hotplug(&memory.get("maxGuest"));
    memory.get("guest").mebibytes(limits::MEMORY_MIB)
}

fn no_hotplug(bound: &Field) {
    if bound.is_set() {
        bound.note("has no effect: the VM keeps its size while it runs");
    }
}

fn processors(field: &Field, millicores: Option<u64>, config: &mut MachineConfig) {
    let cpu = field.object();
    cpu.get("model").one_of(&["host-model", "host-passthrough"]);
    cpu.unsupported(&["features"], "the guest has the host's processor features");
    let pinning = [
        "dedicatedCpuPlacement",
        "isolateEmulatorThread",
        "numa",
        "realtime",
    ];
    cpu.unsupported(&pinning, "vCPUs are not pinned");
    no_hotplug(&cpu.get("maxSockets"));

    let count = |key: &'static str, max: u32| cpu.get(key).number(0..=max).filter(|&n| n > 0);
    let sockets = count("sockets", MAX_VCPUS).map(u64::from);
    let cores = count("cores", MAX_VCPUS).map(u64::from);
    let threads = count("threads", 2).map(u64::from);
    // With no topology, KubeVirt gives a socket for each CPU that the pod may use.
    let sockets = match (sockets, cores, threads) {
        (None, None, None) => millicores.unwrap_or(0).div_ceil(1000).max(1),
        _ => sockets.unwrap_or(1),
    };
    let vcpus = sockets * cores.unwrap_or(1) * threads.unwrap_or(1);
    if vcpus > u64::from(MAX_VCPUS) {
        field.refuse(format_args!(
            "comes to {vcpus} vCPUs, and the limit is {MAX_VCPUS}"
        ));
        return;
    }
    config.vcpu_count = vcpus as u8;
    config.sockets = (sockets > 1).then_some(sockets as u8);
    config.smt = threads == Some(2);
}

fn firmware(firmware: &Object, config: &mut MachineConfig) -> Option<KernelBoot> {
    let uuid = firmware.get("uuid");
    config.uuid = uuid.owned_text();
    if config.uuid.is_some() && config.uuid_bytes().is_none() {
        uuid.refuse("is not a UUID such as 5d307ca9-b3ef-428c-8861-06e72d69f223");
    }
    config.serial_number = firmware.get("serial").owned_text();
    firmware.unsupported(&["acpi"], "ACPI tables cannot be added");

    let bootloader = firmware.get("bootloader").object();
    bootloader.unsupported(&["efi"], "the firmware is a BIOS");
    // The BIOS always writes to the serial console.
    bootloader.get("bios").object().get("useSerial").flag();

    let field = firmware.get("kernelBoot");
    let boot = field.object();
    let arguments = boot.get("kernelArgs").owned_text().unwrap_or_default();
    if !field.is_set() {
        return None;
    }
    let container = boot.get("container").object();
    let kernel = image_file(&container, "kernelPath", None);
    let initrd = container.get("initrdPath").image_path();
    Some(KernelBoot {
        initrd: initrd.map(|path| ImageFile {
            path,
            ..kernel.clone()
        }),
        kernel,
        arguments,
    })
}

/// Accepts what KubeVirt fills in by default, and what describes Husk's machine anyway.
fn platform(domain: &Object) {
    let machine_type = domain.get("machine").object().get("type");
    if machine_type
        .text()
        .is_some_and(|name| !name.starts_with("pc-q35-"))
    {
        machine_type.one_of(&["q35"]);
    }

    let features = domain.get("features").object();
    features.unsupported(&["hyperv", "hypervPassthrough"], "there is no Hyper-V mode");
    let kvm = features.get("kvm").object();
    kvm.unsupported(&["hidden"], "the guest can always tell that it is on KVM");
    for (name, state) in [
        ("acpi", true),
        ("apic", true),
        ("pvspinlock", true),
        ("smm", false),
    ] {
        fixed_feature(&features.get(name), "enabled", state);
    }

    let clock = domain.get("clock").object();
    let why = "the guest's clock is UTC";
    clock.unsupported(&["timezone"], why);
    let offset = clock.get("utc").object().get("offsetSeconds");
    if *offset.value != 0 {
        offset.unsupported(why);
    }
    let timer = clock.get("timer").object();
    for (name, state) in [
        ("kvm", true),
        ("pit", true),
        ("rtc", true),
        ("hpet", false),
        ("hyperv", false),
    ] {
        fixed_feature(&timer.get(name), "present", state);
    }

    // Each disk has threads of its own in any case.
    domain.ignore(&["ioThreadsPolicy", "ioThreads"]);
    domain.get("rebootPolicy").one_of(&["Reboot"]);
    let why = "SMBIOS has only the UUID and the serial number";
    domain.unsupported(&["chassis"], why);
    domain.unsupported(&["launchSecurity"], "guest memory is not encrypted");
}

/// A feature that cannot be switched. Naming one turns it on, unless its `switch` is false.
fn fixed_feature(field: &Field, switch: &'static str, state: bool) {
    let feature = field.object();
    let wanted = feature.get(switch).flag().unwrap_or(true);
    feature.unsupported(&["endOfInterrupt", "tickPolicy", "track"], "it is fixed");
    if field.is_set() && wanted != state {
        let always = if state { "on" } else { "off" };
        field.refuse(format_args!("is not supported: this is always {always}"));
    }
}

/// The devices other than disks and interfaces. Returns whether there is a random number generator.
pub fn other_devices(devices: &Object) -> bool {
    let desktop = [
        "autoattachGraphicsDevice",
        "autoattachInputDevice",
        "inputs",
        "sound",
        "video",
        "clientPassthrough",
    ];
    devices.unsupported(&desktop, "the VM has a serial console only");
    let why = "host devices cannot be passed through";
    devices.unsupported(&["gpus", "hostDevices"], why);
    let absent = [
        "downwardMetrics",
        "filesystems",
        "useVirtioTransitional",
        "watchdog",
    ];
    devices.unsupported(&absent, "Husk has no such device");
    fixed_feature(&devices.get("tpm"), "enabled", false);
    for device in devices.get("panicDevices").items() {
        device.object().get("model").one_of(&["pvpanic"]);
    }
    for key in ["autoattachSerialConsole", "logSerialConsole"] {
        let field = devices.get(key);
        if field.flag() == Some(false) {
            field.refuse("is not supported: the serial console always goes to the pod's log");
        }
    }
    let balloon = devices.get("autoattachMemBalloon");
    if balloon.is_true() {
        balloon.note("has no effect: the VM gets no balloon");
    }
    // There is always vsock, and never hotplug.
    devices.ignore(&["autoattachVSOCK", "disableHotplug"]);

    let rng = devices.get("rng");
    rng.object();
    rng.is_set()
}

//! Applies a preference. It only fills in what the template leaves open.

use serde_json::{Value, json};

use super::Choice;
use super::expansion::Expansion;
use crate::field::Field;
use crate::network::BINDINGS;

const DISKS: &str = "/domain/devices/disks";
const INTERFACES: &str = "/domain/devices/interfaces";
const INPUTS: &str = "/domain/devices/inputs";
const BOOTLOADER: &str = "/domain/firmware/bootloader";

/// The fields that go to one place in an instance: their section, their key, and that place.
#[rustfmt::skip]
const PLAIN_FIELDS: &[(&str, &str, &str)] = &[
    ("", "preferredArchitecture", "/architecture"),
    ("", "preferredLaunchSecurity", "/domain/launchSecurity"),
    ("", "preferredSubdomain", "/subdomain"),
    ("", "preferredTerminationGracePeriodSeconds", "/terminationGracePeriodSeconds"),
    ("clock", "preferredTimer", "/domain/clock/timer"),
    ("cpu", "preferredCPUFeatures", "/domain/cpu/features"),
    ("devices", "preferredAutoattachGraphicsDevice", "/domain/devices/autoattachGraphicsDevice"),
    ("devices", "preferredAutoattachInputDevice", "/domain/devices/autoattachInputDevice"),
    ("devices", "preferredAutoattachMemBalloon", "/domain/devices/autoattachMemBalloon"),
    ("devices", "preferredAutoattachPodInterface", "/domain/devices/autoattachPodInterface"),
    ("devices", "preferredAutoattachSerialConsole", "/domain/devices/autoattachSerialConsole"),
    ("devices", "preferredBlockMultiQueue", "/domain/devices/blockMultiQueue"),
    ("devices", "preferredDisableHotplug", "/domain/devices/disableHotplug"),
    ("devices", "preferredNetworkInterfaceMultiQueue", "/domain/devices/networkInterfaceMultiqueue"),
    ("devices", "preferredRng", "/domain/devices/rng"),
    ("devices", "preferredTPM", "/domain/devices/tpm"),
    ("devices", "preferredUseVirtioTransitional", "/domain/devices/useVirtioTransitional"),
    ("devices", "preferredVideoType", "/domain/devices/video/type"),
    ("features", "preferredAcpi", "/domain/features/acpi"),
    ("features", "preferredApic", "/domain/features/apic"),
    ("features", "preferredHyperv", "/domain/features/hyperv"),
    ("features", "preferredKvm", "/domain/features/kvm"),
    ("features", "preferredPvspinlock", "/domain/features/pvspinlock"),
    ("features", "preferredSmm", "/domain/features/smm"),
    ("machine", "preferredMachineType", "/domain/machine/type"),
];

/// The other keys of each section. Some shape a device that Husk refuses in any case.
#[rustfmt::skip]
const OTHER_KEYS: [(&str, &[&str]); 8] = [
    ("clock", &["preferredClockOffset"]),
    ("cpu", &["preferredCPUTopology", "spreadOptions"]),
    ("devices", &[
        "preferredCdromBus", "preferredDiskBlockSize", "preferredDiskBus", "preferredDiskCache",
        "preferredDiskDedicatedIoThread", "preferredDiskIO", "preferredInputBus",
        "preferredInputType", "preferredInterfaceMasquerade", "preferredInterfaceModel",
        "preferredLunBus", "preferredPanicDeviceModel", "preferredSoundModel",
        "preferredVirtualGPUOptions",
    ]),
    ("features", &[]),
    ("firmware", &[
        "preferredEfi", "preferredUseBios", "preferredUseBiosSerial", "preferredUseEfi",
        "preferredUseSecureBoot",
    ]),
    ("machine", &[]),
    ("requirements", &["architecture", "cpu", "memory"]),
    ("volumes", &["preferredStorageClassName"]),
];

/// Checks the `spec` of a preference.
pub fn check(field: &Field) {
    let plain_keys = |wanted: &str| {
        let fields = PLAIN_FIELDS
            .iter()
            .filter(|(section, ..)| *section == wanted);
        Vec::from_iter(fields.map(|(_, key, _)| *key))
    };
    let spec = field.object();
    spec.ignore(&plain_keys(""));
    spec.get("annotations").strings();
    spec.get("preferSpreadSocketToCoreRatio")
        .number(0..=u32::MAX);
    for (name, keys) in OTHER_KEYS {
        let section = spec.get(name).object();
        section.ignore(&plain_keys(name));
        section.ignore(keys);
    }
}

pub fn apply(Choice { title, spec, .. }: &Choice, expansion: &mut Expansion) {
    for (section, key, path) in PLAIN_FIELDS {
        let section = if section.is_empty() {
            spec
        } else {
            &spec[section]
        };
        // Here 0 is a choice.
        if expansion.spec.pointer(path) != Some(&json!(0)) {
            expansion.set_default(path, &section[key], title);
        }
    }
    if !expansion.has("/domain/clock/utc") && !expansion.has("/domain/clock/timezone") {
        for key in ["utc", "timezone"] {
            let offset = &spec["clock"]["preferredClockOffset"][key];
            expansion.set_default(&format!("/domain/clock/{key}"), offset, title);
        }
    }
    apply_firmware(&spec["firmware"], title, expansion);
    apply_to_disks(&spec["devices"], title, expansion);
    apply_to_interfaces(&spec["devices"], title, expansion);
    for index in 0..expansion.len(INPUTS) {
        let bus = &spec["devices"]["preferredInputBus"];
        expansion.set_default(&format!("{INPUTS}/{index}/bus"), bus, title);
    }
    expansion.storage_class = spec["volumes"]["preferredStorageClassName"]
        .as_str()
        .map(Into::into);
    expansion.annotate(&spec["annotations"]);
}

fn apply_firmware(firmware: &Value, title: &str, expansion: &mut Expansion) {
    let (bios, efi) = (format!("{BOOTLOADER}/bios"), format!("{BOOTLOADER}/efi"));
    if !expansion.has(&bios) && !expansion.has(&efi) {
        if firmware["preferredUseBios"] == true {
            expansion.set_default(&bios, &json!({}), title);
        } else if !firmware["preferredEfi"].is_null() {
            return expansion.set_default(&efi, &firmware["preferredEfi"], title);
        } else if firmware["preferredUseEfi"] == true {
            expansion.set_default(&efi, &json!({}), title);
        }
    }
    if expansion.has(&efi) {
        let secure_boot = &firmware["preferredUseSecureBoot"];
        expansion.set_default(&format!("{efi}/secureBoot"), secure_boot, title);
    }
}

fn apply_to_disks(devices: &Value, title: &str, expansion: &mut Expansion) {
    add_missing_disks(expansion);
    for index in 0..expansion.len(DISKS) {
        let path = |rest: &str| format!("{DISKS}/{index}/{rest}");
        let fields: &[_] = match ["cdrom", "lun"].map(|kind| expansion.has(&path(kind))) {
            [true, _] => &[("preferredCdromBus", "cdrom/bus")],
            [_, true] => &[],
            _ => &[
                ("preferredDiskBus", "disk/bus"),
                ("preferredDiskCache", "cache"),
                ("preferredDiskBlockSize", "blockSize"),
            ],
        };
        for (key, rest) in fields {
            expansion.set_default(&path(rest), &devices[key], title);
        }
    }
}

/// A volume that nothing names gets a disk, and the preference applies to that too.
fn add_missing_disks(expansion: &mut Expansion) {
    let names = |path: &str| {
        let items = expansion.spec.pointer(path).and_then(Value::as_array);
        let name = |item: &Value| item.get("volumeName").unwrap_or(&item["name"]).clone();
        Vec::from_iter(items.into_iter().flatten().map(name))
    };
    let used = [names(DISKS), names("/domain/devices/filesystems")].concat();
    let unused = names("/volumes")
        .into_iter()
        .filter(|name| !used.contains(name));
    let disks = Vec::from_iter(unused.map(|name| json!({"name": name})));
    expansion.extend(DISKS, disks);
}

fn apply_to_interfaces(devices: &Value, title: &str, expansion: &mut Expansion) {
    let (masquerade, model) = (
        &devices["preferredInterfaceMasquerade"],
        &devices["preferredInterfaceModel"],
    );
    let autoattach = expansion
        .spec
        .pointer("/domain/devices/autoattachPodInterface");
    let gets_default = expansion.len(INTERFACES) + expansion.len("/networks") == 0
        && autoattach != Some(&json!(false));
    if gets_default && !(masquerade.is_null() && model.is_null()) {
        expansion.extend(INTERFACES, vec![json!({"name": "default"})]);
        expansion.extend("/networks", vec![json!({"name": "default", "pod": {}})]);
    }
    for index in 0..expansion.len(INTERFACES) {
        let path = |rest: &str| format!("{INTERFACES}/{index}/{rest}");
        expansion.set_default(&path("model"), model, title);
        let has_binding = BINDINGS
            .iter()
            .chain(&["sriov"])
            .any(|key| expansion.has(&path(key)));
        let name = expansion.spec.pointer(&path("name"));
        let mut networks = expansion.spec["networks"].as_array().into_iter().flatten();
        let is_on_pod = networks.any(|it| Some(&it["name"]) == name && !it["pod"].is_null());
        if is_on_pod && !has_binding {
            expansion.set_default(&path("masquerade"), masquerade, title);
        }
    }
}

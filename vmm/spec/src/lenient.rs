//! What Firecracker accepts in a config file, and Husk's API would refuse.

use serde_json::{Value, json};

use crate::limits;
use crate::vm::{UNKNOWN_KEY, VmConfig};

/// Turns off free page hinting, and returns a warning if it was on. Hinting acts only when the API
/// starts it, and that request is refused.
pub fn drop_hinting(config: &mut VmConfig) -> Option<String> {
    let balloon = config.balloon.as_mut()?;
    std::mem::take(&mut balloon.free_page_hinting)
        .then(|| "free_page_hinting is ignored; use free_page_reporting".into())
}

/// Lets the last of several devices with one id replace the others, and returns a warning for each
/// that is replaced. The guest sees the order that Firecracker gives it.
pub fn drop_replaced_devices(config: &mut VmConfig) -> Vec<String> {
    let mut warnings = Vec::new();
    // The searches below are quadratic, and the validator refuses so many devices in any case.
    if config.device_count() > 2 * limits::DEVICES {
        return warnings;
    }
    let mut warn = |list: &str, id: &str| {
        warnings.push(format!(
            "{list}: an earlier entry with the id {id:?} is ignored"
        ));
    };
    for drive in std::mem::take(&mut config.drives) {
        let id = &drive.drive_id;
        if let Some(earlier) = config.drives.iter_mut().find(|it| it.drive_id == *id) {
            warn("drives", id);
            *earlier = drive;
        } else {
            config.drives.push(drive);
        }
    }
    for pmem in std::mem::take(&mut config.pmem) {
        if let Some(earlier) = config.pmem.iter_mut().find(|it| it.id == pmem.id) {
            warn("pmem", &pmem.id);
            *earlier = pmem;
        } else {
            config.pmem.push(pmem);
        }
    }
    let interfaces = &mut config.network_interfaces;
    for interface in std::mem::take(interfaces) {
        let id = &interface.iface_id;
        if let Some(earlier) = interfaces.iter().position(|it| it.iface_id == *id) {
            warn("network-interfaces", id);
            interfaces.swap_remove(earlier);
        }
        interfaces.push(interface);
    }
    warnings
}

/// Removes the keys that Firecracker ignores, and returns their paths.
///
/// It refuses unknown keys in most objects, but not at the top level, in `metrics`, in a token
/// bucket or in the modifiers of a CPU template. Files in use have such keys.
pub fn remove_stray_keys(file: &mut Value) -> Vec<String> {
    let mut removed = Vec::new();
    if let Some(top) = file.as_object_mut() {
        top.retain(|key, value| {
            // Firecracker's file has neither, so only an object can be meant for Husk.
            let is_foreign = matches!(key.as_str(), "serial" | "console") && !value.is_object();
            let is_stray = !value.is_null() && (is_foreign || !is_top_level_key(key));
            removed.extend(is_stray.then(|| key.clone()));
            !is_stray
        });
        for (key, value) in top {
            visit(key, key, value, &mut removed);
        }
    }
    removed
}

/// Asks the parser, so that there is no second list of keys to keep right.
fn is_top_level_key(key: &str) -> bool {
    let parsed = serde_json::from_value::<VmConfig>(json!({ key: true }));
    !parsed.is_err_and(|error| error.to_string().starts_with(UNKNOWN_KEY))
}

/// `name` is the key of `value`, or of the list that holds it.
fn visit(name: &str, path: &str, value: &mut Value, removed: &mut Vec<String>) {
    let known: Option<&[&str]> = match name {
        "properties" => return,
        "metrics" => Some(&["metrics_path", "emit_id", "properties"]),
        "bandwidth" | "ops" => Some(&["size", "one_time_burst", "refill_time"]),
        "cpuid_modifiers" => Some(&["leaf", "subleaf", "flags", "modifiers"]),
        "modifiers" => Some(&["register", "bitmap"]),
        "msr_modifiers" => Some(&["addr", "bitmap"]),
        _ => None,
    };
    match value {
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                visit(name, &format!("{path}[{index}]"), item, removed);
            }
        }
        Value::Object(members) => members.retain(|key, member| {
            let path = format!("{path}.{key}");
            if known.is_some_and(|known| !known.contains(&key.as_str())) {
                removed.push(path);
                return false;
            }
            visit(key, &path, member, removed);
            true
        }),
        _ => {}
    }
}
